"""Who may call, and with how much."""

from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agentsvc.access.roles import Role, Sender
from agentsvc.errors import Forbidden
from agentsvc.service import Service
from agentsvc_policies.documents import MAX_BYTES


class Call(NamedTuple):
    service: Service
    sender: Sender


async def _authenticate(request: Request) -> Call:
    """Once for each request."""
    if "sender" not in request.scope:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keyring = request.app.state.service.keyring
        if not (sender := scheme.lower() == "bearer" and await keyring.admit(token.strip())):
            detail = "the token is not valid" if token else "send the header `Authorization: Bearer TOKEN`"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        request.scope["sender"] = sender
        if wait := keyring.charge(sender):
            detail = f"{sender.name} may send {sender.limits.rate:g} requests a second"
            raise HTTPException(429, detail, {"Retry-After": str(int(wait) + 1)})
    return Call(request.app.state.service, request.scope["sender"])


class _Bearer(HTTPBearer):
    def __init__(self, *roles: Role) -> None:
        super().__init__(scheme_name="token")
        self._roles = (*roles, "admin")

    async def __call__(self, request: Request) -> Call:  # type: ignore[override]
        call = await _authenticate(request)
        if call.sender.role not in self._roles:
            needed = " or ".join(self._roles)
            raise Forbidden(
                f"this needs the role {needed}, and {call.sender.name} has the role {call.sender.role}"
            )
        return call


Reader = Annotated[Call, Depends(_Bearer("viewer", "agent", "operator"))]
Auditor = Annotated[Call, Depends(_Bearer("viewer", "operator"))]
Writer = Annotated[Call, Depends(_Bearer("agent", "operator"))]
Operator = Annotated[Call, Depends(_Bearer("operator"))]
Admin = Annotated[Call, Depends(_Bearer())]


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
                await _authenticate(request)
                _check_size(int(request.headers.get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        # A file's response reads too, to notice a hang-up, and the files of /docs need no token.
        await self._app(scope, receive if scope["path"].startswith("/docs/") else guarded, send)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise HTTPException(413, f"the request is larger than {MAX_BYTES >> 20} MiB")
