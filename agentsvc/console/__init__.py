"""Serves the operator's console. Its files hold no data, so they need no token."""

from pathlib import Path

from fastapi import FastAPI, HTTPException, Request, Response

_FOLDER = Path(__file__).with_name("static")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
        " require-trusted-types-for 'script'; trusted-types 'none'"  # the browser turns no text into markup
    ),
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def install(app: FastAPI) -> None:
    """The files are read once, so no request names a path on disk."""
    files = {
        path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), media_type)
        for suffix, media_type in _TYPES.items()
        for path in _FOLDER.rglob(f"*.{suffix}")
    }

    async def serve(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise HTTPException(404)
        body, media_type = files[name]
        return Response(body, headers=_HEADERS, media_type=media_type)

    for route in ("/", "/console/{name:path}"):
        app.add_route(route, serve, include_in_schema=False)
