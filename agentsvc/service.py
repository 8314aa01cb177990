"""The one way in for a change: check it, store it, hand it to its devices, and report."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, Probe
from agentsvc.drafts import Draft, stored_draft
from agentsvc.errors import NotFound, StoreError
from agentsvc.reconciler import Reconciler
from agentsvc.recovery import resume
from agentsvc.reports import DeploymentReport, DeviceResult, Reply
from agentsvc.rollbacks import Rollbacks
from agentsvc.store.database import SELF, Change, Database, Version
from agentsvc.store.journal import Journal
from agentsvc.wanted import NOTHING_LEFT
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.threads import compute
from agentsvc_policies.errors import InputError, invalid, quoted
from agentsvc_policies.model import Policy

log = logging.getLogger(__name__)


@dataclass
class Request:
    actor: str
    wait: float = 30
    dry_run: bool = False
    probe: bool | None = None
    received_at: float = field(default_factory=time.perf_counter)


@dataclass
class _Checked:
    """A draft with what its devices make of it."""

    draft: Draft
    results: dict[str, DeviceResult] = field(default_factory=dict)  # by target device
    unreviewed: set[str] = field(default_factory=set)
    shadowed_by: list[str] = field(default_factory=list)


class Service:
    def __init__(self, inventory: Inventory, database: Path, scope: Scope) -> None:
        self.inventory = inventory
        self.journal = Journal(database)
        self.catalog = Catalog()
        prober = Prober()
        self.devices = {
            name: Reconciler(name, inventory, self.journal, prober, scope) for name in inventory.devices
        }
        self._tasks: set[asyncio.Future[None]] = set()
        self._rollbacks = Rollbacks(self.journal, self._write_own)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.journal.open()
        try:
            await resume(self.journal, self.catalog, self.inventory, self.devices, self._updated)
            await self._expire()
            for work in (self._expire_forever(), *(device.run() for device in self.devices.values())):
                self._spawn(work)
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await self.journal.close()

    def device(self, name: str) -> Reconciler:
        if name not in self.devices:
            raise NotFound(f"there is no device named {quoted(name)}")
        return self.devices[name]

    def knows(self, name: str) -> bool:
        """Whether the policy is active, or some device has yet to drop it."""
        return name in self.catalog.active or any(device.knows(name) for device in self.devices.values())

    async def change(
        self, drafts: Sequence[Draft], request: Request, kind: Literal["apply", "rollback"] = "apply"
    ) -> list[Reply]:
        """Store all the drafts, or none if one is at fault, and deploy them."""
        weight = sum(draft.policy.weight for draft in drafts if draft.policy)
        checked = await compute(weight, lambda: [self._check(draft) for draft in drafts])
        for each in checked:
            if each.draft.policy and each.draft.policy.is_block:
                each.shadowed_by = self.catalog.shadowing(each.draft.policy, each.results)
        if request.dry_run:
            return [await self._preview(each) for each in checked]
        changes = [
            Change(
                kind if d.policy else "withdraw", request.actor, d.name, request.actor, d.document, _expiry(d)
            )
            for d in drafts
        ]

        def follow(made: list[Version | None]) -> list[Deployment]:
            return [
                self._start(version, each, request)
                for version, each in zip(made, checked, strict=True)
                if version
            ]

        deployments = await self.journal.append(changes, follow)
        with suppress(TimeoutError):
            async with asyncio.timeout(request.wait):
                for deployment in deployments:
                    await deployment.settled.wait()
        for deployment in deployments:
            deployment.may_roll_back = False  # the sender has been told that it is stored for good
        return [
            _reply(c, d.report(), d.version.expires_at) for c, d in zip(checked, deployments, strict=True)
        ]

    async def earlier(self, name: str, number: int | None) -> Draft:
        """A stored version as a draft: the given one, or the last that differs from the newest."""

        def find(database: Database) -> Draft:
            versions = database.versions(name, None if number is None else number + 1, 1)
            newest = versions[0] if versions else None
            while number is None and newest and versions and versions[0].digest in (newest.digest, None):
                versions = database.versions(name, versions[0].number, 1)
            if not versions or number not in (None, versions[0].number):
                raise NotFound(
                    f"{quoted(name)} has no {'earlier version' if number is None else f'version {number}'}"
                )
            return stored_draft(database, versions[0])

        return await self.journal.run(find)

    def _check(self, draft: Draft) -> _Checked:
        checked, policy = _Checked(draft), draft.policy
        if policy is None:
            return checked
        self.inventory.check_targets(policy.targets or ())
        anything_left = False
        for name in self.inventory.select(policy.targets):
            wanted = self.devices[name].wanted
            try:
                carved, notes = wanted.review(policy)
            except InputError as error:
                raise InputError(
                    *(p._replace(cause=f"on {name}, {p.cause}") for p in error.problems)
                ) from None
            checked.results[name] = DeviceResult(device=name, notes=notes)
            checked.unreviewed |= set() if wanted.facts else {name}
            anything_left = anything_left or bool(carved.rules)
        if not anything_left:
            reasons = dict.fromkeys([*policy.notes, *(n for r in checked.results.values() for n in r.notes)])
            raise invalid("; ".join([*reasons, NOTHING_LEFT]), "rules")
        return checked

    def _concerned(self, checked: _Checked) -> list[tuple[Reconciler, Policy | None, DeviceResult]]:
        """The devices that are to hold the policy, and those that are to drop it."""
        name, policy, _ = checked.draft
        return [
            (device, policy, checked.results[key])
            if key in checked.results
            else (device, None, DeviceResult(device=key))
            for key, device in self.devices.items()
            if key in checked.results or device.knows(name)
        ]

    async def _preview(self, checked: _Checked) -> Reply:
        name, concerned = checked.draft.name, self._concerned(checked)
        await asyncio.gather(*(device.preview(name, policy, result) for device, policy, result in concerned))
        results = [result for _, _, result in concerned]
        report = DeploymentReport(
            id=None,
            status="planned",
            policy=name,
            version=None,
            created_at=datetime.now(UTC),
            devices=results,
        )
        return _reply(checked, report, _expiry(checked.draft))

    def _start(self, version: Version, checked: _Checked, request: Request) -> Deployment:
        """Follow one row of the log."""
        name, policy, _ = checked.draft
        previous = self.catalog.active.get(name)
        self.catalog.put(name, Active(version, policy, tuple(checked.results)) if policy else None)
        deployment = Deployment(version, self._updated)
        subject = policy or (previous and previous.policy)
        urgent = subject is None or subject.is_block
        deployment.may_roll_back = bool(policy and not urgent and request.wait)
        default = Probe.SHARED if urgent else Probe.AROUND
        probe = default if request.probe is None else Probe.AROUND if request.probe else Probe.NONE
        seconds = time.perf_counter() - request.received_at
        for device, share, result in self._concerned(checked):
            device.submit(
                Job(deployment, result, share, probe, seconds, device.name not in checked.unreviewed)
            )
        deployment.updated()
        return deployment

    def _updated(self, deployment: Deployment) -> None:
        if deployment.may_roll_back and deployment.status == "partial":
            self._spawn(self._rollbacks.begin(deployment))
        self.journal.record(deployment.version.deployment, deployment.row)
        self._rollbacks.follow(deployment)

    async def _write_own(self, changes: list[tuple[Change, Draft]]) -> list[Deployment | None]:
        """Make changes that the service decided on itself. They never roll back, and wait for no probe."""

        def start(version: Version, draft: Draft) -> Deployment:
            targets = self.inventory.select(draft.policy.targets) if draft.policy else []
            checked = _Checked(draft, {name: DeviceResult(device=name) for name in targets})
            return self._start(version, checked, Request(SELF, wait=0, probe=False))

        return await self.journal.append(
            [change for change, _ in changes],
            lambda made: [v and start(v, draft) for v, (_, draft) in zip(made, changes, strict=True)],
        )

    async def _expire(self) -> None:
        due = self.catalog.expired()
        try:
            if due:
                await self._write_own(
                    [
                        (Change("expire", SELF, v.policy, v.owner, only_after=v.number), Draft(v.policy))
                        for v in due
                    ]
                )
        except StoreError:
            for version in due:
                self.catalog.watch_expiry(version)
            raise

    async def _expire_forever(self) -> None:
        while True:
            await self.catalog.next_expiry()
            try:
                await self._expire()
            except StoreError as error:
                log.error("cannot expire policies: %s", error)
                await asyncio.sleep(1)

    def _spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _expiry(draft: Draft) -> float | None:
    return time.time() + draft.policy.ttl if draft.policy and draft.policy.ttl else None


def _reply(checked: _Checked, report: DeploymentReport, expires_at: float | None) -> Reply:
    policy = checked.draft.policy
    notes = [*(policy.notes if policy else ()), *(note for result in report.devices for note in result.notes)]
    return Reply(
        policy=report.policy,
        version=report.version,
        expires_at=datetime.fromtimestamp(expires_at, UTC) if expires_at else None,
        notes=list(dict.fromkeys(notes)),
        shadowed_by=checked.shadowed_by,
        deployment=report,
    )
