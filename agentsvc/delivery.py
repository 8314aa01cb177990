"""Sending a device the changes that wait for it, and whatever it has lost."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from agentsvc.backlog import Backlog, Task
from agentsvc.deployments import Job
from agentsvc.errors import StoreError
from agentsvc.experience import Experience
from agentsvc.figures import Figures
from agentsvc.link import Link
from agentsvc.probing import Probing
from agentsvc.reports import DeviceResult
from agentsvc.vetoes import Room, Vetoed, Vetoes
from agentsvc.wanted import NOTHING_LEFT, Taken, Wanted
from agentsvc_drivers.cpu import CpuMonitor
from agentsvc_drivers.driver import Plan, Spent, Work
from agentsvc_drivers.errors import DeviceError, Interrupted, Refused, Unreachable
from agentsvc_drivers.threads import compute
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy


@dataclass
class Delivery:
    """The caller has the use of the driver."""

    link: Link
    wanted: Wanted
    backlog: Backlog
    vetoes: Vetoes
    probing: Probing
    cpu: CpuMonitor
    experience: Experience
    error: str | None = None  # why the device does not match the store

    async def deploy(self, tasks: list[Task], figures: Figures) -> None:
        """Send the tasks together. If the device refuses, halve them until the one to blame stands alone."""
        link = self.link
        refusal: Exception | None = None
        weight = sum(task[-1].weight + self.wanted.weight(task[0].name) for task in tasks)
        has_feed = any(
            self.vetoes.is_feed(job.policy, job.deployment.size, job.deployment.owner_holds)
            for *_, job in tasks
        )
        earlier = Traffic() if "connect" in figures.seconds else link.driver.traffic()
        is_urgent = any(task[-1].is_urgent for task in tasks)
        with self.cpu.watch() as figures.load:
            try:
                with figures.phase("compile"):
                    await compute(weight, partial(self._stage, tasks))
                link.driver.wants_turn = bool if is_urgent else self.backlog.has_urgent
                plan = await link.sync(figures, weight, "feed" if has_feed else "all")
            except (DeviceError, InputError, StoreError, Interrupted) as error:
                refusal = error
                await compute(weight, partial(self._unstage, tasks))
            finally:
                link.driver.wants_turn = bool
        figures.traffic = earlier and (now := link.driver.traffic()) and now.since(earlier)
        if isinstance(refusal, Interrupted):
            for *_, job in tasks:
                job.spent.append(Spent(figures.seconds, figures.traffic))
        if isinstance(refusal, Unreachable | StoreError | Interrupted):
            raise refusal
        if refusal is None:
            self._enforced(tasks, plan, figures)
        elif len(tasks) > 1:
            await self.deploy(tasks[: len(tasks) // 2], Figures())
            await self.deploy(tasks[len(tasks) // 2 :], Figures())
        else:
            if link.in_doubt:  # take back whatever part of it the device did accept
                with suppress(Refused):
                    await link.sync(Figures(), weight, "unlimited")
            self.backlog.done(tasks[0], refused=True)
            for job in tasks[0]:
                job.end("failed", str(refusal))

    async def repair(self, expected: bool) -> None:
        """With `expected`, the device is known to differ, and that is no drift."""
        link = self.link
        expected |= self.wanted.drop_expired(link.driver, self.backlog.refused) or not self.vetoes.is_ours
        if not (link.installed or self.wanted.taken):
            return
        try:
            plan = await asyncio.to_thread(link.driver.plan)
            if plan.is_empty:
                link.driver.settle(plan)
            else:
                found = (
                    f"it differed from the store: {plan.added:,} entries missing, {plan.removed:,} too many"
                )
                found = (
                    found if plan.added or plan.removed else "its rules, hooks or bindings had been changed"
                )
                is_drift = not expected and link.driver.work(plan).kind != "cleanup"
                link.drift = (link.drift or found) if is_drift else None
                has_grown = plan.entries > max(link.entries or 0, self.vetoes.capacity or 0)
                room: Room = "all" if has_grown else "unlimited"  # what it has held, it may hold again
                plan = await link.sync(Figures(), link.entries or 0, room)
            link.entries, link.depth, self.error = plan.entries, link.driver.work(plan).depth, None
        except Refused as error:
            self.error = f"it differs from the store, and cannot be repaired: {error}"

    async def preview(self, name: str, policy: Policy | None, result: DeviceResult) -> None:
        """Fill `result` with what the change would send."""
        weight = policy.weight if policy else 0
        is_feed = self.vetoes.is_feed(policy, policy.size if policy else 0)

        work: Work | None = None

        def plan() -> None:
            nonlocal work
            driver = self.link.driver
            try:
                self.wanted.stage(driver, name, policy)
                planned = driver.plan()
                result.added, result.removed = planned.added, planned.removed
                result.entries, work = planned.entries, driver.work(planned)
                result.commands = driver.commands(planned)
                self.vetoes.check(planned, "feed" if is_feed else "all", self.link.entries or 0)
            finally:
                self.wanted.restore(driver, name)
                if (planned := driver.plan()).is_empty:
                    driver.settle(planned)

        try:
            await compute(self.wanted.weight(name) + weight, plan)
        finally:
            if work:
                self._predict([result], work, weight)
                result.expected = self.experience.effects.expect(self.link.depth, work.depth)
            if not result.expected:
                result.not_measured["expected"] = "no probe has run on it with about that many rules"

    async def prepare(self, job: Job) -> None:
        """Beside the pushes, and not in turn with them. What it cannot do is left to the job's own push."""
        driver, capacity = self.link.driver, self.vetoes.capacity
        if job.policy and not job.ended.is_set() and job.weight <= (capacity or job.weight):
            with suppress(DeviceError), self.cpu.watch() as job.load:
                carved = await asyncio.to_thread(self.wanted.carved, job.policy)
                job.spent += filter(None, [await driver.prepare(carved)])

    def _predict(self, results: list[DeviceResult], work: Work, weight: int) -> None:
        predicted = self.experience.forecast.predict(work, weight)
        for result in results:
            result.predicted_ms, result.capacity = predicted, self.vetoes.capacity
            result.not_measured["predicted_ms"] = "no change has been timed on this device yet"
            if predicted:
                del result.not_measured["predicted_ms"]

    def _stage(self, tasks: list[Task]) -> None:
        for *_, job in tasks:
            if job.policy and not (job.reviewed and job.is_checked):
                carved, job.result.notes = self.wanted.review(job.policy)
                if not (carved.rules or job.reviewed):
                    raise Vetoed(NOTHING_LEFT)
            self.wanted.stage(self.link.driver, job.name, job.policy)

    def _unstage(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.wanted.restore(self.link.driver, task[0].name)

    def _enforced(self, tasks: list[Task], plan: Plan, figures: Figures) -> None:
        jobs = [job for task in tasks for job in task]
        work, weight = self.link.work, sum(job.weight for job in jobs)
        self._predict([job.result for job in jobs], work, weight)  # it knows nothing of this push yet
        self.error, self.link.depth = None, work.depth
        for task in tasks:
            name, policy = task[0].name, task[-1].policy
            earlier = self.wanted.taken.pop(name, None)
            if policy:
                self.wanted.taken[name] = Taken(policy, task[-1].deployment.version.expires_at)
            if len(tasks) == 1 or policy != (earlier and earlier.policy):
                task[0].result.added, task[0].result.removed = plan.added, plan.removed
            self.backlog.done(task)
            for job in task:
                job.result.shared_with, job.changed = len(jobs) - 1, not plan.is_empty
                job.result.entries = plan.entries
                figures.fill(job, self.cpu.why_missing)
                job.end("enforced")
        if len(jobs) == 1 and (timing := jobs[0].result.timing_ms) and not timing.connect:
            record = self.experience.forecast.record  # after the reply
            asyncio.get_running_loop().call_soon(record, work, weight, timing.total - timing.queued)
        self.probing.pushed(jobs)
