"""`bench-deploy`: what it takes to deploy N rules that each deny one host, and then permit the rest.

It repeats the experiment of Saliou, Buchanan, Graves and Munoz (2006).
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from agentsvc_benchmarks.agents import Agent
from agentsvc_benchmarks.results import Row
from agentsvc_drivers.cpu import CpuLoad, Ticks
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Driver, Scope
from agentsvc_drivers.errors import DeviceError, Refused
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies import addresses

SCRATCH_NAME = "agentsvc_bench"
_IDLE_SECONDS = 0.5


def random_hosts(count: int, seed: int) -> list[str]:
    """From 240.0.0.0/4, so that they match no traffic; all even, so that none can be merged."""
    return addresses.texts(4, (0xF0000000 + 2 * n for n in random.Random(seed).sample(range(1 << 27), count)))


@contextmanager
def scratch_list(device: Device, scope: Scope) -> Iterator[None]:
    """Show that the scope's name is unused on the device, and remove all that bears it afterwards."""

    async def visit(work: Callable[[Driver[Any]], Awaitable[Any]]) -> Any:
        driver = PLATFORMS[device.platform].driver(device, scope)
        await driver.connect()
        try:
            return await work(driver)
        finally:
            await driver.close()

    if asyncio.run(visit(lambda driver: driver.read(thorough=False))):
        raise Refused(f"the device already has rules named {scope.name}; is another benchmark running?")
    try:
        yield
    finally:
        asyncio.run(visit(lambda driver: driver.release()))


def measure(
    agent: Agent,
    device: Device,
    hosts: Sequence[str],
    probe: Callable[[], Any] | None,
    step: Callable[[], None],
) -> Row:
    """Deploy and clear the list `agent.rounds` times, and report the round of median time."""
    row = Row(device.platform, device.transport, agent.name, len(hosts))
    rounds: list[tuple[float, Traffic]] = []
    try:
        before = probe() if probe else None
        with _cpu_meter(device) as meter:
            for number in range(agent.rounds):
                try:
                    agent.prepare(hosts)
                    with meter.running():
                        start = time.perf_counter()
                        traffic = agent.deploy()
                        rounds.append((time.perf_counter() - start, traffic))
                    row.verified = agent.verify() and (row.verified or number == 0)
                    if probe and number == agent.rounds - 1:
                        row.probes = {"before": before, "after": probe()}
                finally:
                    agent.clear()
                step()
    except DeviceError as error:
        row.error, row.verified = str(error), False
        return row
    seconds, traffic = sorted(rounds)[len(rounds) // 2]
    row.seconds, row.rounds_seconds = round(seconds, 5), [round(each, 5) for each, _ in rounds]
    row.count(traffic)
    row.cpu_percent = meter.load()
    if row.cpu_percent.mean is None:
        row.not_measured["cpu_percent.mean"] = (
            "the rounds together were shorter than the device's CPU interval"
        )
    if not probe:
        row.not_measured["probes"] = "the inventory has no probes for it"
    return row


class _CpuMeter:
    """Adds up the device's counters over the rounds, since one round can be shorter than their interval."""

    def __init__(self, read: Callable[[], Ticks], interval: float) -> None:
        self._read, self._interval = read, interval
        self._rounds: list[tuple[float, Ticks]] = []
        start = read()
        time.sleep(max(interval, _IDLE_SECONDS))
        self._before = read().percent_since(start)

    @contextmanager
    def running(self) -> Iterator[None]:
        start, first = time.monotonic(), self._read()
        yield
        last = self._read()
        self._rounds.append(
            (time.monotonic() - start, Ticks(last.busy - first.busy, last.total - first.total))
        )

    def load(self) -> CpuLoad:
        """The peak is that of the busiest round, where rounds are long enough to have a load of their own."""
        zero = Ticks(0, 0)
        if sum(seconds for seconds, _ in self._rounds) < self._interval:
            return CpuLoad(self._before)
        total = Ticks(*map(sum, zip(*(ticks for _, ticks in self._rounds), strict=True)))
        loads = [
            ticks.percent_since(zero) or 0 for seconds, ticks in self._rounds if seconds >= self._interval
        ]
        peak = max(loads) if len(loads) == len(self._rounds) > 1 else None
        return CpuLoad(self._before, total.percent_since(zero), peak, len(self._rounds))


@contextmanager
def _cpu_meter(device: Device) -> Iterator[_CpuMeter]:
    with asyncio.Runner() as runner:
        source = runner.run(PLATFORMS[device.platform].cpu(device))
        try:
            yield _CpuMeter(lambda: runner.run(source.read()), source.interval)
        finally:
            runner.run(source.close())
