"""The event loop's way to the database: one thread, and one commit for all that is waiting."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from agentsvc.errors import Lost, ServiceError, StoreError
from agentsvc.store.database import Database
from agentsvc.store.engines import Location
from agentsvc.store.news import News, Position
from agentsvc.store.records import Batch, DeploymentRow, Event, Status, Version
from agentsvc.store.writing import Outcome

_RESULT_DELAY_SECONDS = 0.2  # results wait this long for a change's commit to ride on
_MOST_UNWRITTEN_EVENTS = 100_000  # while the disk is full

T = TypeVar("T")

log = logging.getLogger(__name__)


class Progressing(Protocol):
    """A deployment. The commit that changes its stored status adds a row to the log."""

    logged: Status

    def row(self) -> DeploymentRow: ...

    def event(self) -> Event: ...


class _Entry(NamedTuple):
    batch: Batch
    check: Callable[[], None]
    follow: Callable[[list[Version | None]], Any]
    done: asyncio.Future[Any]


@dataclass
class _Commit:
    entries: list[_Entry] = field(default_factory=list)
    results: dict[str, Progressing] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    rows: list[DeploymentRow] = field(default_factory=list)
    statuses: list[Event] = field(default_factory=list)


class Journal:
    def __init__(
        self,
        location: Location,
        on_event: Callable[[Event], None] = lambda _: None,
        session: str = "agentsvc",
    ) -> None:
        """`on_event` sees each row that this process adds to the log."""
        self._open, self._on_event = partial(Database, location, session), on_event
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: Database
        self._entries: list[_Entry] = []
        self._readers: list[asyncio.Future[None]] = []
        self._results: dict[str, Progressing] = {}
        self._writing: Container[str] = ()
        self._events: deque[Event] = deque(maxlen=_MOST_UNWRITTEN_EVENTS)
        self._is_due = False
        self._worker: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.is_shared = not isinstance(location, Path)
        self.position = Position(0, 0)  # how far memory has followed the store
        self.digest: Callable[[Database, News], Callable[[], None]] | None = None
        """Reads what other instances have written, and gives a function that puts it into memory."""
        self.on_lost: Callable[[Lost], None] = lambda _: None
        self.commits = 0
        self.error: str | None = None  # why the last write failed

    async def open(self) -> None:
        self._database = await self._call(self._open)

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

    async def append(
        self,
        batch: Batch,
        follow: Callable[[list[Version | None]], T],
        check: Callable[[], None] = lambda: None,
    ) -> T:
        """Commit the batch, then call `follow`, in the log's order even if the caller is gone.

        `check` may still refuse it. By then memory has every earlier commit, and no other can come first.
        """
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._entries.append(_Entry(batch, check, follow, done))
        self._write_now()
        return await done

    async def commit(self, batch: Batch, check: Callable[[], None] = lambda: None) -> None:
        await self.append(batch, lambda _: None, check)

    def record(self, id: str, deployment: Progressing, now: bool = False) -> None:
        """Store a deployment's result soon. If it is lost in a crash, the deployment is checked again."""
        self._results[id] = deployment
        self._write_now() if now else self._write_soon()

    def note(self, event: Event) -> None:
        """Add something that has happened to the log soon."""
        self._events.append(event)
        self._write_soon()

    async def flush(self) -> None:
        if self._results or self._events or self._worker:
            await self.commit(Batch())

    async def stored(self, deployments: Iterable[str]) -> None:
        """Return once the results that have been recorded for these are in the store."""
        if any(id in self._results or id in self._writing for id in deployments):
            await self.commit(Batch())

    async def catch_up(self) -> None:
        """Follow all that other instances have committed until now."""
        if self.digest:
            self._readers.append(done := asyncio.get_running_loop().create_future())
            self._worker = self._worker or asyncio.create_task(self._work())
            await done

    def _write_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_RESULT_DELAY_SECONDS, self._write_now)

    def _write_now(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._is_due, self._worker = True, self._worker or asyncio.create_task(self._work())

    async def _work(self) -> None:
        try:
            while self._is_due or self._readers:
                readers, self._readers = self._readers, []
                error = await (self._commit() if self._is_due else self._read_news())
                self._writing = ()
                for reader in readers:
                    _settle(reader, error)
                await asyncio.sleep(0)  # those who waited go on before the next checks
        finally:
            self._worker = None
            if self._results or self._events:
                self._write_soon()

    async def _read_news(self) -> Exception | None:
        try:
            (await self._call(self._news))()
        except Exception as error:
            self.error = str(self._failure(error))
            return error
        self.error = None
        return None

    def _news(self) -> Callable[[], None]:
        """In the store's thread."""
        assert self.digest
        with _following():
            news = News.after(self._database, self.position)
            apply = self.digest(self._database, news)

        def follow() -> None:
            if news.position != self.position:
                self.position, self.commits = news.position, self.commits + 1
                with _following():
                    apply()

        return follow

    async def _commit(self) -> Exception | None:
        commit, loop = _Commit(), asyncio.get_running_loop()

        async def gather(follow: Callable[[], None]) -> None:
            follow()
            self._gather(commit)

        def write() -> tuple[list[Outcome], list[Event], Position]:
            with self._database.transaction():
                if self.digest:
                    asyncio.run_coroutine_threadsafe(gather(self._news()), loop).result()
                revision = self.position.next_revision() if self.is_shared and commit.rows else None
                outcomes, logged = self._database.write(
                    [entry.batch for entry in commit.entries],
                    [row._replace(revision=revision) for row in commit.rows],
                    commit.events + commit.statuses,
                )
            return (
                outcomes,
                logged,
                Position(self.position.log + len(logged), revision or self.position.revision),
            )

        try:
            if not self.digest:
                self._gather(commit)
            outcomes, logged, self.position = await self._call(write)
        except Exception as error:
            failure = self._failure(error)
            self.error, self._results = str(failure), commit.results | self._results
            self._events.extendleft(reversed(commit.events))
            waiting, self._entries, self._is_due = self._entries, [], False
            for entry in commit.entries + waiting:
                _settle(entry.done, failure)
            return failure
        if logged:
            self.error, self.commits = None, self.commits + 1
        for row in commit.rows:
            commit.results[row.id].logged = row.status
        for entry, outcome in zip(commit.entries, outcomes, strict=True):
            _settle(entry.done, outcome if isinstance(outcome, Exception) else entry.follow(outcome))
        loop.call_soon(self._announce, logged)  # after those who waited, so that a push is on its way first
        return None

    def _announce(self, events: list[Event]) -> None:
        for event in events:
            self._on_event(event)

    def _gather(self, commit: _Commit) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            try:
                entry.check()
                commit.entries.append(entry)
            except ServiceError as refusal:
                _settle(entry.done, refusal)
        commit.results, commit.events = self._results, list(self._events)
        self._writing, self._results, self._is_due = self._results, {}, False
        self._events.clear()
        for deployment in commit.results.values():
            commit.rows.append(row := deployment.row())
            commit.statuses += [deployment.event()] if row.status != deployment.logged else []

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, Lost):
            self.on_lost(error)
        if str(error) != self.error:
            log.error("%s", error, exc_info=error.__cause__ if isinstance(error, StoreError) else error)
        return error

    async def _call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)


@contextmanager
def _following() -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except Exception as error:
        raise Lost(f"cannot follow what another instance has stored: {error}") from error


def _settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if not future.done():
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
