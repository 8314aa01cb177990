"""`bench-deploy`: what it takes to deploy N rules that each deny one host, and then permit the rest.

It repeats the experiment of Saliou, Buchanan, Graves and Munoz (2006).
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TypeVar

from agentsvc_benchmarks.agents import Agent
from agentsvc_benchmarks.results import Row
from agentsvc_drivers.checkup import release_device
from agentsvc_drivers.cpu import CpuLoad, CpuSource, Ticks
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.errors import DeviceError, Refused
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies import addresses

SCRATCH_NAME = "agentsvc_bench"
_IDLE_SECONDS = 0.3

T = TypeVar("T")


def random_hosts(count: int, seed: int) -> list[str]:
    """From 240.0.0.0/4, so that they match no traffic; all even, so that none can be merged."""
    numbers = random.Random(seed).sample(range(1 << 27), count)
    return addresses.texts(4, (0xF0000000 + 2 * number for number in numbers))


def software_of(device: Device) -> str:
    """As the device names it. Changes nothing."""

    async def ask() -> str:
        driver = PLATFORMS[device.platform].driver(device, Scope())
        try:
            await driver.connect()
            return f"{device.platform}, {(await driver.facts()).software}"
        finally:
            await driver.close()

    return asyncio.run(ask())


@contextmanager
def scratch_list(device: Device, scope: Scope) -> Iterator[None]:
    """Show that the scope's name is unused on the device, and remove all that bears it afterwards."""

    async def is_used() -> bool:
        driver = PLATFORMS[device.platform].driver(device, scope)
        try:
            await driver.connect()
            await driver.facts()
            return await driver.read(thorough=False)
        finally:
            await driver.close()

    if asyncio.run(is_used()):
        advice = "if no other benchmark is running, remove them with `agentsvc device release --bench`"
        raise Refused(f"the device already has rules named {scope.name}; {advice}")
    try:
        yield
    finally:
        asyncio.run(release_device(device, scope))


async def measure(agent: Agent, device: Device, hosts: Sequence[str], step: Callable[[], None]) -> Row:
    """Deploy and clear the list `agent.rounds` times, and report the round of median time."""
    row = Row(device.platform, device.transport, agent.name, len(hosts))
    try:
        source = await PLATFORMS[device.platform].cpu(device)
        try:
            await _run_rounds(row, agent, device, hosts, _CpuMeter(source), step)
        finally:
            await source.close()
    except DeviceError as error:
        row.error, row.verified = str(error), False
    return row


async def _run_rounds(
    row: Row, agent: Agent, device: Device, hosts: Sequence[str], meter: "_CpuMeter", step: Callable[[], None]
) -> None:
    async def timed() -> tuple[float, Traffic | None]:
        start = time.perf_counter()
        traffic = await agent.deploy()
        return time.perf_counter() - start, traffic

    prober, rounds, verified = Prober(), [], []
    before = await prober.measure(device) if device.probes else None
    await meter.idle()
    for number in range(agent.rounds):
        try:
            await agent.prepare(hosts)
            rounds.append(await meter.during(timed()))
            verified.append(await agent.verify())
            if before and number == agent.rounds - 1:
                row.probes = {"before": asdict(before), "after": asdict(await prober.measure(device))}
        finally:
            await agent.clear()
        step()
    seconds, traffic = sorted(rounds, key=lambda each: each[0])[len(rounds) // 2]
    row.seconds, row.rounds_seconds = round(seconds, 5), [round(each, 5) for each, _ in rounds]
    row.verified, row.cpu_percent = all(verified), meter.load()
    row.count(traffic)
    if row.cpu_percent.mean is None:
        row.not_measured["cpu_percent.mean"] = "the deployment was too short for the device's CPU interval"
    if not before:
        row.not_measured["probes"] = "the inventory has no probes for it"


class _CpuMeter:
    """Adds up the device's load over the rounds, since one round can be shorter than its interval."""

    def __init__(self, source: CpuSource) -> None:
        self._source = source
        self._before: float | None = None
        self._spans: list[tuple[float, Ticks]] = []

    async def idle(self) -> None:
        await asyncio.sleep(self._source.lag)
        start = await self._source.read()
        await asyncio.sleep(max(self._source.interval, _IDLE_SECONDS))
        self._before = (await self._source.read()).percent_since(start)

    async def during(self, work: Awaitable[T]) -> T:
        """A reading that trails is taken only once all that it covers lies within the work."""
        source = self._source
        last = None if source.lag else (time.monotonic(), await source.read())
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=source.interval)
                now = time.monotonic(), await source.read()
                if last and not (source.lag and task.done()):
                    self._spans.append(
                        (now[0] - last[0], Ticks(*(a - b for a, b in zip(now[1], last[1], strict=True))))
                    )
                last = now
        finally:
            await asyncio.wait([task])
        return task.result()

    def load(self) -> CpuLoad:
        zero, interval = Ticks(0, 0), self._source.interval
        if sum(seconds for seconds, _ in self._spans) < interval:
            return CpuLoad(self._before)
        mean = Ticks(*map(sum, zip(*(ticks for _, ticks in self._spans), strict=True))).percent_since(zero)
        whole = [ticks.percent_since(zero) or 0 for seconds, ticks in self._spans if seconds >= interval]
        return CpuLoad(
            self._before, mean, max(whole) if whole and max(whole) >= (mean or 0) else None, len(self._spans)
        )
