"""When one device is probed, and which deployments get the readings."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime

from agentsvc import guard
from agentsvc.deployments import Job, Probe
from agentsvc.reports import ProbePair, ProbeReading
from agentsvc.store.records import Event
from agentsvc.tasks import wait_at_most
from agentsvc_drivers.device import Device
from agentsvc_drivers.probes import Prober, probe_ends
from agentsvc_policies.address_text import parse_addresses

NOT_ASKED = "probes were not asked for"
_QUIET_SECONDS = 0.5  # a burst is over when no change has come for this long
_LONGEST_BURST_SECONDS = 30
_READINGS_TO_TRIP = 3
_ROLLBACK_SECONDS = 10  # how long the next probed change waits for a rollback to land

log = logging.getLogger(__name__)


class Probing:
    def __init__(
        self,
        name: str,
        device: Device,
        prober: Prober,
        release: Callable[[], None],
        note: Callable[[Event], None],
    ) -> None:
        """`release` is called when a job is no longer held back."""
        self._name, self._device, self._prober, self._release, self._note = (
            name,
            device,
            prober,
            release,
            note,
        )
        self._guard = device.probes and device.probes.guard
        self._line: deque[Job] = deque()  # probed changes go one at a time
        self._current: Job | None = None
        self._burst: list[Job] = []
        self._between: list[Job] | None = None  # those pushed since the probed change's first reading
        self._bars: dict[str, ProbeReading] = {}  # by policy: the reading before it tripped the guard
        self._work, self._pushed = asyncio.Event(), asyncio.Event()
        self._has_begun = False
        self._last_push = 0.0
        self.latest: ProbeReading | None = None
        self.on_reading: Callable[[ProbeReading], None] = lambda _: None

    @property
    def is_idle(self) -> bool:
        """No guard has a change to judge."""
        return not (self._line or self._current)

    @property
    def on_trial(self) -> list[Job]:
        return [job for job in (self._current, *self._line) if job and job.is_on_trial]

    def resume(self, job: Job) -> None:
        """Judge a change that another reconciler has pushed, by the reading that it took before."""
        job.probe, job.changed = Probe.AROUND, bool(job.result.added or job.result.removed)
        job.ended.set()
        self._line.append(job)
        self._work.set()

    def admit(self, job: Job) -> None:
        result = job.result
        if not self._device.probes or job.probe is Probe.NONE:
            asked = NOT_ASKED if self._device.probes else "the inventory has no probes for it"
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

    def pushed(self, jobs: list[Job]) -> None:
        self._last_push = time.monotonic()
        self._pushed.set()
        for job in jobs if self._bars else ():
            if job.probe is not Probe.AROUND:
                self._bars.pop(job.name, None)
        if self._between is not None:
            self._between += (job for job in jobs if job.changed)
        if sharing := [job for job in jobs if job.probe is Probe.SHARED]:
            self._burst += sharing
            self._work.set()

    async def measure(self) -> ProbeReading:
        self._has_begun = True
        reading = await self._prober.measure(self._device)
        self.latest = ProbeReading(**asdict(reading), taken_at=datetime.now(UTC))
        self.on_reading(self.latest)
        return self.latest

    async def run(self, connected: asyncio.Event) -> None:
        while self._device.probes:
            await connected.wait()
            self._work.clear()
            if self._line:
                await self._next_in_line()
            elif self._burst:
                await self._after_burst()
            elif not self._has_begun:  # so that the first block has something to compare with
                await self.measure()
            else:
                await self._work.wait()

    async def _next_in_line(self) -> None:
        job = self._current = self._line.popleft()
        try:
            is_barred = job.name in self._bars and job.result.status == "enforced"
            if not job.ended.is_set() or job.is_on_trial or is_barred:
                await self._around(job)
        except Exception:
            log.exception("internal error in a probe", extra={"device": self._name})
            job.result.probes, job.result.not_measured["probes"] = (
                None,
                "internal error; see the service's log",
            )
        self._let_go(job)  # not when it is cancelled: the next reconciler goes on with it
        self._pushed.clear()
        job.probe, self._between, self._current = Probe.NONE, None, None
        job.announce(last=job.ended.is_set())
        if self._name in job.deployment.tripped and all(later.name != job.name for later in self._line):
            await wait_at_most(self._pushed, _ROLLBACK_SECONDS)

    async def _around(self, job: Job) -> None:
        result, between = job.result, list[Job]()
        self._between = between
        bar = self._bars.get(job.name)  # this version came before the one that tripped could be rolled back
        before = (
            (result.probes.before if result.probes and job.is_on_trial else None)
            or bar
            or guard.most_lenient([await self.measure() for _ in range(2 if self._guard else 1)])
        )
        result.probes = pair = ProbePair(before=before)
        self._let_go(job)
        await job.ended.wait()
        if result.status != "enforced":
            result.not_measured["probes.after"] = "the change was not enforced"
            return
        pair.after, breach = await self._judge(before if job.changed or bar else None)
        self._bars.pop(job.name, None)
        result.not_measured.pop("probes.after", None)
        others = [other for other in between if other is not job]
        if breach:
            to_blame = job.deployment.guarded and not await self._may_have_cut_probes(others)
            self._tripped(job, pair, breach, to_blame)
        if others and self._name not in job.deployment.tripped:
            result.probes, result.not_measured["probes"] = None, "another change came between the probes"

    async def _judge(self, before: ProbeReading | None) -> tuple[ProbeReading, str | None]:
        """A reading, and how it breaks the guard, if one figure does so several times in a row."""
        after = await self.measure()
        if not (self._guard and before):
            return after, None
        broken = guard.breaches(self._guard, before, after)
        for _ in range(_READINGS_TO_TRIP - 1):
            if broken:
                after = await self.measure()
                broken = {
                    k: how for k, how in guard.breaches(self._guard, before, after).items() if k in broken
                }
        return after, "; ".join(broken.values()) or None

    async def _may_have_cut_probes(self, others: list[Job]) -> bool:
        blocks = [job.policy for job in others if job.policy and job.policy.is_block]
        ends = parse_addresses(await probe_ends(self._device)) if blocks else {}
        return any(block.names(ends) for block in blocks)

    def _tripped(self, job: Job, pair: ProbePair, breach: str, to_blame: bool) -> None:
        deployment, version = job.deployment, job.deployment.version
        detail = {"breach": breach, "rolls_back": to_blame, **pair.model_dump(mode="json")}
        self._note(
            Event("guard", policy=version.policy, version=version.number, device=self._name, detail=detail)
        )
        job.result.notes.append(f"the guard of {self._name} tripped: {breach}")
        if to_blame:
            assert pair.before
            self._bars[job.name] = pair.before
            deployment.tripped.add(self._name)
            deployment.reason = deployment.reason or job.result.notes[-1]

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
        changed = [job for job in jobs if job.changed]
        before = changed[0].result.probes.before if changed and changed[0].result.probes else None
        after, breach = await self._judge(before)
        if breach:
            self._tripped(changed[-1], ProbePair(before=before, after=after), breach, to_blame=False)
        for job in jobs:
            assert job.result.probes
            job.result.probes.after = after
            job.result.not_measured.pop("probes.after", None)
            job.announce(last=True)
