"""/policies"""

import heapq
import json
from collections.abc import Collection, Iterable, Mapping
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
from agentsvc.catalog import Active
from agentsvc.drafts import Draft
from agentsvc.errors import NotFound
from agentsvc.reports import PolicyReport, PolicySummary, Reply, Report, VersionReport
from agentsvc_drivers.threads import compute
from agentsvc_policies import documents
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import Addresses, Masked
from agentsvc_policies.errors import InputError, at, quoted

router = APIRouter(prefix="/policies", tags=["policies"])
_MISSING = problems.described(404)
_Number = Annotated[int | None, Field(ge=1, lt=2**31 - 1)]


class PolicyFilter(Page):
    search: str | None = None
    """Only policies with this text in their name."""
    owner: str | None = None
    device: str | None = None
    address: str | None = None
    """Only policies that name this address, or part of this prefix, as a source or destination."""

    def passing(self, active: Mapping[str, Active], named: Addresses | None) -> Collection[str]:
        """The cheapest test comes first, and one that was not asked for costs nothing."""
        found: Collection[str] = active
        if self.search:
            found = [name for name in found if self.search in name]
        if self.owner is not None:
            found = [name for name in found if active[name].version.owner == self.owner]
        if self.device is not None:
            found = [name for name in found if self.device in active[name].devices]
        if named is not None:
            found = [name for name in _near(found, active, named) if active[name].policy.names(named)]
        return found


def _near(names: Iterable[str], active: Mapping[str, Active], named: Addresses) -> set[str]:
    """Leave out the policies that lie wholly below or above the addresses, to save exact tests."""
    parts = [part for family in named.values() for part in family]
    if any(isinstance(part, Masked) for part in parts):
        return set(names)
    low, high = min(part[0] for part in parts), max(part[-1] for part in parts)
    return {
        name
        for name in names
        for rule in active[name].policy.rules
        for part in (rule.match.source, rule.match.destination)
        if part and (type(part) is Masked or (part[0] < high and low < part[-1]))
    }


class PolicyPage(Report):
    policies: list[PolicySummary]
    total: int
    """How many pass the filters, on all pages."""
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

    def find() -> tuple[int, list[str]]:
        found = query.passing(everything, named)
        later = filter((query.cursor or "").__lt__, found)
        return len(found), heapq.nsmallest(query.limit + 1, later)

    total, names = await compute(len(everything), find)
    page = [everything[name].summary() for name in names[: query.limit]]
    return PolicyPage(policies=page, total=total, next=page[-1].name if len(names) > len(page) else None)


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
