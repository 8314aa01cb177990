"""/policies"""

import heapq
import json
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from agentsvc.api import problems
from agentsvc.api.common import ChangeOptions, Options, Page, change_responses, respond
from agentsvc.api.examples import POLICY_BODY
from agentsvc.api.gate import Caller
from agentsvc.drafts import Draft, draft
from agentsvc.errors import NotFound
from agentsvc.reports import PolicyReport, PolicySummary, Reply, Report, VersionReport
from agentsvc_drivers.threads import compute
from agentsvc_policies import documents
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import InputError, at, quoted

router = APIRouter(prefix="/policies", tags=["policies"])
_MISSING = problems.described(404)
_Number = Annotated[int | None, Field(ge=1, lt=2**31 - 1)]


class PolicyFilter(Page):
    owner: str | None = None
    device: str | None = None
    address: str | None = None
    """Only policies that name this address, or part of this prefix, as a source or destination."""


class PolicyPage(Report):
    policies: list[PolicySummary]
    next: str | None


class VersionFilter(Page):
    cursor: Annotated[str | None, Field(pattern=r"^[0-9]{1,9}$")] = None


class VersionPage(Report):
    versions: list[VersionReport]
    next: str | None


class RollbackOptions(ChangeOptions):
    version: _Number = None
    """Default: the last version that differs from the newest."""


@router.post(
    "",
    response_model=Reply,
    responses=change_responses() | problems.described(413),
    openapi_extra=POLICY_BODY,
)
async def apply_policy(call: Caller, options: Options, request: Request) -> Response:
    """Store a policy, as JSON or YAML, and deploy it."""
    asked = options.request(call)
    raw = await request.body()
    try:
        drafted = await compute(len(raw) // 30, lambda: draft(documents.load(raw)))
        [reply] = await call.service.change([drafted], asked)
    except InputError as error:
        raise await compute(len(raw) // 30, partial(documents.with_lines, error, raw)) from None
    return respond(reply, [reply])


@router.get("")
async def list_policies(call: Caller, query: Annotated[PolicyFilter, Query()]) -> PolicyPage:
    """Active policies, by name."""
    with at("address"):
        named = parse_addresses([query.address]) if query.address is not None else None
    everything = call.service.catalog.active.copy()
    found = (
        name
        for name, active in everything.items()
        if name > (query.cursor or "")
        and query.owner in (None, active.version.owner)
        and (query.device is None or query.device in active.devices)
        and (named is None or active.names(named))
    )
    names = await compute(len(everything), lambda: heapq.nsmallest(query.limit + 1, found))
    page = [everything[name].summary() for name in names[: query.limit]]
    return PolicyPage(policies=page, next=page[-1].name if len(names) > len(page) else None)


@router.get("/{name}", responses=_MISSING)
async def get_policy(call: Caller, name: str) -> PolicyReport:
    active = call.service.catalog[name]
    document = await call.service.journal.run(lambda database: database.document(active.version.digest or ""))
    return PolicyReport(**dict(active.summary()), document=json.loads(document.body))


@router.delete("/{name}", response_model=Reply, responses=change_responses() | _MISSING)
async def withdraw_policy(call: Caller, options: Options, name: str) -> Response:
    """Take a policy off its devices. Its versions are kept."""
    if not call.service.knows(name):
        raise NotFound(f"there is no active policy named {quoted(name)}")
    [reply] = await call.service.change([Draft(name)], options.request(call))
    return respond(reply, [reply])


@router.get("/{name}/versions", responses=_MISSING)
async def list_versions(call: Caller, name: str, query: Annotated[VersionFilter, Query()]) -> VersionPage:
    """Newest first."""
    before = int(query.cursor) if query.cursor else None
    found = await call.service.journal.run(lambda database: database.versions(name, before, query.limit + 1))
    if not found and before is None:
        raise NotFound(f"there has never been a policy named {quoted(name)}")
    page = [
        VersionReport.model_validate(v._asdict() | {"version": v.number, "withdrawn": v.digest is None})
        for v in found[: query.limit]
    ]
    return VersionPage(versions=page, next=str(page[-1].version) if len(found) > len(page) else None)


@router.post("/{name}/rollback", response_model=Reply, responses=change_responses() | _MISSING)
async def roll_back_policy(call: Caller, options: Annotated[RollbackOptions, Query()], name: str) -> Response:
    """Store an earlier version as the newest, and deploy it. Its ttl starts again."""
    asked = options.request(call)
    [reply] = await call.service.change(
        [await call.service.earlier(name, options.version)], asked, "rollback"
    )
    return respond(reply, [reply])
