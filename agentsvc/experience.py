"""What has been measured on each device, kept across restarts and shared with `bench-deploy`."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from sqlalchemy import select

from agentsvc.effects import Effects, Observation
from agentsvc.errors import StoreError
from agentsvc.forecast import Forecast, Sample
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.tables import measurements

SAVE_SECONDS = 5


@dataclass
class Experience:
    forecast: Forecast = field(default_factory=Forecast)
    effects: Effects = field(default_factory=Effects)
    stored_at: float | None = None  # of the stored row that it includes
    is_saved: bool = True

    def record(self, observation: Observation) -> None:
        self.effects.record(observation)
        self.is_saved = False

    def body(self) -> str:
        self.is_saved = self.forecast.is_saved = True
        return json.dumps({"pushes": self.forecast.samples, "probes": self.effects.observations})

    def merge(self, body: str) -> None:
        data = json.loads(body)
        self.forecast.merge(Sample(*row) for row in data["pushes"])  # a new field goes last, with a default
        for observation in data["probes"]:
            self.effects.record(Observation(*observation))


def add(database: Database, device: str, experience: Experience) -> None:
    """From another process. A running service picks it up."""
    with database.transaction():
        for _, _, body in _newer(database, {device: None}):
            experience.merge(body)
        _store(database, {device: experience.body()})


async def exchange(journal: Journal, devices: Mapping[str, Experience]) -> None:
    """Take in what is new in the store, and store what is new here."""
    known = {name: each.stored_at for name, each in devices.items()}
    with suppress(StoreError):
        for name, at, body in await journal.run(lambda database: _newer(database, known)):
            devices[name].merge(body)
            devices[name].stored_at = at
    unsaved = {name: each for name, each in devices.items() if not (each.is_saved and each.forecast.is_saved)}
    bodies = {name: each.body() for name, each in unsaved.items()}
    try:
        at = await journal.run(lambda database: _store(database, bodies)) if bodies else 0
    except StoreError:
        at = 0
    for each in unsaved.values():
        each.stored_at, each.is_saved = at or each.stored_at, each.is_saved and bool(at)


def _newer(database: Database, known: Mapping[str, float | None]) -> list[tuple[str, float, str]]:
    stamps = database.rows(select(measurements.c.device, measurements.c.at))
    names = [name for name, at in stamps if known.get(name, at) != at]
    return list(database.rows(select(measurements).where(measurements.c.device.in_(names)))) if names else []


def _store(database: Database, bodies: Mapping[str, str]) -> float:
    now = time.time()
    with database.transaction() as connection:
        connection.execute(measurements.delete().where(measurements.c.device.in_(bodies)))
        connection.execute(
            measurements.insert(), [{"device": n, "at": now, "body": b} for n, b in bodies.items()]
        )
    return now
