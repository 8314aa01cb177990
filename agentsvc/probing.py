"""When one device is probed, and which deployments get the readings."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from agentsvc.deployments import Job, Probe
from agentsvc.reports import ProbePair, ProbeReading
from agentsvc_drivers.device import Device
from agentsvc_drivers.probes import Prober

_QUIET_SECONDS = 0.5  # a burst is over when no change has come for this long
_LONGEST_BURST_SECONDS = 30


class Probing:
    def __init__(self, device: Device, prober: Prober, release: Callable[[], None]) -> None:
        """`release` is called when a job is no longer held back."""
        self._device, self._prober, self._release = device, prober, release
        self._line: deque[Job] = deque()  # probed changes go one at a time
        self._burst: list[Job] = []
        self._work = asyncio.Event()
        self._has_begun = False
        self._pushes = 0
        self._last_push = 0.0
        self.latest: ProbeReading | None = None

    def admit(self, job: Job) -> None:
        result = job.result
        if not self._device.probes or job.probe is Probe.NONE:
            asked = (
                "probes were not asked for" if self._device.probes else "the inventory has no probes for it"
            )
            result.not_measured["probes"], job.probe = asked, Probe.NONE
            return
        result.probes = ProbePair()
        result.not_measured["probes.after"] = "not taken yet"
        if job.probe is Probe.AROUND:
            job.held_back = True
            self._line.append(job)
            self._work.set()
        elif self.latest:
            age = (datetime.now(UTC) - self.latest.taken_at).total_seconds()
            result.probes.before = self.latest.model_copy(update={"age_seconds": round(age, 3)})
        else:
            result.not_measured["probes.before"] = "a block does not wait for a probe, and none had run yet"

    def pushed(self, jobs: list[Job], changed: bool) -> None:
        self._pushes += changed
        self._last_push = time.monotonic()
        if sharing := [job for job in jobs if job.probe is Probe.SHARED]:
            self._burst += sharing
            self._work.set()

    async def measure(self) -> ProbeReading:
        self._has_begun = True
        reading = await self._prober.measure(self._device)
        self.latest = ProbeReading(**asdict(reading), taken_at=datetime.now(UTC))
        return self.latest

    async def run(self, connected: asyncio.Event) -> None:
        while self._device.probes:
            await connected.wait()
            self._work.clear()
            if self._line:
                job = self._line.popleft()
                try:
                    await self._around(job)
                finally:  # whatever became of the probes
                    self._let_go(job)
                    job.probe = Probe.NONE
                    job.announce(last=job.ended.is_set())
            elif self._burst:
                await self._after_burst()
            elif not self._has_begun:  # so that the first block has something to compare with
                await self.measure()
            else:
                await self._work.wait()

    async def _around(self, job: Job) -> None:
        if job.ended.is_set():
            return
        pushes, before = self._pushes, await self.measure()
        self._let_go(job)
        await job.ended.wait()
        result = job.result
        result.probes = ProbePair(before=before)
        result.not_measured["probes.after"] = "the change was not enforced"
        if result.status == "enforced":
            result.probes.after = await self.measure()
            del result.not_measured["probes.after"]
            if self._pushes - pushes > bool(result.added or result.removed) or result.shared_with:
                result.probes, result.not_measured["probes"] = None, "another change came between the probes"

    def _let_go(self, job: Job) -> None:
        if job.held_back:
            job.held_back, job.queued_at = False, time.perf_counter()
            self._release()

    async def _after_burst(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_BURST_SECONDS):
                while (wait := self._last_push + _QUIET_SECONDS - time.monotonic()) > 0 and not self._line:
                    await asyncio.sleep(wait)
        jobs, self._burst = self._burst, []
        reading = await self.measure()
        for job in jobs:
            assert job.result.probes
            job.result.probes.after = reading
            job.result.not_measured.pop("probes.after", None)
            job.announce(last=True)
