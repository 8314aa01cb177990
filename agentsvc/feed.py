"""The log as a stream of server-sent events, for any number of readers."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from agentsvc.access.roles import Sender
from agentsvc.reports import Report
from agentsvc.service import Service
from agentsvc.store.database import Database
from agentsvc.store.records import EventKind

_POLL_SECONDS = 0.02
_PING_SECONDS = 15
_ROWS_A_PAGE, _KEPT_PAGES = 200, 32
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


class _Frame(NamedTuple):
    number: int
    kind: str
    text: str


class Feed:
    """A reader is only a position in the log, so nothing is queued for a slow one.

    Readers at the same position share one page, and the store reads one page at a time, between commits.
    """

    def __init__(self, service: Service) -> None:
        self._journal, self._keyring = service.journal, service.keyring
        self._pages: dict[int, list[_Frame]] = {}  # by the number that they follow
        self._reading = asyncio.Lock()
        self._nothing_after: object = None
        self.closed = False

    async def end(self) -> int:
        return await self._journal.read(Database.log_end)

    async def follow(
        self, sender: Sender, after: int | None, end: int, kinds: Collection[str]
    ) -> AsyncIterator[str]:
        number, hidden = end if after is None else after, _FOR_AUDITORS if sender.limits else ()
        if number > end:  # the reader followed another store, or one that has been restored from a backup
            yield _gap(number, end + 1)
            number = end
        yield f": following\nid: {number}\n\n"
        sent_at = time.monotonic()
        while self._keyring.is_valid(sender) and not self.closed:
            page = await self._page(number)
            text = _gap(number, page[0].number) if page and page[0].number > number + 1 else ""
            text += "".join(f.text for f in page if f.kind not in hidden and (f.kind in kinds or not kinds))
            number = page[-1].number if page else number
            if text or time.monotonic() > sent_at + _PING_SECONDS:
                yield text or f": ping\nid: {number}\n\n"
                sent_at = time.monotonic()
            await asyncio.sleep(0 if len(page) == _ROWS_A_PAGE else _POLL_SECONDS)

    async def _page(self, after: int) -> list[_Frame]:
        async with self._reading:
            now = after, self._journal.commits, self._keyring.tokens  # `token` commands write rows too
            if after not in self._pages and now != self._nothing_after:
                rows = await self._journal.run(partial(Database.log_after, number=after, limit=_ROWS_A_PAGE))
                if rows:
                    self._pages[after] = [_frame(LogEntry(**row)) for row in rows]
                else:
                    self._nothing_after = now
                if len(self._pages) > _KEPT_PAGES:
                    del self._pages[next(iter(self._pages))]
            return self._pages.get(after, [])


def _frame(entry: LogEntry) -> _Frame:
    text = f"event: {entry.kind}\ndata: {entry.model_dump_json()}\nid: {entry.number}\n\n"
    return _Frame(entry.number, entry.kind, text)


def _gap(after: int, before: int) -> str:
    data = json.dumps({"kind": "gap", "after": after, "before": before})
    return f"event: gap\ndata: {data}\nid: {before - 1}\n\n"
