"""Keeping hands off a device, across restarts."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress

from sqlalchemy import Executable, select

from agentsvc.errands import Errands
from agentsvc.managed import ManagedDevice
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Event, EventKind
from agentsvc.store.tables import pauses
from agentsvc_drivers.errors import Unreachable


class Pauses:
    def __init__(self, journal: Journal, devices: Mapping[str, ManagedDevice], errands: Errands) -> None:
        self._journal, self._devices, self._errands = journal, devices, errands

    @staticmethod
    def read(database: Database) -> dict[str, float]:
        return {name: until or math.inf for name, until in database.rows(select(pauses))}

    def take(self, stored: Mapping[str, float]) -> None:
        for name, device in self._devices.items():
            device.leave_alone(stored.get(name, 0))

    async def pause(self, device: ManagedDevice, seconds: float, actor: str) -> None:
        """Returns once a push that is under way has ended. A device that was released stays so."""
        if device.paused_until != math.inf:
            await self._store("pause", device, actor, time.time() + seconds)
        with suppress(Unreachable):  # whichever instance drives it next will find the pause
            await self._errands.idle(device)

    async def release(self, device: ManagedDevice, actor: str) -> None:
        earlier = device.paused_until
        await self._store("release", device, actor, math.inf)
        try:
            await self._errands.release(device)
        except Exception:
            await self._store("pause" if earlier > time.time() else "resume", device, actor, earlier)
            raise

    async def resume(self, device: ManagedDevice, actor: str) -> None:
        await self._store("resume", device, actor, 0)

    async def _store(self, kind: EventKind, device: ManagedDevice, actor: str, until: float) -> None:
        end = None if until == math.inf else until
        statements: list[Executable] = [pauses.delete().where(pauses.c.device == device.name)]
        statements += [pauses.insert().values(device=device.name, until=end)] if until else []
        event = Event(
            kind, actor, device=device.name, detail={"seconds": round(end - time.time())} if end else None
        )
        await self._journal.append(
            Batch(statements=statements, events=[event]), lambda _: device.leave_alone(until)
        )
