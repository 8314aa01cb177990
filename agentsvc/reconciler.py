"""The task that owns one device's connection and makes the device match what is wanted."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import UTC, datetime

from agentsvc.backlog import Backlog
from agentsvc.delivery import Delivery
from agentsvc.deployments import Job
from agentsvc.effects import Observation
from agentsvc.errors import StoreError
from agentsvc.experience import Experience
from agentsvc.figures import Figures
from agentsvc.link import Link
from agentsvc.probing import Probing
from agentsvc.reports import DeviceReport, DeviceResult, ProbeReading
from agentsvc.store.records import Event
from agentsvc.surroundings import Surroundings
from agentsvc.tasks import Tasks, wait_at_most
from agentsvc.vetoes import Vetoes
from agentsvc.wanted import Wanted
from agentsvc_drivers.cpu import CpuMonitor, CpuSource
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import RuleHits
from agentsvc_drivers.errors import DeviceError, Interrupted, LoginRefused, Unreachable, Unusable
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy

_LONGEST_BACKOFF_SECONDS = 5.0
_LOGIN_BACKOFF_SECONDS = 60.0  # failed logins can get an account locked
_LOOK_SECONDS = 10.0  # how long a dry run or a listing waits for its turn

log = logging.getLogger(__name__)


class Paused(Unusable):
    pass


def describe_as_planned(result: DeviceResult, error: str | None = None) -> DeviceResult:
    result.status, result.error = "planned", error
    result.not_measured |= dict.fromkeys(("timing_ms", "bytes", "cpu_percent", "probes"), "a dry run")
    return result


class Reconciler:
    def __init__(
        self,
        name: str,
        device: Device,
        wanted: Wanted,
        vetoes: Vetoes,
        experience: Experience,
        around: Surroundings,
    ) -> None:
        journal, peers, prober, scope, _, turnstile = around
        self.name, self.device, self.wanted, self.vetoes = name, device, wanted, vetoes
        self._journal, self._platform = journal, PLATFORMS[device.platform]
        self._wake, self._connected, self._lock = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self.wake, self.backlog = self._wake.set, Backlog()
        self.probing = Probing(name, device, prober, self.wake, journal.note)
        self.link = Link(device, wanted, vetoes, peers, scope, self._repaired)
        self._cpu = CpuMonitor(self._open_cpu)
        self._tasks, self._turnstile, self.has_tried = Tasks(), turnstile, False
        self.experience, self.probing.on_reading = experience, self._observe
        self._to_prepare: asyncio.Queue[Job] = asyncio.Queue()
        self._delivery = Delivery(
            self.link, wanted, self.backlog, vetoes, self.probing, self._cpu, experience
        )
        self._check_at = 0.0
        self._error: str | None = "not connected yet"
        self._hopeless = False  # no reply should wait for the device
        self._repaired_at: datetime | None = None
        self._should_differ = False  # what the next check finds is no drift
        self.paused_until = 0.0  # infinite if it was released

    @property
    def is_connected(self) -> bool:
        return self._connected.is_set()

    def between_pushes(self) -> asyncio.Lock:
        return self._lock

    def refresh(self) -> None:
        """Its exemptions or settings have changed."""
        self._check_at, self._should_differ = 0.0, True
        self.wake()

    def submit(self, job: Job) -> None:
        if self._hopeless:
            job.result.error = self._error
            job.deployment.awaited.discard(self.name)
        self.probing.admit(job)
        if (
            job.policy
            and not (job.held_back or job.is_optimising)
            and self._connected.is_set()
            and self.link.driver.would_prepare(job.policy)
        ):
            job.preparation = "due"
            self._to_prepare.put_nowait(job)
        self.backlog.add(job)
        self._wake.set()

    def leave_alone(self, until: float) -> None:
        """Neither change nor repair the device until then."""
        self.paused_until, self._hopeless = until, False
        self._wake.set()

    async def idle(self) -> None:
        async with self._lock:
            await self._stand_back()

    async def release(self) -> None:
        async with self._lock:
            await self._stand_back()
            await self.link.release()

    async def preview(self, name: str, policy: Policy | None, result: DeviceResult) -> None:
        """Fill `result` with what the change would send."""
        describe_as_planned(result)
        try:
            async with self._turn():
                await self._delivery.preview(name, policy, result)
        except (DeviceError, InputError) as error:
            result.error = str(error)

    async def hits(self) -> list[RuleHits]:
        async with self._turn():
            try:
                return await self.link.driver.hits()
            except Unreachable as error:
                await self._recover(error)
                self._wake.set()
                raise

    def report(self) -> DeviceReport:
        trouble = self._error or self._delivery.error or self.link.driver.trouble
        return DeviceReport(
            name=self.name,
            platform=self.device.platform,
            transport=self.device.transport,
            groups=list(self.device.groups),
            reachable=self._connected.is_set(),
            error=trouble or self.wanted.unknown_interface(),
            software=self.wanted.facts.software if self.wanted.facts else None,
            policies=len(self.wanted.taken),
            pending=len(self.backlog.waiting) + len(self.backlog.taken),
            refused=sorted(self.backlog.refused),
            entries=self.link.entries,
            capacity=self.vetoes.capacity,
            drift_repaired_at=self._repaired_at,
            cpu_percent=self._cpu.latest,
            probes=self.probing.latest,
        )

    def start(self, earlier: asyncio.Future[None] | None) -> None:
        """It logs in once the `earlier` reconciler has logged out."""
        self._tasks.spawn(self._serve(earlier))
        for work in (self._cpu.run, self.probing.run, self._scan, self._prepare):
            self._tasks.spawn(self._keep_measuring(work))

    def stop(self) -> asyncio.Future[None]:
        """It sends no further push from now on. The future ends when it has logged out."""

        async def log_out() -> None:
            await self._tasks.close()
            await self.link.close()

        self.link.is_retired = True
        self._connected.clear()
        self._tasks.cancel()
        return asyncio.ensure_future(log_out())

    async def _open_cpu(self) -> CpuSource:
        async with self._turnstile.turn():
            return await self._platform.cpu(self.device)

    async def _keep_measuring(self, work: Callable[[asyncio.Event], Awaitable[None]]) -> None:
        """A fault in a measurement must not stop the device from being served."""
        while True:
            try:
                return await work(self._connected)
            except Exception:
                log.exception("internal error in a measurement", extra={"device": self.name})
                await asyncio.sleep(_LONGEST_BACKOFF_SECONDS)

    async def _scan(self, connected: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(self._platform.check_seconds)
            await connected.wait()
            if (self.link.entries or 0) > self._platform.most_entries_checked:
                with suppress(DeviceError):  # the main connection tells of a device in trouble
                    await self.link.driver.scan()

    async def _prepare(self, connected: asyncio.Event) -> None:
        """One at a time: the next waits until this one has been pushed, or has failed."""
        while True:
            job, driver = await self._to_prepare.get(), self.link.driver
            try:
                if connected.is_set():
                    await self._delivery.prepare(job)
            finally:
                job.preparation = "done"
                self._wake.set()
            await job.ended.wait()
            driver.abandon()

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """The use of the driver, between two pushes."""
        if not (self._connected.is_set() or self._hopeless):
            self._wake.set()
            await wait_at_most(self._connected, 2)
        try:
            async with asyncio.timeout(_LOOK_SECONDS if self._connected.is_set() else 0.01):
                await self._lock.acquire()
        except TimeoutError:
            raise Unreachable(self._error or "it is busy with a change, or has stopped answering") from None
        try:
            if not self._connected.is_set():
                raise Unreachable(self._error)
            yield
        finally:
            self._lock.release()

    async def _serve(self, earlier: asyncio.Future[None] | None) -> None:
        if earlier:
            await asyncio.shield(earlier)
        backoff = 0.0
        while True:
            self._wake.clear()
            try:
                async with self._lock:
                    if await self._stand_back():
                        pause = min(self.paused_until - time.time(), _LONGEST_BACKOFF_SECONDS)
                    else:
                        await self._round()
                        backoff, pause = 0.0, self._check_at - time.monotonic()
            except Exception as error:
                await self._recover(error)
                # New changes hasten the next try, but not beyond this.
                await asyncio.sleep(_LOGIN_BACKOFF_SECONDS if self._hopeless else min(backoff, 1))
                pause = 3 * _LONGEST_BACKOFF_SECONDS if isinstance(error, Unusable) else backoff
                backoff, self._hopeless = min(2 * backoff + 0.1, _LONGEST_BACKOFF_SECONDS), False
            await wait_at_most(self._wake, pause)

    async def _stand_back(self) -> bool:
        """Whether the device is paused. If so, log out, and tell those who wait for it."""
        if self.paused_until <= time.time():
            return False
        if self.paused_until == math.inf:
            why, self._should_differ = "released; `agentsvc device resume` takes it back", True
        else:
            why = f"paused until {datetime.fromtimestamp(self.paused_until, UTC):%Y-%m-%dT%H:%M:%SZ}"
        if why != self._error or not self._hopeless:
            await self._recover(Paused(why))
        return True

    async def _recover(self, error: Exception) -> None:
        expected = isinstance(error, DeviceError | StoreError)
        self._connected.clear()
        await self.link.close(start_afresh=not expected)
        if not expected:
            log.error("internal error", exc_info=error, extra={"device": self.name})
        self._set_error(str(error) if expected else "internal error; see the service's log")
        self._hopeless = isinstance(error, LoginRefused | Paused)
        self.backlog.put_back()
        for job in (job for task in self.backlog.waiting.values() for job in task):
            if job.result.error != self._error or self.name in job.deployment.awaited:
                job.result.error = self._error
                job.announce(last=isinstance(error, Unusable))

    async def _round(self) -> None:
        figures, link, trouble = Figures(), self.link, self._delivery.error
        if fresh := not self._connected.is_set():
            self._hopeless = False
            async with nullcontext() if self.has_tried else self._turnstile.turn():
                self.has_tried = True
                with figures.phase("connect"):
                    await link.connect()
            self._connected.set()
            self._set_error(None)
            self._check_at = 0.0
        if due := time.monotonic() >= self._check_at:
            self.backlog.retry_refused()
        if tasks := self.backlog.take():
            try:
                await self._delivery.deploy(tasks, figures)
            except Interrupted:
                self.backlog.put_back()
            if self.backlog.has_ready:
                self._wake.set()
        if due:
            self._check_at = math.inf  # unless `refresh` is called meanwhile
            if not (fresh and self.wanted.facts and self.wanted.is_staged_for(self.wanted.facts)):
                await link.survey(link.in_doubt or (link.entries or 0) <= self._platform.most_entries_checked)
            await self._delivery.repair(expected=self._should_differ)
            if self._check_at:
                self._should_differ, self._check_at = False, time.monotonic() + self._platform.check_seconds
        if self._delivery.error != trouble:
            self._tell(self._delivery.error)

    def _set_error(self, error: str | None) -> None:
        earlier, self._error = self._error, error
        if error != earlier:
            self._tell(error)

    def _tell(self, error: str | None) -> None:
        detail = {"reachable": self._connected.is_set(), "error": error}
        self._journal.note(Event("device", device=self.name, detail=detail))

    def _observe(self, reading: ProbeReading) -> None:
        if not self._lock.locked():  # or the rules may have changed under it
            figures = reading.latency_ms, reading.throughput_mbps
            self.experience.record(Observation(time.time(), self.link.depth, *figures))

    def _repaired(self, found: str) -> None:
        self._repaired_at = datetime.now(UTC)
        self._journal.note(Event("drift", device=self.name, detail={"found": found, "repaired": True}))
