"""A device of the inventory, which this instance either drives or stands by for."""

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter

from agentsvc.deployments import Deployment, Job
from agentsvc.experience import Experience
from agentsvc.reconciler import Reconciler
from agentsvc.reports import DeviceReport, DeviceResult
from agentsvc.surroundings import Surroundings
from agentsvc.vetoes import Vetoes
from agentsvc.wanted import Others, Taken, Wanted
from agentsvc_drivers.driver import Facts
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.model import Policy

UNDRIVEN = "no instance drives it at the moment"


class DeviceState(NamedTuple):
    """What the instance that drives a device tells the others."""

    report: DeviceReport
    facts: Facts | None


STATE = TypeAdapter(DeviceState)


class ManagedDevice:
    """Standing by, it follows the driver's results, so that it can take over with nothing to load."""

    def __init__(self, name: str, inventory: Inventory, around: Surroundings) -> None:
        self.name, self._around = name, around
        self.wanted, self.experience = Wanted(name, inventory), Experience()
        self.vetoes = Vetoes(name, self._capacity, around.journal, around.take_over)
        self.paused_until = 0.0  # infinite if it was released
        self.reconciler: Reconciler | None = None
        self.instance: str | None = None  # the id of the one that has its lease
        self.instance_name: str | None = None
        self.stopped: asyncio.Future[None] | None = None  # its last reconciler has logged out
        self._open: dict[str, list[Job]] = {}  # standing by: those that have not ended, by policy
        self._told: DeviceReport | None = None

    @property
    def _capacity(self) -> int | None:
        device = self.wanted.device
        return PLATFORMS[device.platform].capacity(device)

    def knows(self, name: str) -> bool:
        """Whether it holds the policy, or may."""
        return name in self.wanted.taken or name in (
            self.reconciler.backlog if self.reconciler else self._open
        )

    def submit(self, job: Job) -> None:
        job.deployment.results[self.name] = job.result
        job.deployment.awaited.add(self.name)
        if self.reconciler:
            self.reconciler.submit(job)
        else:
            self._open.setdefault(job.name, []).append(job)

    def drive(self, predecessor: Sequence[str] | None = None, is_changed: bool = False) -> None:
        """`predecessor` has the addresses of an instance whose logins to the device must be ended."""
        device = self.wanted.device.tagged(self._around.peers.id)
        reconciler = Reconciler(self.name, device, self.wanted, self.vetoes, self.experience, self._around)
        reconciler.link.predecessor, reconciler.paused_until = predecessor, self.paused_until
        reconciler.refresh() if is_changed else None
        jobs, self._open, self.reconciler = self._jobs(), {}, reconciler
        for job in jobs:
            if job.result.status in ("pending", "failed"):
                job.renew()
                self.submit(job)
            elif job.is_on_trial and device.probes:
                reconciler.probing.resume(job)
            else:  # only its probes were to come
                job.announce(last=True)
        reconciler.start(self.stopped)

    def stand_by(self) -> None:
        """Stop at once, wherever a push has got to. The device keeps its rules."""
        if self.reconciler:
            self.stopped = self.reconciler.stop()
            self._open = self.reconciler.backlog.everything()
            for job in reversed(self.reconciler.probing.on_trial):
                self._open.setdefault(job.name, []).insert(0, job)
            self.reconciler = self._told = None
            self.wanted = self.wanted.renewed()  # a thread may still be staging in the old one

    def see(self, deployment: Deployment, result: DeviceResult, is_awaited: bool) -> None:
        """Follow a result of the instance that drives it."""
        jobs = self._open.get(deployment.version.policy, [])
        if not (job := next((each for each in jobs if each.deployment is deployment), None)):
            return
        job.result = result
        if result.status == "enforced":
            self._told = self._told and self._told.model_copy(update={"entries": result.entries})
            self.wanted.taken.pop(job.name, None)
            if job.policy:
                self.wanted.taken[job.name] = Taken(job.policy, deployment.version.expires_at)
        if result.status in ("enforced", "failed"):
            del jobs[: jobs.index(job)]
        is_offered_again = result.status == "failed" and job is jobs[-1]
        if not (is_awaited or is_offered_again or job.is_on_trial or result.status == "pending"):
            jobs.remove(job)
            if not jobs:
                del self._open[job.name]

    def hear(self, state: DeviceState) -> None:
        if not self.reconciler:
            self._told = state.report
            if state.facts and state.facts != self.wanted.facts:
                self.wanted.know(state.facts)

    def exempt(self, others: Others) -> None:
        if others != self.wanted.others:
            self.wanted.others = others
            self.refresh()

    def refresh(self) -> None:
        if self.reconciler:
            self.reconciler.refresh()

    def adopt(self, inventory: Inventory, held: dict[str, Taken]) -> None:
        """Its settings have changed, and with them perhaps the policies that it should hold."""
        was_driving = bool(self.reconciler)
        self.stand_by()
        self.wanted = self.wanted.renewed(inventory)
        self.vetoes.capacity = self._capacity
        for name in held.keys() ^ self.wanted.taken.keys():
            if name not in held:
                del self.wanted.taken[name]
            elif name not in self._open or self._open[name][-1].result.status == "enforced":
                self.wanted.taken[name] = held[name]
        for name, jobs in self._open.items():
            jobs[-1].policy, jobs[-1].is_checked = held[name].policy if name in held else None, False
        if was_driving:
            self.drive(is_changed=True)

    def retire(self) -> list[Job]:
        """It has left the inventory. Gives the jobs that had not ended."""
        self.stand_by()
        return self._jobs()

    def replace(self, job: Job, optimised: Policy) -> None:
        if (taken := self.wanted.taken.get(job.name)) and taken.policy is job.policy:
            self.wanted.taken[job.name] = taken._replace(policy=optimised)
        job.policy, job.is_optimising = job.policy and optimised, False
        if self.reconciler:
            self.reconciler.wake()

    def leave_alone(self, until: float) -> None:
        """Neither change nor repair the device until then."""
        if until != self.paused_until and self.reconciler:
            self.reconciler.leave_alone(until)
        self.paused_until = until

    def report(self) -> DeviceReport:
        device = self.wanted.device
        known = self.reconciler.report() if self.reconciler else self._told if self.instance else None
        report = known or DeviceReport(
            name=self.name,
            platform=device.platform,
            transport=device.transport,
            groups=list(device.groups),
            error=UNDRIVEN,
            policies=len(self.wanted.taken),
            pending=len(self._open),
            capacity=self.vetoes.capacity,
        )
        return report.model_copy(update={"paused": self.is_paused, "instance": self.instance_name})

    @property
    def is_paused(self) -> bool:
        return self.paused_until > time.time()

    def _jobs(self) -> list[Job]:
        jobs = (job for each in self._open.values() for job in each)
        return sorted(jobs, key=lambda job: job.queued_at)


async def stop_all(devices: Collection[ManagedDevice]) -> None:
    for device in devices:
        device.stand_by()
    await asyncio.gather(*(device.stopped for device in devices if device.stopped))
