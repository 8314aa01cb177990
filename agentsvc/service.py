"""The service's parts, and the one way in for a change to a policy."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from agentsvc import experience, history
from agentsvc.access import agents
from agentsvc.access.keyring import Keyring
from agentsvc.access.roles import Sender
from agentsvc.catalog import Catalog
from agentsvc.confirmations import Confirmations
from agentsvc.dispatch import Dispatcher, Request
from agentsvc.drafts import Draft, draft, stored_draft
from agentsvc.errors import Forbidden, NotFound, ServiceError, StoreError
from agentsvc.monitoring import Monitor
from agentsvc.networks import Networks
from agentsvc.pauses import Pauses
from agentsvc.reconciler import Reconciler
from agentsvc.recovery import resume
from agentsvc.reports import Reply
from agentsvc.retention import Retention
from agentsvc.review import Review
from agentsvc.rollbacks import Rollbacks
from agentsvc.store.journal import Journal
from agentsvc.store.records import SELF, Batch, Repeated
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.threads import compute
from agentsvc_policies import extent
from agentsvc_policies.errors import InputError, invalid, quoted


class Service:
    def __init__(self, inventory: Inventory, database: Path, admin_token: str, scope: Scope) -> None:
        self.inventory, self.catalog = inventory, Catalog()
        self.journal = journal = Journal(database, lambda event: self.monitor.see(event))
        prober = Prober()
        self.devices = {
            name: Reconciler(name, inventory, journal, prober, scope) for name in inventory.devices
        }
        self.monitor: Monitor = Monitor(self.devices, self.catalog, journal)
        self.dispatcher = Dispatcher(journal, self.catalog, inventory, self.devices)
        self.networks = Networks(journal, self.catalog, self.dispatcher, self._review)
        self.keyring = Keyring(journal, admin_token, self._withdraw_all)
        self.pauses = Pauses(journal, self.devices)
        self.retention = Retention()
        self._rollbacks = Rollbacks(journal, self.dispatcher, self.networks, self._spawn)
        self.confirmations = Confirmations(journal, self.dispatcher)
        self.dispatcher.watchers += self._rollbacks.follow, self.confirmations.follow, self.monitor.follow
        self._experience = {name: device.experience for name, device in self.devices.items()}
        self._tasks: set[asyncio.Future[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.journal.open()
        try:
            await self.networks.load()
            await self.pauses.load()
            await self.keyring.refresh()
            await experience.exchange(self.journal, self._experience)
            await resume(self.journal, self.catalog, self.inventory, self.devices, self.dispatcher)
            await self._expire()
            for work in (self._expire_forever(), self.keyring.run(), self.retention.run(self.journal)):
                self._spawn(work)
            self._spawn(experience.keep_exchanging(self.journal, self._experience))
            for device in self.devices.values():
                self._spawn(device.run())
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await experience.exchange(self.journal, self._experience)
            await self.journal.close()

    def device(self, name: str) -> Reconciler:
        if name not in self.devices:
            raise NotFound(f"there is no device named {quoted(name)}")
        return self.devices[name]

    def knows(self, name: str) -> bool:
        """Whether the policy is active, or some device has yet to drop it."""
        return name in self.catalog.active or any(device.knows(name) for device in self.devices.values())

    def draft(self, data: Any, sender: Sender) -> Draft:
        """Safe to call in a thread."""
        return draft(data, self.networks.lists, sender.limits)

    async def change(self, drafts: Sequence[Draft], request: Request) -> list[Reply]:
        """Store all the drafts, or none if one is at fault, and deploy them."""
        return await self.once(request, partial(self._change, drafts, request, "apply"))

    async def once(self, request: Request, work: Callable[[], Awaitable[list[Reply]]]) -> list[Reply]:
        """Do the work, unless the request's Idempotency-Key shows that it has been done."""
        try:
            try:
                return await work()
            except (ServiceError, InputError):
                if request.key:  # the first try may be why this one fails
                    await self.journal.run(lambda database: database.check(Batch(key=request.key)))
                raise
        except Repeated as earlier:
            return await self.dispatcher.replay(earlier, request)

    async def roll_back(self, name: str, number: int | None, request: Request) -> list[Reply]:
        """Store an earlier version as the newest: the given one, or the last that differs."""

        async def work() -> list[Reply]:
            version = await self.journal.read(partial(history.earlier_version, name=name, number=number))
            is_own = version.owner == request.sender.name and (version.strict or not version.digest)
            if request.sender.limits and not is_own:
                raise Forbidden(f"version {version.number} of {quoted(name)} is not one that this agent sent")
            earlier = await self.journal.run(partial(stored_draft, version=version))
            return await self._change([earlier], request, "rollback")

        return await self.once(request, work)

    async def _change(
        self, drafts: Sequence[Draft], request: Request, kind: Literal["apply", "rollback"]
    ) -> list[Reply]:
        sender = request.sender
        for each in drafts:
            if kind == "apply" and not (each.policy or self.knows(each.name)):
                raise NotFound(f"there is no active policy named {quoted(each.name)}")
            if each.policy and each.policy.ttl and each.policy.ttl <= (request.confirm or 0):
                raise invalid("the policy would expire before the time to confirm it is up", "ttl")
        self.keyring.charge_more(
            sender, sum(1 + len(d.document.body) // 1024 for d in drafts if d.document) - 1
        )
        drafts = [await self.dispatcher.optimised(each) for each in drafts]  # before the networks are held
        async with self.networks.steady(drafts) as drafts:
            extents = (
                await compute(_weight(drafts), partial(self._admit, drafts, sender)) if sender.limits else {}
            )
            with self.catalog.holdings.reserved(sender, extents):
                reviews = await self._review(drafts)
                batch = self._batch(drafts, request, kind)
                if not self.keyring.is_valid(sender):
                    raise Forbidden("the token has been revoked")
                deployments = [] if request.dry_run else await self.dispatcher.store(batch, reviews, request)
        if not request.dry_run:
            return await self.dispatcher.replies(deployments, reviews, request)
        return await self.dispatcher.previews(batch, reviews)

    def _admit(self, drafts: Sequence[Draft], agent: Sender) -> dict[str, extent.Extent]:
        policies = [each.policy for each in drafts if each.policy]
        for policy in policies:
            agents.check_policy(policy, agent, self.inventory)
        return {policy.name: extent.measure(policy) for policy in policies}

    async def _review(self, drafts: Sequence[Draft]) -> list[Review]:
        drafts = [await self.dispatcher.optimised(each) for each in drafts]
        reviews = await compute(
            _weight(drafts), lambda: [Review.of(d, self.inventory, self.devices) for d in drafts]
        )
        for review in reviews:
            if (policy := review.draft.policy) and policy.is_block:
                review.shadowed_by = self.catalog.shadowing(policy, review.results)
        return reviews

    @staticmethod
    def _batch(drafts: Sequence[Draft], request: Request, kind: Literal["apply", "rollback"]) -> Batch:
        sender, now = request.sender, time.time()
        changes = [
            each.change(
                kind if each.policy else "withdraw",
                sender.name,
                sender.name,
                expires_at=now + each.policy.ttl if each.policy and each.policy.ttl else None,
                confirm_by=now + request.confirm if request.confirm else None,
            )
            for each in drafts
        ]
        return Batch(changes, request.condition._replace(owner=sender.name if sender.limits else None))

    async def _withdraw_all(self, owner: str, actor: str) -> list[str]:
        owned = [active.version for active in self.catalog.active.values() if active.version.owner == owner]
        made = await self.dispatcher.store_own(
            [
                (d.change("withdraw", actor, owner, only_after=v.number), d)
                for v in owned
                for d in [Draft(v.policy)]
            ]
        )
        return [deployment.version.policy for deployment in made if deployment]

    async def _expire(self) -> bool:
        """Whether it could be stored. If not, the policies stay in force and are due again."""
        due = [(version, Draft(version.policy)) for version in self.catalog.expired()]
        try:
            if due:
                await self.dispatcher.store_own(
                    [(each.change("expire", SELF, v.owner, only_after=v.number), each) for v, each in due]
                )
        except StoreError:
            for version, _ in due:
                self.catalog.watch_expiry(version)
            return False
        return True

    async def _expire_forever(self) -> None:
        while True:
            await self.catalog.next_expiry()
            if not await self._expire():
                await asyncio.sleep(1)

    def _spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _weight(drafts: Sequence[Draft]) -> int:
    return sum(each.policy.weight for each in drafts if each.policy)
