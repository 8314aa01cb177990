"""Taking back a version that a device refused."""

import logging
import time
from collections.abc import Awaitable, Callable

from agentsvc import history
from agentsvc.deployments import Deployment
from agentsvc.drafts import Draft, stored_draft
from agentsvc.errors import StoreError
from agentsvc.reports import Status
from agentsvc.store.database import SELF, Change, Database
from agentsvc.store.journal import Journal

Write = Callable[[list[tuple[Change, Draft]]], Awaitable[list[Deployment | None]]]

log = logging.getLogger(__name__)


class Rollbacks:
    """A rollback is one more write, made only if the failed version is still the newest."""

    def __init__(self, journal: Journal, write: Write) -> None:
        self._journal, self._write = journal, write
        self._open: dict[str, list[Deployment]] = {}  # by policy

    def begin(self, failed: Deployment) -> Awaitable[None]:
        failed.may_roll_back, failed.outcome = False, "rolling_back"
        self._open.setdefault(failed.version.policy, []).append(failed)
        return self._store(failed)

    def follow(self, later: Deployment) -> None:
        """A rollback is over when a later version, normally its own, holds everywhere."""
        for failed in list(self._open.get(later.version.policy, ())):
            if failed.version.number < later.version.number and later.status == "enforced":
                for result in failed.results.values():
                    result.status = "failed" if result.status == "failed" else "rolled_back"
                self._end(failed, "failed")

    async def _store(self, failed: Deployment) -> None:
        version = failed.version
        refusing = [name for name, result in failed.results.items() if result.status == "failed"]

        def find(database: Database) -> tuple[Change, Draft]:
            change = Change("rollback", SELF, version.policy, version.owner, only_after=version.number)
            good = history.last_good(database, version, refusing)
            if good is None or (good.expires_at is not None and good.expires_at <= time.time()):
                return change, Draft(version.policy)
            draft = stored_draft(database, good)
            return change._replace(
                owner=good.owner, document=draft.document, expires_at=good.expires_at
            ), draft

        try:
            await self._journal.flush()
            if not (await self._write([await self._journal.run(find)]))[0]:
                self._end(failed, "superseded")
        except StoreError as error:
            log.error("cannot roll back %s: %s", version.policy, error)
            self._end(failed, None)

    def _end(self, failed: Deployment, outcome: Status | None) -> None:
        if failed in (waiting := self._open.get(failed.version.policy, [])):
            waiting.remove(failed)
            if not waiting:
                del self._open[failed.version.policy]
            failed.outcome = outcome
            failed.awaited.clear()
            failed.updated()
