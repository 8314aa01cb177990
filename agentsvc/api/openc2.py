"""/.well-known/openc2: OpenC2's transfer over HTTPS, versions 1.0 and 1.1."""

import json
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from agentsvc.api import problems
from agentsvc.api.gate import Writer
from agentsvc.errors import ServiceError
from agentsvc.integrations import openc2_commands
from agentsvc_policies.errors import InputError, invalid

_MAX_BYTES = 1 << 16
_COMMAND, _RESPONSE, _MESSAGE = (f"application/openc2{kind}+json" for kind in ("-cmd", "-rsp", ""))
_STATUSES = {412: 503, 413: 400, 422: 400, 429: 503}  # OpenC2 has none of these

Json = dict[str, Any]


class _Route(APIRoute):
    """Errors too are OpenC2 responses."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def translated(http: Request) -> Response:
            try:
                return await handle(http)
            except (HTTPException, InputError, ServiceError) as error:
                problem = await problems.respond(http, error)
                status, text = problem.status_code, json.loads(bytes(problem.body))["detail"]
                response = _reply(http, {"status": _STATUSES.get(status, status), "status_text": text})
                for name in {"retry-after", "www-authenticate"}.intersection(problem.headers):
                    response.headers[name] = problem.headers[name]
                return response

        return translated


router = APIRouter(tags=["detectors"], route_class=_Route)
_EXAMPLE = {"action": "deny", "target": {"ipv4_connection": {"src_addr": "198.51.100.7"}}}
_REPLIES: Json = {f"{kind};version=1.0": {"schema": {"type": "object"}} for kind in (_RESPONSE, _MESSAGE)}
_BODIES = {
    f"{kind};version=1.0": {"schema": {"type": "object"}, "example": example}
    for kind, example in ((_COMMAND, _EXAMPLE), (_MESSAGE, {"body": {"openc2": {"request": _EXAMPLE}}}))
}


@router.post(
    "/.well-known/openc2",
    response_class=Response,
    responses={status: {"content": _REPLIES} for status in (200, 400, 401, 403, 404, 500, 501, 503)},
    openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
)
async def command_openc2(call: Writer, http: Request) -> Response:
    """A command of the Stateless Packet Filtering profile, bare or in an envelope. The reply is the same."""
    if http.query_params:  # a `dry_run` that was overlooked would deploy
        raise invalid("this call takes no query parameters")
    raw = b""
    async for piece in http.stream():
        if len(raw := raw + piece) > _MAX_BYTES:
            raise invalid(f"the message is larger than {_MAX_BYTES >> 10} KiB")
    command = openc2_commands.read(_unwrap(http, raw))
    response = await http.app.state.openc2.respond(command, call.sender)
    return _reply(http, None if command.args.response_requested == "none" else response)


def _unwrap(http: Request, raw: bytes) -> Any:
    _, versioned, version = http.headers.get("content-type", "").lower().partition("version=")
    if versioned and version.partition(";")[0].strip(' "') != "1.0":
        raise invalid("only version 1.0 of the OpenC2 language is spoken", "Content-Type")
    try:
        data = json.loads(raw, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise invalid(f"the message is not JSON: {error}") from None
    if not (isinstance(data, dict) and "body" in data):
        http.state.envelope = None
        return data
    headers = data.get("headers", {})
    http.state.envelope = headers if isinstance(headers, dict) else {}
    try:
        return data["body"]["openc2"]["request"]
    except (KeyError, TypeError):
        raise invalid("is required", "body", "openc2", "request") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return found


def _reply(http: Request, response: Json | None) -> Response:
    """HTTP must answer even if no response is wanted, and cannot end on 102. Both are HTTP 200."""
    is_message = http.headers.get("content-type", "").lower().startswith(_MESSAGE)
    envelope, body = getattr(http.state, "envelope", {} if is_message else None), response
    headers = {"Cache-Control": "no-cache"}
    if request_id := http.headers.get("x-request-id"):
        headers["X-Request-ID"] = request_id
    if response is None:
        return Response(headers=headers)
    if envelope is not None:
        given = {key: value for key, value in envelope.items() if isinstance(value, str)}
        own = {
            "request_id": given.get("request_id") or request_id or str(uuid.uuid4()),
            "created": round(time.time() * 1000),
            "from": "agentsvc",
        } | ({"to": [given["from"]]} if "from" in given else {})
        body = {"headers": own, "body": {"openc2": {"response": response}}}
    media_type = f"{_RESPONSE if envelope is None else _MESSAGE};version=1.0"
    return Response(json.dumps(body), max(200, response["status"]), headers, media_type)
