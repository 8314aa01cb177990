"""The task that owns one device's connection and makes the device match what is wanted."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from agentsvc.backlog import Backlog, Task
from agentsvc.deployments import Job
from agentsvc.probing import Probing
from agentsvc.reports import Bytes, DeviceReport, DeviceResult, Timing
from agentsvc.wanted import NOTHING_LEFT, Wanted
from agentsvc_drivers.cpu import CpuLoad, CpuMonitor
from agentsvc_drivers.driver import Plan, RuleHits, Scope
from agentsvc_drivers.errors import DeviceError, Refused, Unreachable, Unusable
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.threads import compute
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy

CHECK_SECONDS = 5.0
MOST_ENTRIES_CHECKED = 10_000  # the periodic check lists the elements of a device with up to this many
_LONGEST_BACKOFF_SECONDS = 5.0
_UNUSABLE_BACKOFF_SECONDS = 60.0  # failed logins can get an account locked

log = logging.getLogger(__name__)


class _Stopwatch:
    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def timing(self, job: Job) -> Timing:
        seconds = dict.fromkeys(("compile", "connect", "push", "verify"), 0.0) | self.seconds
        seconds["accept"], seconds["queued"] = job.accept_seconds, max(0, self.started - job.queued_at)
        seconds["total"] = job.accept_seconds + seconds["queued"] + time.perf_counter() - self.started
        return Timing(**{name: round(1000 * value, 2) for name, value in seconds.items()})


class Reconciler:
    def __init__(self, name: str, inventory: Inventory, prober: Prober, scope: Scope) -> None:
        self.name, self.device = name, inventory.devices[name]
        self.wanted = Wanted(name, inventory)
        self.hands_off = False  # leave alone what the device holds, until a change is meant for it
        self._new_driver = partial(PLATFORMS[self.device.platform].driver, self.device, scope)
        self._driver = self._new_driver()
        self._cpu = CpuMonitor(partial(PLATFORMS[self.device.platform].cpu, self.device))
        self._backlog = Backlog()
        self._wake, self._connected, self._lock = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self.probing = Probing(self.device, prober, self._wake.set)
        self._in_doubt = True  # the device may differ from the driver's picture of it
        self._installed = False
        self._check_at = 0.0
        self._error: str | None = "not connected yet"
        self._entries: int | None = None
        self._repaired_at: datetime | None = None

    def knows(self, name: str) -> bool:
        return name in self.wanted.policies or name in self._backlog

    def submit(self, job: Job) -> None:
        self.hands_off = False
        job.deployment.results[self.name] = job.result
        job.deployment.awaited.add(self.name)
        self.probing.admit(job)
        self._backlog.add(job)
        self._wake.set()

    async def preview(self, name: str, policy: Policy | None, result: DeviceResult) -> None:
        """Fill `result` with what the change would send."""
        result.status, driver = "planned", self._driver
        result.not_measured |= dict.fromkeys(("timing_ms", "bytes", "cpu_percent", "probes"), "a dry run")

        def plan() -> None:
            try:
                self.wanted.stage(driver, name, policy)
                planned = driver.plan()
                result.added, result.removed, result.commands = (
                    planned.added,
                    planned.removed,
                    driver.commands(planned),
                )
                self._check_capacity(planned)
            finally:
                self.wanted.restore(driver, name)
                if (planned := driver.plan()).is_empty:
                    driver.settle(planned)

        try:
            await self._await_connection()
            async with self._lock:
                await compute(self.wanted.weight(name) + (policy.weight if policy else 0), plan)
        except (DeviceError, InputError) as error:
            result.error = str(error)

    async def hits(self) -> list[RuleHits]:
        await self._await_connection()
        async with self._lock:
            return await self._driver.hits()

    def report(self) -> DeviceReport:
        return DeviceReport(
            name=self.name,
            platform=self.device.platform,
            transport=self.device.transport,
            groups=list(self.device.groups),
            reachable=self._connected.is_set(),
            error=self._error,
            software=self.wanted.facts.software if self.wanted.facts else None,
            policies=len(self.wanted.policies),
            pending=len(self._backlog.waiting) + len(self._backlog.taken),
            refused=sorted(self._backlog.refused),
            entries=self._entries,
            capacity=self.device.capacity,
            drift_repaired_at=self._repaired_at,
            cpu_percent=self._cpu.latest,
            probes=self.probing.latest,
        )

    async def run(self) -> None:
        try:
            probing = self._keep_measuring(partial(self.probing.run, self._connected))
            await asyncio.gather(self._serve(), self._keep_measuring(self._cpu.run), probing)
        finally:
            await self._driver.close()

    async def _keep_measuring(self, work: Callable[[], Awaitable[None]]) -> None:
        """A fault in a measurement must not stop the device from being served."""
        while True:
            try:
                return await work()
            except Exception:
                log.exception("%s: internal error in a measurement", self.name)
                await asyncio.sleep(CHECK_SECONDS)

    async def _await_connection(self) -> None:
        if not self._connected.is_set():
            self._wake.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), 2)
        if not self._connected.is_set():
            raise Unreachable(self._error)

    async def _serve(self) -> None:
        backoff = 0.0
        while True:
            self._wake.clear()
            try:
                async with self._lock:
                    await self._round()
                backoff, pause = 0.0, self._check_at - time.monotonic()
            except Exception as error:
                await self._recover(error)
                await asyncio.sleep(min(backoff, 1))  # new changes hasten the next try, but not beyond this
                pause = _UNUSABLE_BACKOFF_SECONDS if isinstance(error, Unusable) else backoff
                backoff = min(2 * backoff + 0.1, _LONGEST_BACKOFF_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()

    async def _recover(self, error: Exception) -> None:
        self._connected.clear()
        self._in_doubt = True
        await self._driver.close()
        if not isinstance(error, DeviceError):
            log.exception("%s: internal error", self.name, exc_info=error)
            self._driver, self.wanted.staged = self._new_driver(), {}
        elif str(error) != self._error:
            log.warning("%s: %s", self.name, error)
        self._error = (
            str(error) if isinstance(error, DeviceError) else "internal error; see the service's log"
        )
        self._backlog.put_back()
        for job in (job for task in self._backlog.waiting.values() for job in task):
            if job.result.error != self._error or self.name in job.deployment.awaited:
                job.result.error = self._error
                job.announce(last=isinstance(error, Unusable))

    async def _round(self) -> None:
        clock = _Stopwatch()
        if not self._connected.is_set():
            with clock.phase("connect"):
                await self._driver.connect()
                await self._survey(thorough=True)
            log.info("%s: connected", self.name)
            self._connected.set()
            self._error, self._check_at = None, 0.0
            fresh = True
        else:
            fresh = False
        due = time.monotonic() >= self._check_at
        if due:
            self._backlog.retry_refused()
        if tasks := self._backlog.take():
            await self._deploy(tasks, clock)
        if due:
            if not fresh:
                await self._survey(thorough=self._in_doubt or (self._entries or 0) <= MOST_ENTRIES_CHECKED)
            await self._repair()
            self._check_at = time.monotonic() + CHECK_SECONDS

    async def _survey(self, thorough: bool) -> None:
        facts = await self._driver.facts()
        if facts != self.wanted.facts or not self.wanted.staged:
            await asyncio.to_thread(self.wanted.learn, self._driver, facts)
        self._installed, self._in_doubt = await self._driver.read(thorough), False

    async def _repair(self) -> None:
        if self.hands_off or not (self._installed or self.wanted.policies):
            return
        try:
            plan = await asyncio.to_thread(self._driver.plan)
            if plan.is_empty:
                self._driver.settle(plan)
            else:
                plan = await self._sync(_Stopwatch(), self._entries or 0)
                self._repaired_at = datetime.now(UTC)
                log.warning("%s: its rules differed from the store, and were repaired", self.name)
            self._entries, self._error = plan.entries, None
        except Refused as error:
            self._error = f"its rules differ from the store, and it refuses the repair: {error}"
            log.warning("%s: %s", self.name, self._error)

    async def _deploy(self, tasks: list[Task], clock: _Stopwatch) -> None:
        """Send the tasks together. If the device refuses, halve them until the one to blame stands alone."""
        weight = sum(task[-1].weight + self.wanted.weight(task[0].name) for task in tasks)
        traffic = Traffic() if "connect" in clock.seconds else self._driver.traffic()
        refusal = None
        with self._cpu.watch() as load:
            try:
                with clock.phase("compile"):
                    await compute(weight, partial(self._stage, tasks))
                plan = await self._sync(clock, weight, guard_capacity=True)
            except (DeviceError, InputError) as error:
                await compute(weight, partial(self._unstage, tasks))
                if isinstance(error, Unreachable):
                    raise
                refusal = str(error)
        if refusal is None:
            self._enforced(tasks, plan, clock, self._driver.traffic().since(traffic), load)
        elif len(tasks) > 1:
            await self._deploy(tasks[: len(tasks) // 2], _Stopwatch())
            await self._deploy(tasks[len(tasks) // 2 :], _Stopwatch())
        else:
            if self._in_doubt:  # take back whatever part of it the device did accept
                with suppress(Refused):
                    await self._sync(_Stopwatch(), weight)
            self._backlog.done(tasks[0], refused=True)
            for job in tasks[0]:
                if job.result.error != refusal:
                    log.warning("%s: refused %s: %s", self.name, job.name, refusal)
                job.end("failed", refusal)

    def _stage(self, tasks: list[Task]) -> None:
        for *_, job in tasks:
            if job.policy:
                carved, job.result.notes = self.wanted.review(job.policy)
                if not carved.rules and not job.reviewed:
                    raise Refused(NOTHING_LEFT)
            self.wanted.stage(self._driver, job.name, job.policy)

    def _unstage(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.wanted.restore(self._driver, task[0].name)

    async def _sync(self, clock: _Stopwatch, weight: int, guard_capacity: bool = False) -> Plan:
        """Push and read back. A refusal counts only if it follows a fresh look at the device."""
        while True:
            if looked := self._in_doubt:
                with clock.phase("verify"):
                    await self._survey(thorough=True)
            with clock.phase("compile"):
                plan: Plan = await compute(weight + looked * (self._entries or 0), self._driver.plan)
            if guard_capacity:
                self._check_capacity(plan)
            self._in_doubt = True
            try:
                with clock.phase("push"):
                    await self._driver.push(plan)
                with clock.phase("verify"):
                    await self._driver.verify(plan)
            except Refused:
                if looked:
                    raise
            else:
                self._in_doubt, self._installed, self._entries, self._error = False, True, plan.entries, None
                return plan

    def _check_capacity(self, plan: Plan) -> None:
        capacity = self.device.capacity
        if capacity and plan.entries > capacity and plan.added > plan.removed:
            raise Refused(f"it would hold {plan.entries:,} entries, and its capacity is {capacity:,}")

    def _enforced(
        self, tasks: list[Task], plan: Plan, clock: _Stopwatch, traffic: Traffic, load: CpuLoad
    ) -> None:
        jobs = [job for task in tasks for job in task]
        for task in tasks:
            name, policy = task[0].name, task[-1].policy
            unchanged = self.wanted.policies.get(name) == policy and len(tasks) > 1
            if policy:
                self.wanted.policies[name] = policy
            else:
                self.wanted.policies.pop(name, None)
            self._backlog.done(task)
            for job in task:
                result = job.result
                if job is task[0] and not unchanged:
                    result.added, result.removed = plan.added, plan.removed
                result.shared_with, result.timing_ms = len(jobs) - 1, clock.timing(job)
                result.bytes, result.cpu_percent = Bytes(**traffic._asdict()), load
                for figure in ("before", "mean"):
                    if getattr(load, figure) is None:
                        result.not_measured[f"cpu_percent.{figure}"] = self._cpu.why_missing
                job.end("enforced")
        self.probing.pushed(jobs, changed=bool(plan.added or plan.removed))
