"""What the routes share: the options of a change, its reply, and paging."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel, ConfigDict, Field

from agentsvc import service as core
from agentsvc.api import problems
from agentsvc.api.gate import Call
from agentsvc.reports import Reply, Status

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


class Strict(BaseModel):
    """A mistyped `dry_run` must not deploy, so an unknown parameter is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class ChangeOptions(Strict):
    wait: Annotated[float, Field(ge=0, le=3600)] = 30
    """Seconds to wait for the devices. 0 returns as soon as the change is stored."""
    dry_run: bool = False
    """Show what would be sent, and store and change nothing."""
    probe: bool | None = None
    """Probe before and after. Default: yes, except that blocks never wait for a probe."""

    def request(self, call: Call) -> core.Request:
        return core.Request(call.actor, self.wait, self.dry_run, self.probe)


class Page(Strict):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    cursor: Annotated[str | None, Field(max_length=200)] = None
    """The `next` of the page before."""


Options = Annotated[ChangeOptions, Query()]


def change_responses(model: type[BaseModel] = Reply) -> dict[int | str, dict[str, Any]]:
    return {
        202: {"model": model, "description": "Stored, but `pending` or `partial`"},
        409: {"model": model, "description": "`superseded` by a later change"},
        502: {"model": model, "description": "A device refused: `failed`, or `rolling_back`"},
        **problems.described(503),
    }


def respond(body: BaseModel, replies: Sequence[Reply]) -> Response:
    status = max((HTTP_STATUS[reply.deployment.status] for reply in replies), default=200)
    return Response(body.model_dump_json(), status, media_type="application/json")
