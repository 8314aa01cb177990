"""/audit, /events and /metrics"""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from agentsvc.api.common import NumberedPage, Strict
from agentsvc.api.gate import Auditor, Reader
from agentsvc.feed import Feed, LogEntry
from agentsvc.reports import Report
from agentsvc.store.records import EventKind

router = APIRouter(tags=["service"])


class EventFilter(Strict):
    kind: list[EventKind] = []  # noqa: RUF012
    """Default: all."""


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


@router.get("/events", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
async def follow_events(
    call: Reader,
    query: Annotated[EventFilter, Query()],
    http: Request,
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None,
) -> Response:
    """The rows of /audit as they are added: from now, or after `Last-Event-ID`.

    If some of those have been forgotten, a `gap` event comes first.
    """
    feed: Feed = http.app.state.feed
    end = await feed.end()  # before the reply begins, so that nothing that happens after that is missed
    return StreamingResponse(
        feed.follow(call.sender, last_event_id, end, query.kind),
        headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
        media_type="text/event-stream",
    )


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(call: Reader) -> Response:
    """For Prometheus."""
    return Response(generate_latest(call.service.monitor.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
