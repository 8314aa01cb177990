"""Taking back a version that a device refused, that broke a guard, or that nobody confirmed."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from agentsvc import history
from agentsvc.deployments import Deployment, Undo
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import Draft, stored_draft
from agentsvc.errors import Conflict, StoreError
from agentsvc.networks import Networks
from agentsvc.peers import Peers
from agentsvc.reports import Status
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.records import SELF, Version
from agentsvc.tasks import Tasks
from agentsvc_policies.errors import InputError

log = logging.getLogger(__name__)


class Rollbacks:
    """A rollback is one more write, made only if the failed version is still the newest."""

    def __init__(
        self, journal: Journal, peers: Peers, dispatcher: Dispatcher, networks: Networks, tasks: Tasks
    ) -> None:
        self._journal, self._peers, self._tasks = journal, peers, tasks
        self._dispatcher, self._networks = dispatcher, networks
        self._open: dict[str, list[Deployment]] = {}  # by policy
        self._of_others: set[Deployment] = set()

    def inherit(self) -> None:
        """Take up the rollbacks of an instance that has gone."""
        for deployment in [d for d in self._of_others if self._peers.is_in_charge(d.origin)]:
            deployment.updated()

    def follow(self, deployment: Deployment) -> None:
        if deployment.may_roll_back and deployment.status == "partial":
            refusing = next(result for result in deployment.results.values() if result.status == "failed")
            deployment.reason = f"{refusing.device} refused it"
        self._of_others.discard(deployment)
        if deployment.reason and deployment.outcome in (None, "rolling_back"):
            if not self._peers.is_in_charge(deployment.origin):
                self._of_others.add(deployment)
            elif deployment not in self._open.get(deployment.version.policy, ()):
                self._begin(deployment)
        # A rollback is over when a later version, normally its own, holds wherever it is taken.
        for failed in list(self._open.get(deployment.version.policy, ())):
            is_over = all(result.status in ("enforced", "failed") for result in deployment.results.values())
            if failed.version.number < deployment.version.number and is_over:
                self._end(failed, _taken_back(failed))

    def _begin(self, failed: Deployment) -> None:
        undo = failed.undo or Undo([failed], partial(self._restore, failed))
        for each in undo.deployments:
            each.may_roll_back, each.outcome, each.reason = False, "rolling_back", failed.reason
            self._open.setdefault(each.version.policy, []).append(each)
        self._tasks.spawn(self._store(undo))

    async def _store(self, undo: Undo) -> None:
        outcome: Status = "superseded"
        while True:
            try:
                if await undo.restore():
                    return
            except StoreError:
                await asyncio.sleep(1)
                continue
            except (InputError, Conflict) as error:
                log.error("cannot roll back %s: %s", undo.deployments[0].version.policy, error)
                outcome = "partial"
            for each in undo.deployments:  # an instance that has gone may have stored the rollback
                is_done = outcome == "superseded" and each.origin != self._peers.id
                self._end(each, _taken_back(each) if is_done else outcome)
            return

    async def _restore(self, failed: Deployment) -> bool:
        await self._journal.flush()
        version = failed.version
        good, draft = await self._journal.run(partial(_last_good, version, failed.tripped))
        kept = {"expires_at": good.expires_at if draft.policy else None, "only_after": version.number}

        async def store(draft: Draft, check: Callable[[], None] = lambda: None) -> bool:
            change = draft.change("rollback", SELF, good.owner, **kept)
            return bool((await self._dispatcher.store_own([(change, draft)], check))[0])

        if (
            good.digest == version.digest
        ):  # only a network differs, and a restart has kept us from restoring it
            return await store(draft)
        try:
            async with self._networks.steady([draft]) as ([current], check):
                return await store(current, check)
        except InputError:  # a network that it used has gone since, or no longer suits it
            return await store(draft)

    def _end(self, failed: Deployment, outcome: Status) -> None:
        if failed in (waiting := self._open.get(failed.version.policy, [])):
            waiting.remove(failed)
            if not waiting:
                del self._open[failed.version.policy]
            failed.outcome = outcome
            failed.awaited.clear()
            failed.updated()


def _taken_back(failed: Deployment) -> Status:
    for result in failed.results.values():
        result.status = "failed" if result.status == "failed" else "rolled_back"
    return "failed" if any(result.status == "failed" for result in failed.results.values()) else "rolled_back"


def _last_good(failed: Version, tripped: set[str], database: Database) -> tuple[Version, Draft]:
    good = history.last_good(database, failed, tripped)
    if good is None or (good.expires_at is not None and good.expires_at <= time.time()):
        return failed, Draft(failed.policy)
    return good, stored_draft(database, good)
