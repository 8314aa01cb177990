"""/policies"""

import heapq
import json
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from agentsvc.api import problems
from agentsvc.api.common import (
    CHANGE_HEADERS,
    ChangeOptions,
    NumberedPage,
    Options,
    Page,
    change_responses,
    etag,
    respond,
)
from agentsvc.api.examples import POLICY_BODY
from agentsvc.api.gate import Reader, Writer
from agentsvc.drafts import Draft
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


class VersionPage(Report):
    versions: list[VersionReport]
    next: str | None


class RollbackOptions(ChangeOptions):
    version: _Number = None
    """Default: the last version that differs from the newest."""


@router.post(
    "",
    response_model=Reply,
    responses=change_responses(),
    openapi_extra=POLICY_BODY | CHANGE_HEADERS,
)
async def apply_policy(call: Writer, options: Options, http: Request) -> Response:
    """Store a policy, as JSON or YAML, and deploy it."""
    asked, raw = await options.request(call, http), await http.body()
    try:
        drafted = await compute(len(raw) // 30, lambda: call.service.draft(documents.load(raw), call.sender))
        [reply] = await call.service.change([drafted], asked)
    except InputError as error:
        raise await compute(len(raw) // 30, partial(documents.with_lines, error, raw)) from None
    return respond(reply, [reply], reply.version)


@router.get("")
async def list_policies(call: Reader, query: Annotated[PolicyFilter, Query()]) -> PolicyPage:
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
        and (named is None or active.policy.names(named))
    )
    names = await compute(len(everything), lambda: heapq.nsmallest(query.limit + 1, found))
    page = [everything[name].summary() for name in names[: query.limit]]
    return PolicyPage(policies=page, next=page[-1].name if len(names) > len(page) else None)


@router.get("/{name}", responses=_MISSING)
async def get_policy(call: Reader, name: str, response: Response) -> PolicyReport:
    active = call.service.catalog[name]
    response.headers.update(etag(active.version.number))
    document = await call.service.journal.run(lambda database: database.document(active.version.digest or ""))
    return PolicyReport(**dict(active.summary()), document=json.loads(document.body))


@router.delete(
    "/{name}", response_model=Reply, responses=change_responses() | _MISSING, openapi_extra=CHANGE_HEADERS
)
async def withdraw_policy(call: Writer, options: Options, name: str, http: Request) -> Response:
    """Take a policy off its devices. Its versions are kept."""
    [reply] = await call.service.change([Draft(name)], await options.request(call, http))
    return respond(reply, [reply], reply.version)


@router.get("/{name}/versions", responses=_MISSING)
async def list_versions(call: Reader, name: str, query: Annotated[NumberedPage, Query()]) -> VersionPage:
    """Newest first."""
    before = query.before
    found = await call.service.journal.run(lambda database: database.versions(name, before, query.limit + 1))
    if not found and before is None:
        raise NotFound(f"there has never been a policy named {quoted(name)}")
    page = [
        VersionReport.model_validate(v._asdict() | {"version": v.number, "withdrawn": v.digest is None})
        for v in found[: query.limit]
    ]
    return VersionPage(versions=page, next=str(page[-1].version) if len(found) > len(page) else None)


@router.post(
    "/{name}/rollback",
    response_model=Reply,
    responses=change_responses() | _MISSING,
    openapi_extra=CHANGE_HEADERS,
)
async def roll_back_policy(
    call: Writer, options: Annotated[RollbackOptions, Query()], name: str, http: Request
) -> Response:
    """Store an earlier version as the newest, and deploy it. Its ttl starts again."""
    [reply] = await call.service.roll_back(name, options.version, await options.request(call, http))
    return respond(reply, [reply], reply.version)
