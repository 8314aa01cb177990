"""Keeping hands off a device, across restarts."""

import math
import time
from collections.abc import Mapping

from sqlalchemy import Executable, select

from agentsvc.reconciler import Reconciler
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Event, EventKind
from agentsvc.store.tables import pauses


class Pauses:
    def __init__(self, journal: Journal, devices: Mapping[str, Reconciler]) -> None:
        self._journal, self._devices = journal, devices

    async def load(self) -> None:
        for name, until in await self._journal.run(lambda database: database.rows(select(pauses))):
            if name in self._devices:
                self._devices[name].leave_alone(until or math.inf)

    async def pause(self, device: Reconciler, seconds: float, actor: str) -> None:
        """Returns once a push that is under way has ended. A device that was released stays so."""
        if device.paused_until != math.inf:
            await self._store("pause", device, actor, time.time() + seconds)
        await device.idle()

    async def release(self, device: Reconciler, actor: str) -> None:
        earlier = device.paused_until
        await self._store("release", device, actor, math.inf)
        try:
            await device.release()
        except Exception:
            await self._store("pause" if earlier > time.time() else "resume", device, actor, earlier)
            raise

    async def resume(self, device: Reconciler, actor: str) -> None:
        await self._store("resume", device, actor, 0)

    async def _store(self, kind: EventKind, device: Reconciler, actor: str, until: float) -> None:
        end = None if until == math.inf else until
        statements: list[Executable] = [pauses.delete().where(pauses.c.device == device.name)]
        statements += [pauses.insert().values(device=device.name, until=end)] if until else []
        event = Event(
            kind, actor, device=device.name, detail={"seconds": round(end - time.time())} if end else None
        )
        await self._journal.append(
            Batch(statements=statements, events=[event]), lambda _: device.leave_alone(until)
        )
