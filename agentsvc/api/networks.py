"""/networks"""

from datetime import datetime
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from agentsvc import dispatch
from agentsvc.api import problems
from agentsvc.api.common import (
    CHANGE_HEADERS,
    DeployOptions,
    NoOptions,
    change_responses,
    condition,
    etag,
    respond,
)
from agentsvc.api.examples import NETWORK_BODY
from agentsvc.api.gate import Operator
from agentsvc.networks import Networks
from agentsvc.reports import Reply, Report
from agentsvc_drivers.threads import compute
from agentsvc_policies import documents
from agentsvc_policies.errors import InputError
from agentsvc_policies.schema import Name

router = APIRouter(prefix="/networks", tags=["networks"])
_MISSING = problems.described(404)


@with_config(ConfigDict(extra="forbid"))
class NetworkDocument(TypedDict):
    addresses: Annotated[list[str], Field(min_length=1)]


NETWORK_SCHEMA = TypeAdapter(NetworkDocument)


class NetworkOptions(DeployOptions):
    force: bool = False
    """Let a group of 50 entries or more shrink by more than half."""


class NetworkSummary(Report):
    name: str
    version: int
    changed_by: str
    changed_at: datetime
    entries: int
    used_by: list[str]


class NetworkReport(NetworkSummary):
    addresses: list[str]


class NetworkList(Report):
    networks: list[NetworkSummary]


class NetworkChanged(Report):
    name: str
    version: int | None
    """Null in a dry run, and for a repeated Idempotency-Key."""
    replies: list[Reply]
    """One for each policy that uses it; none if it is unchanged."""


@router.get("")
async def list_networks(call: Operator) -> NetworkList:
    networks = call.service.networks
    return NetworkList(networks=[_summary(networks, name) for name in sorted(networks.all)])


@router.get("/{name}", responses=_MISSING)
async def get_network(call: Operator, name: str, response: Response) -> NetworkReport:
    summary = _summary(call.service.networks, name)
    response.headers.update(etag(summary.version))
    return NetworkReport(**dict(summary), addresses=list(call.service.networks.lists[name].addresses))


@router.put(
    "/{name}",
    response_model=NetworkChanged,
    responses=change_responses(NetworkChanged)
    | {409: {"model": NetworkChanged, **problems.described(409)[409]}},
    openapi_extra=NETWORK_BODY | CHANGE_HEADERS,
)
async def put_network(
    call: Operator, options: Annotated[NetworkOptions, Query()], name: Name, http: Request
) -> Response:
    """Store an address group, and redeploy every policy that uses it. If one cannot, nothing is stored."""
    asked, raw, networks = await options.request(call, http), await http.body(), call.service.networks
    try:
        document = await compute(
            len(raw) // 30, lambda: documents.validate(NETWORK_SCHEMA, documents.load(raw))
        )
        replies = await call.service.once(
            asked, partial(networks.put, name, document["addresses"], asked, options.force)
        )
    except InputError as error:
        raise await compute(len(raw) // 30, partial(documents.with_lines, error, raw)) from None
    version = (
        networks.all[name].version
        if name in networks.all and not (options.dry_run or asked.is_repeat)
        else None
    )
    return respond(NetworkChanged(name=name, version=version, replies=replies), replies, version)


@router.delete("/{name}", responses=problems.described(404, 409, 412))
async def delete_network(call: Operator, name: str, http: Request, _: NoOptions) -> NetworkSummary:
    """Delete a group that no active policy uses."""
    summary = _summary(call.service.networks, name)
    await call.service.networks.delete(name, dispatch.Request(call.sender, condition=condition(http)))
    return summary


def _summary(networks: Networks, name: str) -> NetworkSummary:
    fields, users = networks[name]._asdict(), sorted(user.policy.name for user in networks.users(name))
    return NetworkSummary(**fields, entries=len(networks.lists[name].addresses), used_by=users)
