"""Sending a device the changes that wait for it, and whatever it has lost."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from agentsvc.backlog import Backlog, Task
from agentsvc.errors import StoreError
from agentsvc.figures import Figures
from agentsvc.link import Link
from agentsvc.probing import Probing
from agentsvc.reports import DeviceResult
from agentsvc.vetoes import Vetoed, Vetoes
from agentsvc.wanted import NOTHING_LEFT, Taken, Wanted
from agentsvc_drivers.cpu import CpuMonitor
from agentsvc_drivers.driver import Plan
from agentsvc_drivers.errors import DeviceError, Refused, Unreachable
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
    error: str | None = None  # why the device does not match the store

    async def deploy(self, tasks: list[Task], figures: Figures) -> None:
        """Send the tasks together. If the device refuses, halve them until the one to blame stands alone."""
        link, refusal = self.link, None
        weight = sum(task[-1].weight + self.wanted.weight(task[0].name) for task in tasks)
        has_feed = any(self.vetoes.is_feed(job.policy, job.deployment.size) for *_, job in tasks)
        earlier = Traffic() if "connect" in figures.seconds else link.driver.traffic()
        with self.cpu.watch() as figures.load:
            try:
                with figures.phase("compile"):
                    await compute(weight, partial(self._stage, tasks))
                plan = await link.sync(figures, weight, "feed" if has_feed else "all")
            except (DeviceError, InputError, StoreError) as error:
                await compute(weight, partial(self._unstage, tasks))
                if isinstance(error, Unreachable | StoreError):
                    raise
                refusal = str(error)
        if refusal is None:
            figures.traffic = earlier and (now := link.driver.traffic()) and now.since(earlier)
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
                job.end("failed", refusal)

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
                link.drift = None if expected else link.drift or found
                plan = await link.sync(Figures(), link.entries or 0, "unlimited")
            link.entries, self.error = plan.entries, None
        except Refused as error:
            self.error = f"it differs from the store, and cannot be repaired: {error}"

    async def preview(self, name: str, policy: Policy | None, result: DeviceResult) -> None:
        """Fill `result` with what the change would send."""
        weight = policy.weight if policy else 0
        is_feed = self.vetoes.is_feed(policy, weight - len(policy.rules) if policy else 0)

        def plan() -> None:
            driver = self.link.driver
            try:
                self.wanted.stage(driver, name, policy)
                planned = driver.plan()
                result.added, result.removed = planned.added, planned.removed
                result.commands = driver.commands(planned)
                self.vetoes.check(planned, "feed" if is_feed else "all", self.link.entries or 0)
            finally:
                self.wanted.restore(driver, name)
                if (planned := driver.plan()).is_empty:
                    driver.settle(planned)

        await compute(self.wanted.weight(name) + weight, plan)

    def _stage(self, tasks: list[Task]) -> None:
        for *_, job in tasks:
            if job.policy and not job.reviewed:
                carved, job.result.notes = self.wanted.review(job.policy)
                if not carved.rules:
                    raise Vetoed(NOTHING_LEFT)
            self.wanted.stage(self.link.driver, job.name, job.policy)

    def _unstage(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.wanted.restore(self.link.driver, task[0].name)

    def _enforced(self, tasks: list[Task], plan: Plan, figures: Figures) -> None:
        jobs = [job for task in tasks for job in task]
        self.error = None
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
                figures.fill(job, self.cpu.why_missing)
                job.end("enforced")
        self.probing.pushed(jobs)
