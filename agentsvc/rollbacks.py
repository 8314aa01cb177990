"""Taking back a version that a device refused, that broke a guard, or that nobody confirmed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from agentsvc import history
from agentsvc.deployments import Deployment, Undo
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import Draft, stored_draft
from agentsvc.errors import Conflict, StoreError
from agentsvc.networks import Networks
from agentsvc.reports import Status
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.records import SELF, Version
from agentsvc_policies.errors import InputError

log = logging.getLogger(__name__)


class Rollbacks:
    """A rollback is one more write, made only if the failed version is still the newest."""

    def __init__(
        self,
        journal: Journal,
        dispatcher: Dispatcher,
        networks: Networks,
        spawn: Callable[[Awaitable[None]], None],
    ) -> None:
        self._journal, self._dispatcher, self._networks, self._spawn = journal, dispatcher, networks, spawn
        self._open: dict[str, list[Deployment]] = {}  # by policy

    def follow(self, deployment: Deployment) -> None:
        if deployment.may_roll_back and deployment.status == "partial":
            refusing = next(result for result in deployment.results.values() if result.status == "failed")
            deployment.reason = f"{refusing.device} refused it"
        if deployment.reason and deployment.outcome is None:
            self._begin(deployment)
        # A rollback is over when a later version, normally its own, holds wherever it is taken.
        is_over = all(result.status in ("enforced", "failed") for result in deployment.results.values())
        for failed in list(self._open.get(deployment.version.policy, ())):
            if failed.version.number < deployment.version.number and is_over:
                for result in failed.results.values():
                    result.status = "failed" if result.status == "failed" else "rolled_back"
                refused = any(result.status == "failed" for result in failed.results.values())
                self._end(failed, "failed" if refused else "rolled_back")

    def _begin(self, failed: Deployment) -> None:
        undo = failed.undo or Undo([failed], partial(self._restore, failed))
        for each in undo.deployments:
            each.may_roll_back, each.outcome, each.reason = False, "rolling_back", failed.reason
            self._open.setdefault(each.version.policy, []).append(each)
        self._spawn(self._store(undo))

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
            for each in undo.deployments:
                self._end(each, outcome)
            return

    async def _restore(self, failed: Deployment) -> bool:
        await self._journal.flush()
        version = failed.version
        good, draft = await self._journal.run(partial(_last_good, version, failed.tripped))
        kept = {"expires_at": good.expires_at if draft.policy else None, "only_after": version.number}

        async def store(draft: Draft) -> bool:
            change = draft.change("rollback", SELF, good.owner, **kept)
            return bool((await self._dispatcher.store_own([(change, draft)]))[0])

        if (
            good.digest == version.digest
        ):  # only a network differs, and a restart has kept us from restoring it
            return await store(draft)
        try:
            async with self._networks.steady([draft]) as [current]:
                return await store(current)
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


def _last_good(failed: Version, tripped: set[str], database: Database) -> tuple[Version, Draft]:
    good = history.last_good(database, failed, tripped)
    if good is None or (good.expires_at is not None and good.expires_at <= time.time()):
        return failed, Draft(failed.policy)
    return good, stored_draft(database, good)
