"""Shared address groups. A change to one makes a new version of each policy that uses it."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json
from sqlalchemy import Executable, select

from agentsvc.access.roles import SERVICE
from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Undo
from agentsvc.dispatch import Dispatcher, Request, own_request
from agentsvc.drafts import AddressList, Draft, Shared
from agentsvc.errors import Conflict, NotFound, Outdated
from agentsvc.reports import Reply
from agentsvc.review import Review
from agentsvc.store import tables
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.pruning import NETWORK
from agentsvc.store.records import Batch, Document, Event
from agentsvc_drivers.threads import compute
from agentsvc_policies.address_text import AddressReader
from agentsvc_policies.addresses import EVERYTHING
from agentsvc_policies.errors import InputError, Problem, at, invalid, quoted
from agentsvc_policies.parsing import check_network_name

_LARGE = 50  # entries; a smaller group is edited by hand, and may well lose half of them


class Network(NamedTuple):
    name: str
    version: int
    changed_by: str
    changed_at: float
    digest: str


class Networks:
    def __init__(
        self,
        journal: Journal,
        catalog: Catalog,
        dispatcher: Dispatcher,
        review: Callable[[Sequence[Draft]], Awaitable[list[Review]]],
    ) -> None:
        self._journal, self._catalog, self._dispatcher, self._review = journal, catalog, dispatcher, review
        self._changing = asyncio.Lock()
        self.all: dict[str, Network] = {}
        self.lists: Shared = {}  # replaced, never edited, since threads read it

    def __getitem__(self, name: str) -> Network:
        if name not in self.all:
            raise NotFound(f"there is no network named {quoted(name)}")
        return self.all[name]

    def read(self, database: Database) -> dict[Network, AddressList]:
        """Safe to call in a thread."""
        known = {each.digest: each for each in self.lists.values()}
        return {
            each: known.get(each.digest)
            or AddressList(each.digest, json.loads(database.document(each.digest).body))
            for each in map(Network._make, database.rows(select(tables.networks)))
        }

    def take(self, stored: dict[Network, AddressList]) -> None:
        self.all = {network.name: network for network in stored}
        self.lists = {network.name: addresses for network, addresses in stored.items()}

    @asynccontextmanager
    async def steady(
        self, drafts: Sequence[Draft]
    ) -> AsyncIterator[tuple[Sequence[Draft], Callable[[], None]]]:
        """The drafts with the networks as they are, and a check that no other instance has changed those."""
        if not any(each.networks for each in drafts):
            yield drafts, lambda: None
            return

        def check() -> None:
            for name, digest in (pair for each in current for pair in each.networks.items()):
                if name not in self.all or self.all[name].digest != digest:
                    raise Outdated(f"the network {name} was changed meanwhile")

        async with self._changing:
            current = await asyncio.to_thread(lambda: [each.with_networks(self.lists) for each in drafts])
            yield current, check

    async def put(self, name: str, addresses: Sequence[str], request: Request, force: bool) -> list[Reply]:
        await compute(len(addresses), partial(_check, name, addresses))
        async with self._changing:
            earlier, check = self.lists.get(name), self._unchanged(name)
            request.condition.check(name, self.all[name].version if earlier else None)
            if earlier and not force and _LARGE <= len(earlier.addresses) > 2 * len(addresses):
                raise Conflict(
                    f"{name} would shrink from {len(earlier.addresses):,} entries to {len(addresses):,},"
                    " as a truncated feed would; if that is right, send it with ?force=true"
                )
            batch, reviews, network = await self._prepare(name, addresses, request)
            made = (
                []
                if request.dry_run
                else await self._store(batch, reviews, network, addresses, request, check)
            )
            if earlier:
                self._bind_fates(made, partial(self._restore, network, earlier.addresses))
        if not request.dry_run:
            return await self._dispatcher.replies(made, reviews, request)
        return await self._dispatcher.previews(batch, reviews)

    async def delete(self, name: str, request: Request) -> None:
        async with self._changing:
            request.condition.check(name, self[name].version)
            if users := self.users(name):
                raise Conflict(f"{name} is used by {', '.join(user.policy.name for user in users[:10])}")
            event = Event("network", request.sender.name, detail={"name": name, "entries": 0})
            batch = Batch(statements=[_removal(name)], events=[event])
            await self._journal.append(batch, lambda _: self._forget(name), self._unchanged(name))

    def users(self, name: str) -> list[Active]:
        return [active for networks, active in self._catalog.sharing.values() if name in networks]

    def _unchanged(self, name: str) -> Callable[[], None]:
        """A check that the network, and the policies that use it, are as they are now."""
        network, users = self.all.get(name), {user.version for user in self.users(name)}

        def check() -> None:
            if self.all.get(name) != network or any(user.version not in users for user in self.users(name)):
                raise Outdated(f"the network {name}, or a policy that uses it, was changed meanwhile")

        return check

    def _forget(self, name: str) -> None:
        del self.all[name]
        self.lists = {key: value for key, value in self.lists.items() if key != name}

    async def _prepare(
        self, name: str, addresses: Sequence[str], request: Request
    ) -> tuple[Batch, list[Review], Network]:
        body, actor, earlier = to_json(addresses), request.sender.name, self.all.get(name)
        document = Document(NETWORK + hashlib.sha256(body).hexdigest(), body)
        if earlier and earlier.digest == document.digest:
            return Batch(), [], earlier
        lists = {**self.lists, name: AddressList(document.digest, addresses)}
        changes, reviews = [], []
        for version, policy, _ in self.users(name):
            confirm_by = (await self._dispatcher.report(version.deployment)).confirm_by
            if confirm_by and request.sender is not SERVICE:
                raise Conflict(f"{policy.name} uses {name}, and its last change has yet to be confirmed")
            written = await self._journal.run(partial(Database.document, digest=version.digest or ""))
            stale = Draft(policy.name, policy, written, json.loads(version.networks or "{}"))
            try:
                [review] = await self._review([await asyncio.to_thread(stale.with_networks, lists)])
            except InputError as error:
                raise InputError(Problem(f"the policy {policy.name} could not use it: {error}")) from None
            kept = {"expires_at": version.expires_at, "only_after": version.number}
            kept["confirm_by"] = confirm_by.timestamp() if confirm_by else None
            changes.append(review.draft.change("redeploy", actor, version.owner, **kept))
            reviews.append(review)
        network = Network(name, earlier.version + 1 if earlier else 1, actor, time.time(), document.digest)
        detail = {"name": name, "version": network.version, "entries": len(addresses)}
        batch = Batch(
            changes,
            documents=[document],
            statements=[_removal(name), tables.networks.insert().values(network._asdict())],
            events=[Event("network", actor, detail=detail)],
        )
        return batch, reviews, network

    async def _store(
        self,
        batch: Batch,
        reviews: list[Review],
        network: Network,
        addresses: Sequence[str],
        request: Request,
        check: Callable[[], None],
    ) -> list[Deployment | None]:
        return await self._dispatcher.store(
            batch, reviews, request, partial(self._follow, network, addresses), check
        )

    def _follow(self, network: Network, addresses: Sequence[str]) -> None:
        self.all[network.name] = network
        self.lists = {**self.lists, network.name: AddressList(network.digest, addresses)}

    @staticmethod
    def _bind_fates(made: list[Deployment | None], restore: Callable[[], Awaitable[bool]]) -> None:
        """If one must be rolled back, the network is."""
        deployments = list(filter(None, made))
        for deployment in deployments:
            deployment.undo = Undo(deployments, restore)

    async def _restore(self, failed: Network, addresses: Sequence[str]) -> bool:
        async with self._changing:
            if self.all.get(failed.name) != failed:
                return False
            check = self._unchanged(failed.name)
            batch, reviews, network = await self._prepare(failed.name, addresses, own_request())
            await self._store(batch, reviews, network, addresses, own_request(), check)
        return True


def _removal(name: str) -> Executable:
    return tables.networks.delete().where(tables.networks.c.name == name)


def _check(name: str, addresses: Sequence[str]) -> None:
    with at("name"):
        check_network_name(name)
    with at("addresses"):
        for family, parts in AddressReader().read(addresses).items():
            if parts[0] == EVERYTHING[family]:
                raise invalid(
                    f"a shared network cannot hold every IPv{family} address; write `any` in the rule"
                )
