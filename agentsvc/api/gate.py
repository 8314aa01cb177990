"""Who may call, and with how much."""

import secrets
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentsvc.service import Service
from agentsvc_policies.documents import MAX_BYTES

ADMIN = "admin"


class Call(NamedTuple):
    service: Service
    actor: str


def _authenticate(request: Request) -> Call:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    state = request.app.state
    if scheme.lower() != "bearer" or not secrets.compare_digest(token.strip().encode(), state.token.encode()):
        detail = "the token is not valid" if token else "send the header `Authorization: Bearer TOKEN`"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
    return Call(state.service, ADMIN)


class _Bearer(HTTPBearer):
    async def __call__(self, request: Request) -> Call:  # type: ignore[override]
        return _authenticate(request)


Caller = Annotated[Call, Depends(_Bearer(scheme_name="token"))]


class BodyGate:
    """FastAPI reads a body before it runs a route's dependencies. This lets it read none from a stranger."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def guarded() -> Message:
            nonlocal received
            if not received:
                request = Request(scope)
                _authenticate(request)
                _check_size(int(request.headers.get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        await self._app(scope, guarded, send)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"the request is larger than {MAX_BYTES >> 20} MiB")
