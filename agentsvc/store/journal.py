"""The event loop's way to the database: one thread, and one commit for all that is waiting."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sqlalchemy.exc import DBAPIError

from agentsvc.errors import StoreError
from agentsvc.store.database import Change, Database, DeploymentRow, Version

_RESULT_DELAY_SECONDS = 0.2  # results wait this long for a change's commit to ride on

T = TypeVar("T")


class _Entry(NamedTuple):
    changes: Sequence[Change]
    follow: Callable[[list[Version | None]], Any]
    done: asyncio.Future[Any]


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "store")
        self._database: Database
        self._entries: list[_Entry] = []
        self._results: dict[str, Callable[[], DeploymentRow]] = {}
        self._writer: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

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
        """Use the database for anything but a change to a policy."""
        return await self._call(lambda: query(self._database))

    async def append(self, changes: Sequence[Change], follow: Callable[[list[Version | None]], T]) -> T:
        """Commit the changes together, then call `follow`, in the log's order even if the caller is gone."""
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._entries.append(_Entry(changes, follow, done))
        self._start()
        return await done

    def record(self, deployment: str, row: Callable[[], DeploymentRow]) -> None:
        """Store a deployment's result soon. If it is lost in a crash, the deployment is checked again."""
        self._results[deployment] = row
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_RESULT_DELAY_SECONDS, self._start)

    async def flush(self) -> None:
        if self._results or self._writer:
            await self.append([], lambda _: None)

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
            for deployment in list(self._results)[:1]:
                self.record(deployment, self._results[deployment])

    async def _commit(self) -> None:
        entries, results, self._entries, self._results = self._entries, self._results, [], {}
        changes = [change for entry in entries for change in entry.changes]
        try:
            rows = [row() for row in results.values()]
            made = iter(await self._call(partial(self._database.write, changes, rows)))
        except StoreError as error:
            self._results = results | self._results
            for entry in entries:
                if not entry.done.done():
                    entry.done.set_exception(error)
            return
        for entry in entries:
            outcome = entry.follow([next(made) for _ in entry.changes])
            if not entry.done.done():
                entry.done.set_result(outcome)

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function)
        except DBAPIError as error:
            raise StoreError(f"cannot use the store {self._path}: {error.orig}") from None
