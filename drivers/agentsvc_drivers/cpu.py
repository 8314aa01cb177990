"""A device's CPU load, sampled on a connection of its own so that it never delays a change."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

from agentsvc_drivers.errors import DeviceError, Unusable

IDLE_SECONDS = 2.0
_SHORT_CHANGE_SECONDS = 0.01  # a change that is over by then is not worth a reading


class Ticks(NamedTuple):
    """Counters that only grow."""

    busy: float
    total: float

    def percent_since(self, earlier: "Ticks") -> float | None:
        elapsed = self.total - earlier.total
        return round(100 * (self.busy - earlier.busy) / elapsed, 1) if elapsed > 0 else None


class CpuSource(Protocol):
    @property
    def interval(self) -> float:
        """The shortest time over which a load means something."""

    @property
    def lag(self) -> float:
        """How far a reading may trail the time at which it is taken."""

    async def read(self) -> Ticks: ...

    async def close(self) -> None: ...


@dataclass
class CpuLoad:
    """Percent of all the device's CPUs: just before a change, and over the whole intervals within it."""

    before: float | None = None
    mean: float | None = None
    peak: float | None = None
    samples: int = 0


class CpuMonitor:
    def __init__(self, open_source: Callable[[], Awaitable[CpuSource]]) -> None:
        self._open = open_source
        self._readings: deque[tuple[float, Ticks]] = deque(maxlen=10_000)
        self._watched, self._watchers = asyncio.Event(), 0
        self._interval = self._lag = 0.0
        self._trouble: str | None = "no reading has come in yet"

    @property
    def latest(self) -> float | None:
        if self._trouble or len(self._readings) < 2:
            return None
        return self._readings[-1][1].percent_since(self._readings[-2][1])

    @property
    def why_missing(self) -> str:
        return self._trouble or f"the change did not span a whole CPU interval of {self._interval:g} s"

    @contextmanager
    def watch(self) -> Iterator[CpuLoad]:
        """Sample as often as the device allows while the block runs, and fill in the load when it ends."""
        load, start = CpuLoad(before=self.latest), time.monotonic()
        timer = asyncio.get_running_loop().call_later(_SHORT_CHANGE_SECONDS, self._watched.set)
        self._watchers += 1
        try:
            yield load
        finally:
            timer.cancel()
            self._watchers -= 1
            if not self._watchers:
                self._watched.clear()
            if time.monotonic() > start + _SHORT_CHANGE_SECONDS:
                during = [ticks for taken, ticks in self._readings if taken >= start + self._lag]
                loads = [p for a, b in pairwise(during) if (p := b.percent_since(a)) is not None]
                if loads:
                    load.mean, load.peak, load.samples = (
                        during[-1].percent_since(during[0]),
                        max(loads),
                        len(loads),
                    )

    async def run(self, connected: asyncio.Event) -> None:
        """Logs in only while the device's main connection is up, which shows that the login works."""
        while True:
            await connected.wait()
            try:
                source = await self._open()
                try:
                    await self._sample(source)
                finally:
                    await source.close()
            except DeviceError as error:
                self._trouble = str(error)
                await asyncio.sleep(60 if isinstance(error, Unusable) else 5)

    async def _sample(self, source: CpuSource) -> None:
        self._interval, self._lag = source.interval, source.lag
        self._readings.clear()
        while True:
            self._readings.append((time.monotonic(), await source.read()))
            if len(self._readings) > 1:
                self._trouble = None
            await asyncio.sleep(source.interval)
            if not self._trouble:
                with suppress(TimeoutError):
                    async with asyncio.timeout(IDLE_SECONDS):
                        await self._watched.wait()
