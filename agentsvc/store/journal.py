"""The event loop's way to the database: one thread, and one commit for all that is waiting."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from agentsvc.errors import StoreError
from agentsvc.store.database import Database
from agentsvc.store.records import Batch, DeploymentRow, Event, Version

_RESULT_DELAY_SECONDS = 0.2  # results wait this long for a change's commit to ride on
_MOST_UNWRITTEN_EVENTS = 100_000  # while the disk is full

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    batch: Batch
    follow: Callable[[list[Version | None]], Any]
    done: asyncio.Future[Any]


class Journal:
    def __init__(self, path: Path, on_event: Callable[[Event], None] = lambda _: None) -> None:
        """`on_event` sees each row that this process adds to the log."""
        self._path, self._on_event = path, on_event
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: Database
        self._entries: list[_Entry] = []
        self._results: dict[str, Callable[[], DeploymentRow]] = {}
        self._events: deque[Event] = deque(maxlen=_MOST_UNWRITTEN_EVENTS)
        self._writer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.commits = 0
        self.error: str | None = None  # why the last write failed

    async def open(self) -> None:
        self._database = await self._call(partial(Database, self._path))

    async def close(self) -> None:
        with suppress(StoreError):
            await self.flush()
        if self._timer:
            self._timer.cancel()
        await self._call(self._database.close)
        self._thread.shutdown()

    async def run(self, query: Callable[[Database], T]) -> T:
        """Use the database for anything but a change that the log records."""
        return await self._call(lambda: query(self._database))

    async def read(self, query: Callable[[Database], T]) -> T:
        """Like `run`, with the latest results and events in the store if it can be written."""
        with suppress(StoreError):
            await self.flush()
        return await self.run(query)

    async def append(self, batch: Batch, follow: Callable[[list[Version | None]], T]) -> T:
        """Commit the batch, then call `follow`, in the log's order even if the caller is gone."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._entries.append(_Entry(batch, follow, done))
        self._start()
        return await done

    async def commit(self, batch: Batch) -> None:
        await self.append(batch, lambda _: None)

    def record(self, deployment: str, row: Callable[[], DeploymentRow]) -> None:
        """Store a deployment's result soon. If it is lost in a crash, the deployment is checked again."""
        self._results[deployment] = row
        self._start_soon()

    def note(self, event: Event) -> None:
        """Add something that has happened to the log soon."""
        self._events.append(event)
        self._start_soon()

    async def flush(self) -> None:
        if self._results or self._events or self._writer:
            await self.commit(Batch())

    def _start_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_RESULT_DELAY_SECONDS, self._start)

    def _start(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._writer = self._writer or asyncio.create_task(self._write())

    async def _write(self) -> None:
        try:
            await self._commit()
            while self._entries:
                await self._commit()
        finally:
            self._writer = None
            if self._results or self._events:
                self._start_soon()

    async def _commit(self) -> None:
        entries, results, events = self._entries, self._results, list(self._events)
        self._entries, self._results = [], {}
        self._events.clear()
        try:
            rows, batches = [row() for row in results.values()], [entry.batch for entry in entries]
            outcomes, logged = await self._call(partial(self._database.write, batches, rows, events))
        except Exception as error:
            if str(error) != self.error:
                log.error("%s", error, exc_info=not isinstance(error, StoreError))
            self.error, self._results = str(error), results | self._results
            self._events.extendleft(reversed(events))
            outcomes, logged = [error] * len(entries), []
        if logged:
            self.error, self.commits = None, self.commits + 1
        for entry, outcome in zip(entries, outcomes, strict=True):
            result = None if isinstance(outcome, Exception) else entry.follow(outcome)
            if entry.done.done():
                continue
            if isinstance(outcome, Exception):
                entry.done.set_exception(outcome)
            else:
                entry.done.set_result(result)
        for event in logged:
            self._on_event(event)

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)
