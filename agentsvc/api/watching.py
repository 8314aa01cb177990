"""/audit, /events and /metrics"""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from agentsvc.api.common import NumberedPage
from agentsvc.api.gate import Auditor, Reader
from agentsvc.reports import Report
from agentsvc.store.database import Database
from agentsvc.store.records import EventKind

router = APIRouter(tags=["service"])

_POLL_SECONDS = 0.1
_EVENTS_A_READ = 500
_FOR_AUDITORS = ("token", "revoke", "denied")


class LogEntry(Report):
    number: int
    at: datetime
    kind: EventKind
    actor: str
    """A token's name, `agentsvc` for the service itself, or `local:USER` for a `token` command."""
    policy: str | None
    version: int | None
    device: str | None
    detail: dict[str, Any]


class AuditFilter(NumberedPage):
    kind: EventKind | None = None
    actor: str | None = None
    policy: str | None = None
    device: str | None = None


class AuditPage(Report):
    entries: list[LogEntry]
    next: str | None


@router.get("/audit")
async def list_audit(call: Auditor, query: Annotated[AuditFilter, Query()]) -> AuditPage:
    """Who did what, and what came of it. Newest first."""
    equal = query.model_dump(exclude={"limit", "cursor"}, exclude_none=True)
    rows = await call.service.journal.read(
        lambda store: store.log_before(query.before, query.limit + 1, **equal)
    )
    page = [LogEntry(**row) for row in rows[: query.limit]]
    return AuditPage(entries=page, next=str(page[-1].number) if len(rows) > len(page) else None)


async def _start(call: Reader, last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None) -> int:
    """Found before the reply begins, so that nothing that happens after that is missed."""
    newest = await call.service.journal.read(lambda database: database.log_before(None, 1))
    end: int = newest[0]["number"] if newest else 0
    return end if last_event_id is None else min(last_event_id, end)


@router.get("/events", response_class=EventSourceResponse)
async def follow_events(
    call: Reader, number: Annotated[int, Depends(_start)]
) -> AsyncIterator[ServerSentEvent]:
    """The rows of /audit as they are added: from now, or after `Last-Event-ID`.

    If some of those have been forgotten, a `gap` event comes first.
    """
    journal, keyring, seen = call.service.journal, call.service.keyring, None
    yield ServerSentEvent(id=str(number), comment="following")
    while keyring.is_valid(call.sender):
        if seen == (journal.commits, keyring.tokens):
            await asyncio.sleep(_POLL_SECONDS)
            continue
        seen = journal.commits, keyring.tokens
        rows = await journal.run(partial(Database.log_after, number=number, limit=_EVENTS_A_READ))
        if rows and rows[0]["number"] > number + 1:
            yield ServerSentEvent(event="gap", data={"after": number, "before": rows[0]["number"]})
        for row in rows:
            number = row["number"]
            if not (call.sender.limits and row["kind"] in _FOR_AUDITORS):
                yield ServerSentEvent(id=str(number), event=row["kind"], data=LogEntry(**row))
        if len(rows) == _EVENTS_A_READ:
            seen = None
        else:
            await asyncio.sleep(_POLL_SECONDS)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(call: Reader) -> Response:
    """For Prometheus."""
    return Response(generate_latest(call.service.monitor.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
