"""The service's parts, and the one way in for a change to a policy."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from agentsvc import experience, history
from agentsvc.access import agents, tokens
from agentsvc.access.keyring import Keyring
from agentsvc.access.roles import Sender
from agentsvc.catalog import Catalog
from agentsvc.confirmations import Confirmations
from agentsvc.dispatch import Dispatcher, Request
from agentsvc.drafts import Draft, draft, stored_draft
from agentsvc.errors import Forbidden, NotFound, Outdated, ServiceError, StoreError
from agentsvc.expiry import expire, keep_expiring
from agentsvc.fleet.fleet import Fleet
from agentsvc.fleet.following import Following
from agentsvc.fleet.leases import session_name
from agentsvc.managed import ManagedDevice, stop_all
from agentsvc.monitoring import Monitor
from agentsvc.networks import Networks
from agentsvc.pauses import Pauses
from agentsvc.peers import Peers
from agentsvc.recovery import recover
from agentsvc.reloading import Reloader, check_shareable
from agentsvc.reports import Reply
from agentsvc.retention import Retention
from agentsvc.review import Review
from agentsvc.rollbacks import Rollbacks
from agentsvc.store.database import Database
from agentsvc.store.engines import Location
from agentsvc.store.journal import Journal
from agentsvc.store.news import Position
from agentsvc.store.records import Batch, Repeated
from agentsvc.surroundings import Surroundings
from agentsvc.tasks import Tasks
from agentsvc.turnstile import Turnstile
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.probes import Prober
from agentsvc_drivers.threads import compute
from agentsvc_policies import extent
from agentsvc_policies.errors import InputError, invalid, quoted

_MOST_TRIES = 5

log = logging.getLogger(__name__)


@dataclass
class Settings:
    inventory_path: Path | None = None
    instance: str = "agentsvc"  # its name, where several share the store
    take_over: bool = False
    retention: Retention = field(default_factory=Retention)


class Service:
    def __init__(
        self, inventory: Inventory, database: Location, admin_token: str, scope: Scope, settings: Settings
    ) -> None:
        self._settings, self._tasks, self.catalog = settings, Tasks(), Catalog()
        self.peers = peers = (
            Peers() if isinstance(database, Path) else Peers(secrets.token_hex(6), lease_ends=0)
        )
        self.journal = journal = Journal(
            database, lambda event: self.monitor.see(event), session_name(peers.id)
        )
        check_shareable(inventory, journal.is_shared)
        around = Surroundings(journal, peers, Prober(), scope, settings.take_over, Turnstile())
        self.devices = {name: ManagedDevice(name, inventory, around) for name in inventory.devices}
        self.monitor: Monitor = Monitor(self.devices, self.catalog, journal, peers)
        self.dispatcher = dispatcher = Dispatcher(around, self.catalog, inventory, self.devices, self._tasks)
        self.errands = dispatcher.errands
        self.networks = Networks(journal, self.catalog, dispatcher, self._review)
        self.keyring = Keyring(journal, admin_token, self._withdraw_all)
        self.pauses = Pauses(journal, self.devices, self.errands)
        self.reloader = Reloader(settings.inventory_path, self.devices, around, self.catalog, dispatcher)
        self.confirmations = Confirmations(journal, dispatcher, self._tasks)
        self._rollbacks = Rollbacks(journal, peers, dispatcher, self.networks, self._tasks)
        dispatcher.watchers += self._rollbacks.follow, self.confirmations.follow, self.monitor.follow
        self.fleet: Fleet | None = None
        if not isinstance(database, Path):
            following = Following(
                dispatcher, self.networks, self.pauses, self.keyring, self.confirmations, self.reload_soon
            )
            self.fleet = Fleet(database, settings.instance, self.devices, around, following, self._inherit)

    @property
    def inventory(self) -> Inventory:
        return self.dispatcher.inventory

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        journal = self.journal
        await journal.open()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(journal.close)
            stack.callback(self.dispatcher.analyst.close)
            stack.push_async_callback(self._exchange_experience)
            stack.push_async_callback(self._tasks.close)
            resume = await journal.run(self._load)
            await self._exchange_experience()
            await stack.enter_async_context(self.fleet.running(resume) if self.fleet else self._alone(resume))
            for work in (
                keep_expiring(self.catalog, self.dispatcher),
                self.keyring.run(),
                self._keep_exchanging(),
            ):
                self._tasks.spawn(work)
            self._tasks.spawn(self._settings.retention.run(journal, self.peers))
            yield

    @asynccontextmanager
    async def _alone(self, resume: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        await resume()
        try:
            for device in self.devices.values():
                device.drive()
            yield
        finally:
            await stop_all(self.devices.values())

    def _load(self, database: Database) -> Callable[[], Awaitable[None]]:
        """Reads the store as it is at one moment, and gives a function that takes up the work from there."""
        with database.snapshot():
            position, recovered = Position.newest(database), recover(database, self.inventory)
            networks, pauses, known = (
                self.networks.read(database),
                Pauses.read(database),
                tokens.stored(database),
            )

        async def resume() -> None:
            self.journal.position = position
            self.networks.take(networks)
            self.pauses.take(pauses)
            self.keyring.take(known)
            recovered.resume(self.catalog, self.devices, self.dispatcher)
            self._inherit()
            with suppress(StoreError):
                await self.journal.commit(recovered.closing())
            await expire(self.catalog, self.dispatcher)

        return resume

    def _inherit(self) -> None:
        """Whatever an instance that has gone, or has reloaded its inventory, has left undone."""
        self._rollbacks.inherit()
        self.dispatcher.strays.settle()

    def reload_soon(self, actor: str | None = None) -> None:
        """For a signal, or another instance's reload, neither of which can be given an answer."""

        async def reload() -> None:
            try:
                await self.reloader.reload(actor)
            except (InputError, ServiceError) as error:
                log.error("the inventory was not reloaded: %s", error)

        self._tasks.spawn(reload())

    async def _exchange_experience(self) -> None:
        await experience.exchange(self.journal, {n: device.experience for n, device in self.devices.items()})

    async def _keep_exchanging(self) -> None:
        while True:
            await asyncio.sleep(experience.SAVE_SECONDS)
            await self._exchange_experience()

    def device(self, name: str) -> ManagedDevice:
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
                for _ in range(_MOST_TRIES - 1):
                    with suppress(Outdated):
                        return await work()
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
        async with self.networks.steady(drafts) as (drafts, check_networks):
            extents = (
                await compute(_weight(drafts), partial(self._admit, drafts, sender)) if sender.limits else {}
            )
            with self.catalog.holdings.reserved(sender, extents) as check_caps:

                def check() -> None:
                    if not self.keyring.is_valid(sender):
                        raise Forbidden("the token has been revoked")
                    check_networks()
                    check_caps()

                reviews = await self._review(drafts)
                batch = self._batch(drafts, request, kind)
                if not request.dry_run:
                    deployments = await self.dispatcher.store(batch, reviews, request, check=check)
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
        inventory = self.inventory
        reviews = await compute(
            _weight(drafts), lambda: [Review.of(d, inventory, self.devices) for d in drafts]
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


def _weight(drafts: Sequence[Draft]) -> int:
    return sum(each.policy.weight for each in drafts if each.policy)
