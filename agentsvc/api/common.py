"""What the routes share: the options of a change, its reply, and paging."""

import hashlib
import re
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from agentsvc import dispatch
from agentsvc.api import problems
from agentsvc.api.gate import Call
from agentsvc.errors import Forbidden
from agentsvc.reports import Reply, Status
from agentsvc.store.records import Condition, Key
from agentsvc_policies.errors import invalid

HTTP_STATUS: dict[Status, int] = {
    "enforced": 200,
    "planned": 200,
    "pending": 202,
    "partial": 202,
    "superseded": 409,
    "failed": 502,
    "rolling_back": 502,
    "rolled_back": 502,
}
_HEADERS = {
    "Idempotency-Key": "Sent again with the same request within a day, it makes no second change.",
    "If-Match": 'Make the change only if the current version is this one: `"3"`, or `*` for any.',
    "If-None-Match": "`*`: make the change only if there is no current version.",
}
CHANGE_HEADERS = {
    "parameters": [
        {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
        for name, description in _HEADERS.items()
    ]
}


class Strict(BaseModel):
    """A mistyped `dry_run` must not deploy, so an unknown parameter is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class DeployOptions(Strict):
    wait: Annotated[float, Field(ge=0, le=3600)] = 30
    """Seconds to wait for the devices. 0 returns as soon as the change is stored."""
    dry_run: bool = False
    """Show what would be sent, and store and change nothing."""
    probe: bool | None = None
    """Probe before and after. Default: yes, except that blocks never wait for a probe."""

    async def request(self, call: Call, http: Request) -> dispatch.Request:
        if self.probe and call.sender.limits:
            raise Forbidden("probe: an agent may not ask for probes of its own")
        asked = dispatch.Request(call.sender, self.wait, self.dry_run, self.probe, condition=condition(http))
        if (key := http.headers.get("idempotency-key")) is not None and not self.dry_run:
            if not 0 < len(key) <= 255:
                raise invalid("must be 1 to 255 characters", "Idempotency-Key")
            digest = hashlib.sha256(
                f"{http.method} {http.scope['path']!r} {self.model_dump(exclude={'wait'})}".encode()
            )
            digest.update(await http.body())
            asked.key = Key(call.sender.name, key, digest.hexdigest())
        return asked


class ChangeOptions(DeployOptions):
    confirm: Annotated[float | None, Field(gt=0, le=86400)] = None
    """Roll the change back unless an operator confirms its deployment within this many seconds."""

    async def request(self, call: Call, http: Request) -> dispatch.Request:
        asked = await super().request(call, http)
        if self.confirm and call.sender.limits:
            raise Forbidden("confirm: an agent cannot confirm a change; give the block a short ttl instead")
        asked.confirm = self.confirm
        return asked


class Page(Strict):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    cursor: Annotated[str | None, Field(max_length=200)] = None
    """The `next` of the page before."""


class NumberedPage(Page):
    cursor: Annotated[str | None, Field(pattern=r"^[0-9]{1,18}$")] = None
    """The `next` of the page before."""

    @property
    def before(self) -> int | None:
        return int(self.cursor) if self.cursor else None


Options = Annotated[ChangeOptions, Query()]
NoOptions = Annotated[Strict, Query()]


def condition(http: Request) -> Condition:
    def tags(header: str) -> set[str] | None:
        values = [tag.strip() for value in http.headers.getlist(header) for tag in value.split(",")]
        return {re.sub(r'^(?:W/)?"(.*)"$', r"\1", tag) for tag in values} if values else None

    return Condition(None, tags("if-match"), tags("if-none-match") or ())


def etag(version: int | None) -> dict[str, str]:
    return {"ETag": f'"{version}"'} if version else {}


def change_responses(model: type[BaseModel] = Reply) -> dict[int | str, dict[str, Any]]:
    return {
        202: {"model": model, "description": "Stored, but `pending` or `partial`"},
        409: {"model": model, "description": "`superseded` by a later change"},
        502: {"model": model, "description": "`failed`, `rolled_back` or `rolling_back`"},
        **problems.described(412),
    }


def respond(body: BaseModel, replies: Sequence[Reply], version: int | None = None) -> Response:
    status = max((HTTP_STATUS[reply.deployment.status] for reply in replies), default=200)
    return Response(body.model_dump_json(), status, etag(version), "application/json")
