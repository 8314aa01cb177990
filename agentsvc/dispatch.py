"""From a reviewed change to its deployments: store it, hand it to its devices, and follow it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from agentsvc.access.roles import SERVICE, Sender
from agentsvc.analyst import Analyst
from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, Probe, stored_report
from agentsvc.drafts import Draft
from agentsvc.errands import Errands
from agentsvc.errors import NotFound, Outdated, StoreError
from agentsvc.reports import DeploymentReport, DeviceResult, Reply
from agentsvc.review import RELOADED, Devices, Review, add_verdicts, reply
from agentsvc.store.news import NewVersion
from agentsvc.store.records import Batch, Change, Condition, DeploymentRow, Key, Repeated, Terms, Version
from agentsvc.strays import Strays
from agentsvc.surroundings import Surroundings
from agentsvc.tasks import Tasks
from agentsvc_drivers.inventory import Inventory
from agentsvc_policies.errors import invalid, quoted
from agentsvc_policies.model import Policy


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
    def __init__(
        self, around: Surroundings, catalog: Catalog, inventory: Inventory, devices: Devices, tasks: Tasks
    ) -> None:
        self._journal, self._peers, self._tasks = around.journal, around.peers, tasks
        self._catalog, self.inventory, self._devices = catalog, inventory, devices
        self._reloading = asyncio.Lock()
        self.analyst, self.strays = Analyst(), Strays(devices, self._peers, catalog)
        self.errands = Errands(devices, self._peers, self.analyst)
        self.live: WeakValueDictionary[str, Deployment] = WeakValueDictionary()
        self.watchers: list[Callable[[Deployment], None]] = []  # told whenever a deployment changes

    def deployment(
        self, version: Version, confirm_by: float | None, terms: Terms, urgent: bool
    ) -> Deployment:
        deployment = self.live[version.deployment] = Deployment(
            version, self._updated, confirm_by, terms.origin
        )
        default = Probe.SHARED if urgent else Probe.AROUND
        deployment.probe = default if terms.probe is None else Probe.AROUND if terms.probe else Probe.NONE
        deployment.guarded, deployment.size = terms.guarded, terms.size
        return deployment

    @asynccontextmanager
    async def no_changes(self) -> AsyncIterator[None]:
        """This instance stores none until the block ends."""
        async with self._reloading:
            await self._journal.flush()
            yield

    async def store(
        self,
        batch: Batch,
        reviews: Sequence[Review],
        request: Request,
        then: Callable[[], None] = lambda: None,
        check: Callable[[], None] = lambda: None,
    ) -> list[Deployment | None]:
        """Commit the batch, which has a change for each review. One that was overtaken has no deployment."""
        policies = [review.draft.policy for review in reviews]
        size = sum(policy.size for policy in policies if policy)
        # The changes that follow from a network are rolled back together, and a block never is.
        is_bound = bool(batch.documents) and any(policy and policy.is_block for policy in policies)
        terms = [
            Terms(self._peers.id, [*r.results], [], [*r.unreviewed], request.probe, size, guarded)
            for r, policy in zip(reviews, policies, strict=True)
            for guarded in [bool(policy and not (policy.is_block or is_bound))]
        ]

        def agree() -> None:
            check()
            unknown = sorted(self._peers.devices - self._devices.keys())  # their drivers will know better
            for review, each in zip(reviews, terms, strict=True):
                if review.inventory is not self.inventory:
                    raise Outdated(RELOADED)
                each.dropping = review.dropping(self._devices) + unknown
                each.accepted = time.perf_counter() - request.received_at

        def follow(made: list[Version | None]) -> list[Deployment | None]:
            then()
            return [
                version and self._start(NewVersion(version, None, each, change.confirm_by), review, request)
                for version, each, change, review in zip(made, terms, batch.changes, reviews, strict=True)
            ]

        batch = batch._replace(
            changes=[c._replace(terms=t) for c, t in zip(batch.changes, terms, strict=True)]
        )
        if request.key:
            batch = batch._replace(key=request.key, remarks=[review.remarks for review in reviews])
        while self._reloading.locked():
            async with self._reloading:
                pass
        return await self._journal.append(batch, follow, agree)

    def follow(self, new: NewVersion, policy: Policy | None) -> None:
        """Take up a version that another instance has stored."""
        self._start(new, Review.waived(Draft(new.version.policy, policy), self.inventory), None)

    def merge(self, row: DeploymentRow, to_undo: Version | None = None) -> None:
        """Take in results that another instance has stored. One that is to be rolled back has its version."""
        deployment = self.live.get(row.id)
        if to_undo and not deployment:  # it had seemed to be over
            deployment = self.deployment(
                to_undo, row.confirm_by, Terms(**json.loads(row.terms or "{}")), False
            )
            deployment.is_new = False
        if deployment:
            for result in deployment.merge(row, self._drives):
                if device := self._devices.get(result.device):
                    device.see(deployment, result, result.device in deployment.awaited)
                else:
                    self.strays.add(result.device, deployment)
            deployment.updated(is_news=False)

    async def previews(self, batch: Batch, reviews: Sequence[Review]) -> list[Reply]:
        await self._journal.run(lambda database: database.check(batch))
        pairs = zip(reviews, batch.changes, strict=True)
        replies = [
            await review.preview(self._devices, self.errands, change.expires_at) for review, change in pairs
        ]
        await add_verdicts(self.analyst, reviews, replies, self._devices)
        return replies

    async def optimised(self, draft: Draft) -> Draft:
        return draft._replace(policy=await self.analyst.optimised(draft.policy)) if draft.policy else draft

    async def store_own(
        self, changes: Sequence[tuple[Change, Draft]], check: Callable[[], None] = lambda: None
    ) -> list[Deployment | None]:
        """Make changes that the service decided on itself. They never roll back, and wait for no probe."""
        reviews = [Review.waived(await self.optimised(draft), self.inventory) for _, draft in changes]
        return await self.store(Batch([change for change, _ in changes]), reviews, own_request(), check=check)

    async def replies(
        self, deployments: Sequence[Deployment | None], reviews: Sequence[Review], request: Request
    ) -> list[Reply]:
        made = [(d, review) for d, review in zip(deployments, reviews, strict=True) if d]
        await _settled([deployment for deployment, _ in made], request.wait)
        for deployment, _ in made:
            deployment.may_roll_back = False  # the sender has been told that it is stored for good
        if self._journal.is_shared and request.wait:  # so that every instance gives the same answer
            with suppress(StoreError):
                await self._journal.stored([deployment.version.deployment for deployment, _ in made])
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
        await _settled(list(filter(None, map(self.live.get, ids))), seconds)

    async def report(self, id: str) -> DeploymentReport:
        if live := self.live.get(id):
            return live.report()
        if rows := await self._journal.run(lambda database: database.deployments(id=id)):
            return stored_report(rows[0])
        raise NotFound(f"there is no deployment {quoted(id)}")

    def _start(self, new: NewVersion, review: Review, request: Request | None) -> Deployment:
        """Follow one row of the log. It has no request if it is another instance's."""
        (version, _, terms, confirm_by), (name, policy) = new, review.draft[:2]
        previous = self._catalog.active.get(name)
        self._catalog.put(name, Active(version, policy, tuple(review.results)) if policy else None)
        subject = policy or (previous and previous.policy)
        deployment = self.deployment(version, confirm_by, terms, urgent=subject is None or subject.is_block)
        deployment.may_roll_back = terms.guarded and bool(request and request.wait)
        deployment.owner_holds = self._catalog.holdings[version.owner].entries
        seconds = (
            time.perf_counter() - request.received_at
            if request
            else terms.accepted + max(0, time.time() - version.created_at)
        )
        # Where inventories differ, a device holds the policy if either says so.
        holding, jobs = {*terms.holding, *review.results}, []
        dropping = *terms.dropping, *(previous.devices if previous else ())
        for key in dict.fromkeys([*terms.holding, *review.results, *dropping]):
            result = review.results.get(key) or DeviceResult(device=key)
            job = Job(deployment, result, policy if key in holding else None, deployment.probe, seconds)
            job.reviewed, job.is_checked = key not in terms.unreviewed, bool(request)
            job.is_optimising = bool(job.policy and job.policy.optimize and not job.policy.optimized)
            jobs.append(job)
            self.submit(job)
        if policy and policy.optimize and not policy.optimized:
            self._tasks.spawn(self._optimise(version, policy, jobs))
        deployment.updated(is_news=bool(request) or len(deployment.awaited) < len(deployment.results))
        return deployment

    def submit(self, job: Job) -> None:
        if device := self._devices.get(name := job.result.device):
            device.submit(job)
        elif name in self._peers.devices:  # this instance has yet to reload its inventory
            job.deployment.results[name] = job.result
            job.deployment.awaited.add(name)
            self.strays.add(name, job.deployment)

    async def _optimise(self, version: Version, policy: Policy, jobs: Sequence[Job]) -> None:
        """Another instance's policy, which must not hold up the blocks that follow it in the log."""
        optimised = await self.analyst.optimised(policy)
        if (active := self._catalog.active.get(policy.name)) and active.version is version:
            self._catalog.put(policy.name, active._replace(policy=optimised))
        for job in jobs:
            if device := self._devices.get(job.result.device):
                device.replace(job, optimised)

    def _drives(self, name: str) -> bool:
        return bool((device := self._devices.get(name)) and device.reconciler)

    def _updated(self, deployment: Deployment, is_news: bool) -> None:
        reason, outcome = deployment.reason, deployment.outcome
        for watcher in self.watchers:
            watcher(deployment)
        if is_news or (reason, outcome) != (deployment.reason, deployment.outcome):
            is_awaited = self._journal.is_shared and self._is_awaited_elsewhere(deployment)
            self._journal.record(deployment.version.deployment, deployment, now=is_awaited)

    def _is_awaited_elsewhere(self, deployment: Deployment) -> bool:
        """Whether another instance can do nothing more for it until it has heard from this one."""
        if deployment.reason:
            return True
        return deployment.origin != self._peers.id and not any(map(self._drives, deployment.awaited))


def own_request() -> Request:
    return Request(SERVICE, wait=0, probe=False)


async def _settled(deployments: Sequence[Deployment], seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            for deployment in deployments:
                await deployment.settled.wait()
