"""The recipes in the docs, made to point at a test's own service and files."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.conftest import ROOT
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"


def recipe(page, marker, url, token, **paths):
    """The one code block of the page that holds `marker`."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
    [text] = [block for block in blocks if marker in block]
    text = re.sub(r"\bTOKEN\b", token, text.replace("http://127.0.0.1:8470", url))
    for old, new in paths.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@contextmanager
def mock_server(answer):
    """Its URL. `answer` takes the request, and gives a status, a body and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, headers = (*answer(self), {})[:3]
            self.send_response(status)
            for header in ({"Content-Type": "application/json"} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def passing(site, *sources):
    return site.wire.passes(*(Packet(source, SERVER) for source in sources))


def held(site):
    """The addresses that have a block."""
    return {each["name"].split(":", 4)[4] for each in site.api.get("/policies", limit=1000)["policies"]}
