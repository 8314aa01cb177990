"""From a reviewed change to its deployments: store it, hand it to its devices, and follow it."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from agentsvc.access.roles import SERVICE, Sender
from agentsvc.analyst import Analyst
from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, Probe, stored_report
from agentsvc.drafts import Draft
from agentsvc.errors import NotFound
from agentsvc.reports import DeploymentReport, Reply
from agentsvc.review import Devices, Review, add_verdicts, reply
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Change, Condition, Event, Key, Repeated, Version
from agentsvc_drivers.inventory import Inventory
from agentsvc_policies.errors import invalid, quoted


@dataclass
class Request:
    sender: Sender
    wait: float = 30
    dry_run: bool = False
    probe: bool | None = None
    confirm: float | None = None
    condition: Condition = field(default_factory=Condition)
    key: Key | None = None
    is_repeat: bool = False  # found out from its key
    received_at: float = field(default_factory=time.perf_counter)


class Dispatcher:
    def __init__(self, journal: Journal, catalog: Catalog, inventory: Inventory, devices: Devices) -> None:
        self._journal, self._catalog, self._inventory, self._devices = journal, catalog, inventory, devices
        self.analyst = Analyst()
        self._live: WeakValueDictionary[str, Deployment] = WeakValueDictionary()
        self.watchers: list[Callable[[Deployment], None]] = []  # told whenever a deployment changes

    def deployment(self, version: Version, confirm_by: float | None) -> Deployment:
        deployment = self._live[version.deployment] = Deployment(version, self._updated, confirm_by)
        return deployment

    async def store(
        self,
        batch: Batch,
        reviews: Sequence[Review],
        request: Request,
        then: Callable[[], None] = lambda: None,
    ) -> list[Deployment | None]:
        """Commit the batch, which has a change for each review. One that was overtaken has no deployment."""
        size = sum(policy.size for r in reviews if (policy := r.draft.policy))

        def follow(made: list[Version | None]) -> list[Deployment | None]:
            then()
            return [
                version and self._start(version, change, review, request, size)
                for version, change, review in zip(made, batch.changes, reviews, strict=True)
            ]

        if request.key:
            batch = batch._replace(key=request.key, remarks=[review.remarks for review in reviews])
        return await self._journal.append(batch, follow)

    async def previews(self, batch: Batch, reviews: Sequence[Review]) -> list[Reply]:
        await self._journal.run(lambda database: database.check(batch))
        pairs = zip(reviews, batch.changes, strict=True)
        replies = [await review.preview(self._devices, change.expires_at) for review, change in pairs]
        await add_verdicts(self.analyst, reviews, replies, self._devices)
        return replies

    async def optimised(self, draft: Draft) -> Draft:
        return draft._replace(policy=await self.analyst.optimised(draft.policy)) if draft.policy else draft

    async def store_own(self, changes: Sequence[tuple[Change, Draft]]) -> list[Deployment | None]:
        """Make changes that the service decided on itself. They never roll back, and wait for no probe."""
        reviews = [Review.waived(await self.optimised(draft), self._inventory) for _, draft in changes]
        return await self.store(Batch([change for change, _ in changes]), reviews, own_request())

    async def replies(
        self, deployments: Sequence[Deployment | None], reviews: Sequence[Review], request: Request
    ) -> list[Reply]:
        made = [(d, review) for d, review in zip(deployments, reviews, strict=True) if d]
        await _settled([deployment for deployment, _ in made], request.wait)
        for deployment, _ in made:
            deployment.may_roll_back = False  # the sender has been told that it is stored for good
        return [reply(d.report(), d.version.expires_at, **review.remarks) for d, review in made]

    async def replay(self, earlier: Repeated, request: Request) -> list[Reply]:
        """The replies to a request that has been made before, as its deployments now stand."""
        if request.key and request.key.fingerprint != earlier.fingerprint:
            raise invalid("it has been used for a different request", "Idempotency-Key")
        request.is_repeat = True
        await self.settled([each["deployment"] for each in earlier.replies], request.wait)
        return [
            reply(
                await self.report(each["deployment"]), each["expires_at"], each["notes"], each["shadowed_by"]
            )
            for each in earlier.replies
        ]

    async def settled(self, ids: Iterable[str], seconds: float) -> None:
        await _settled(list(filter(None, map(self._live.get, ids))), seconds)

    async def report(self, id: str) -> DeploymentReport:
        if live := self._live.get(id):
            return live.report()
        if rows := await self._journal.run(lambda database: database.deployments(id=id)):
            return stored_report(rows[0])
        raise NotFound(f"there is no deployment {quoted(id)}")

    def _start(
        self, version: Version, change: Change, review: Review, request: Request, size: int
    ) -> Deployment:
        """Follow one row of the log."""
        name, policy = review.draft[:2]
        previous = self._catalog.active.get(name)
        self._catalog.put(name, Active(version, policy, tuple(review.results)) if policy else None)
        deployment = self.deployment(version, change.confirm_by)
        subject = policy or (previous and previous.policy)
        urgent = subject is None or subject.is_block
        deployment.guarded = bool(policy and not urgent)
        deployment.may_roll_back = deployment.guarded and bool(request.wait)
        deployment.size, deployment.owner_holds = size, self._catalog.holdings[version.owner].entries
        default = Probe.SHARED if urgent else Probe.AROUND
        probe = default if request.probe is None else Probe.AROUND if request.probe else Probe.NONE
        seconds = time.perf_counter() - request.received_at
        for device, share, result in review.concerned(self._devices):
            device.submit(
                Job(deployment, result, share, probe, seconds, device.name not in review.unreviewed)
            )
        deployment.updated()
        return deployment

    def _updated(self, deployment: Deployment) -> None:
        for watcher in self.watchers:
            watcher(deployment)
        version, status = deployment.version, deployment.status
        self._journal.record(version.deployment, deployment.row)
        if status != deployment.logged:
            errors = {name: result.error for name, result in deployment.results.items() if result.error}
            detail = {
                "id": version.deployment,
                "status": status,
                "reason": deployment.reason,
                "errors": errors,
            }
            self._journal.note(
                Event("deployment", policy=version.policy, version=version.number, detail=detail)
            )
            deployment.logged = status


def own_request() -> Request:
    return Request(SERVICE, wait=0, probe=False)


async def _settled(deployments: Sequence[Deployment], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for deployment in deployments:
                await deployment.settled.wait()
