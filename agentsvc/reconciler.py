"""The task that owns one device's connection and makes the device match what is wanted."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from agentsvc.backlog import Backlog, Task
from agentsvc.deployments import Job
from agentsvc.errors import StoreError
from agentsvc.figures import Figures
from agentsvc.link import Link, Vetoed
from agentsvc.probing import Probing
from agentsvc.reports import DeviceReport, DeviceResult
from agentsvc.store.journal import Journal
from agentsvc.wanted import NOTHING_LEFT, Taken, Wanted
from agentsvc_drivers.cpu import CpuMonitor
from agentsvc_drivers.driver import Plan, RuleHits, Scope
from agentsvc_drivers.errors import DeviceError, LoginRefused, Refused, Unreachable, Unusable
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.threads import compute
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy

_LONGEST_BACKOFF_SECONDS = 5.0
_LOGIN_BACKOFF_SECONDS = 60.0  # failed logins can get an account locked
_LOOK_SECONDS = 10.0  # how long a dry run or a listing waits for its turn
_FOREIGN = (
    "it holds rules from another agentsvc store, and they would be lost; check --state,"
    " or start the service with --take-over"
)

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self, name: str, inventory: Inventory, journal: Journal, prober: Prober, scope: Scope
    ) -> None:
        self.name, self.device = name, inventory.devices[name]
        self.wanted = Wanted(name, inventory)
        self.is_ours = False  # this store has written to the device before
        self.may_take_over = False
        self._journal, self._platform = journal, PLATFORMS[self.device.platform]
        self._link = Link(self.device, self.wanted, scope)
        self._cpu = CpuMonitor(partial(self._platform.cpu, self.device))
        self._backlog = Backlog()
        self._wake, self._connected, self._lock = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self.probing = Probing(self.device, prober, self._wake.set)
        self._check_at = 0.0
        self._error: str | None = "not connected yet"
        self._login_refused = False
        self._repaired_at: datetime | None = None

    def knows(self, name: str) -> bool:
        return name in self.wanted.taken or name in self._backlog

    def submit(self, job: Job) -> None:
        job.deployment.results[self.name] = job.result
        if self._login_refused:
            job.result.error = self._error
        else:
            job.deployment.awaited.add(self.name)
        self.probing.admit(job)
        self._backlog.add(job)
        self._wake.set()

    async def preview(self, name: str, policy: Policy | None, result: DeviceResult) -> None:
        """Fill `result` with what the change would send."""
        result.status = "planned"
        result.not_measured |= dict.fromkeys(("timing_ms", "bytes", "cpu_percent", "probes"), "a dry run")

        def plan() -> None:
            driver = self._link.driver
            try:
                self.wanted.stage(driver, name, policy)
                planned = driver.plan()
                result.added, result.removed = planned.added, planned.removed
                result.commands = driver.commands(planned)
                self._veto(planned)
            finally:
                self.wanted.restore(driver, name)
                if (planned := driver.plan()).is_empty:
                    driver.settle(planned)

        try:
            async with self._turn():
                await compute(self.wanted.weight(name) + (policy.weight if policy else 0), plan)
        except (DeviceError, InputError) as error:
            result.error = str(error)

    async def hits(self) -> list[RuleHits]:
        async with self._turn():
            try:
                return await self._link.driver.hits()
            except Unreachable as error:
                await self._recover(error)
                self._wake.set()
                raise

    def report(self) -> DeviceReport:
        return DeviceReport(
            name=self.name,
            platform=self.device.platform,
            transport=self.device.transport,
            groups=list(self.device.groups),
            reachable=self._connected.is_set(),
            error=self._error or self._link.driver.trouble or self.wanted.unknown_interface(),
            software=self.wanted.facts.software if self.wanted.facts else None,
            policies=len(self.wanted.taken),
            pending=len(self._backlog.waiting) + len(self._backlog.taken),
            refused=sorted(self._backlog.refused),
            entries=self._link.entries,
            capacity=self._platform.capacity(self.device),
            drift_repaired_at=self._repaired_at,
            cpu_percent=self._cpu.latest,
            probes=self.probing.latest,
        )

    async def run(self) -> None:
        try:
            await asyncio.gather(self._serve(), *map(self._keep_measuring, (self._cpu.run, self.probing.run)))
        finally:
            await self._link.close()

    async def _keep_measuring(self, work: Callable[[asyncio.Event], Awaitable[None]]) -> None:
        """A fault in a measurement must not stop the device from being served."""
        while True:
            try:
                return await work(self._connected)
            except Exception:
                log.exception("%s: internal error in a measurement", self.name)
                await asyncio.sleep(_LONGEST_BACKOFF_SECONDS)

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """The use of the driver, between two pushes."""
        if not self._connected.is_set():
            self._wake.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), 2)
        try:
            await asyncio.wait_for(self._lock.acquire(), _LOOK_SECONDS if self._connected.is_set() else 0.01)
        except TimeoutError:
            raise Unreachable(self._error or "it is busy with a change, or has stopped answering") from None
        try:
            if not self._connected.is_set():
                raise Unreachable(self._error)
            yield
        finally:
            self._lock.release()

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
                # New changes hasten the next try, but not beyond this.
                await asyncio.sleep(_LOGIN_BACKOFF_SECONDS if self._login_refused else min(backoff, 1))
                pause = 3 * _LONGEST_BACKOFF_SECONDS if isinstance(error, Unusable) else backoff
                backoff, self._login_refused = min(2 * backoff + 0.1, _LONGEST_BACKOFF_SECONDS), False
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()

    async def _recover(self, error: Exception) -> None:
        expected = isinstance(error, DeviceError | StoreError)
        self._connected.clear()
        await self._link.close(start_afresh=not expected)
        if not expected:
            log.exception("%s: internal error", self.name, exc_info=error)
        elif str(error) != self._error:
            log.warning("%s: %s", self.name, error)
        self._error = str(error) if expected else "internal error; see the service's log"
        self._login_refused = isinstance(error, LoginRefused)
        self._backlog.put_back()
        for job in (job for task in self._backlog.waiting.values() for job in task):
            if job.result.error != self._error or self.name in job.deployment.awaited:
                job.result.error = self._error
                job.announce(last=isinstance(error, Unusable))

    async def _round(self) -> None:
        figures = Figures()
        if fresh := not self._connected.is_set():
            with figures.phase("connect"):
                await self._link.connect()
            log.info("%s: connected", self.name)
            self._connected.set()
            self._error, self._check_at = None, 0.0
        if due := time.monotonic() >= self._check_at:
            self._backlog.retry_refused()
        if tasks := self._backlog.take():
            await self._deploy(tasks, figures)
        if due:
            link = self._link
            if not fresh:
                await link.survey(link.in_doubt or (link.entries or 0) <= self._platform.most_entries_checked)
            await self._repair()
            self._check_at = time.monotonic() + self._platform.check_seconds

    async def _repair(self) -> None:
        link = self._link
        overdue = self.wanted.drop_expired(link.driver, self._backlog.refused)
        if not (link.installed or self.wanted.taken):
            return
        try:
            plan = await asyncio.to_thread(link.driver.plan)
            if plan.is_empty:
                link.driver.settle(plan)
            else:
                plan = await link.sync(Figures(), link.entries or 0, partial(self._approve, capacity=False))
                self._repaired_at = self._repaired_at if overdue else datetime.now(UTC)
                log.warning("%s: made it match the store: +%d -%d", self.name, plan.added, plan.removed)
            link.entries, self._error = plan.entries, None
        except Refused as error:
            earlier, self._error = self._error, f"it differs from the store, and cannot be repaired: {error}"
            if self._error != earlier:
                log.warning("%s: %s", self.name, self._error)

    async def _deploy(self, tasks: list[Task], figures: Figures) -> None:
        """Send the tasks together. If the device refuses, halve them until the one to blame stands alone."""
        link, refusal = self._link, None
        weight = sum(task[-1].weight + self.wanted.weight(task[0].name) for task in tasks)
        earlier = Traffic() if "connect" in figures.seconds else link.driver.traffic()
        with self._cpu.watch() as figures.load:
            try:
                with figures.phase("compile"):
                    await compute(weight, partial(self._stage, tasks))
                plan = await link.sync(figures, weight, self._approve)
            except (DeviceError, InputError, StoreError) as error:
                await compute(weight, partial(self._unstage, tasks))
                if isinstance(error, Unreachable | StoreError):
                    raise
                refusal = str(error)
        if refusal is None:
            figures.traffic = earlier and (now := link.driver.traffic()) and now.since(earlier)
            self._enforced(tasks, plan, figures)
        elif len(tasks) > 1:
            await self._deploy(tasks[: len(tasks) // 2], Figures())
            await self._deploy(tasks[len(tasks) // 2 :], Figures())
        else:
            if link.in_doubt:  # take back whatever part of it the device did accept
                with suppress(Refused):
                    await link.sync(Figures(), weight, partial(self._approve, capacity=False))
            self._backlog.done(tasks[0], refused=True)
            for job in tasks[0]:
                if job.result.error != refusal:
                    log.warning("%s: refused %s: %s", self.name, job.name, refusal)
                job.end("failed", refusal)

    def _stage(self, tasks: list[Task]) -> None:
        for *_, job in tasks:
            if job.policy and not job.reviewed:
                carved, job.result.notes = self.wanted.review(job.policy)
                if not carved.rules:
                    raise Vetoed(NOTHING_LEFT)
            self.wanted.stage(self._link.driver, job.name, job.policy)

    def _unstage(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.wanted.restore(self._link.driver, task[0].name)

    def _veto(self, plan: Plan, capacity: bool = True) -> None:
        if plan.removed and not (self.is_ours or self.may_take_over):
            raise Vetoed(_FOREIGN)
        if capacity and (limit := self._platform.capacity(self.device)) and plan.peak > limit:
            raise Vetoed(f"it would hold {plan.peak:,} entries, and its capacity is {limit:,}")

    async def _approve(self, plan: Plan, capacity: bool = True) -> None:
        self._veto(plan, capacity)
        if not (self.is_ours or plan.is_empty):
            await self._journal.run(lambda database: database.claim_device(self.name))
            self.is_ours = True

    def _enforced(self, tasks: list[Task], plan: Plan, figures: Figures) -> None:
        jobs = [job for task in tasks for job in task]
        self._error = None
        for task in tasks:
            name, policy = task[0].name, task[-1].policy
            earlier = self.wanted.taken.pop(name, None)
            if policy:
                self.wanted.taken[name] = Taken(policy, task[-1].deployment.version.expires_at)
            if len(tasks) == 1 or policy != (earlier and earlier.policy):
                task[0].result.added, task[0].result.removed = plan.added, plan.removed
            self._backlog.done(task)
            for job in task:
                job.result.shared_with = len(jobs) - 1
                figures.fill(job, self._cpu.why_missing)
                job.end("enforced")
        self.probing.pushed(jobs, changed=not plan.is_empty)
