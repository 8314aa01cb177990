"""Keeping the store from growing without end."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from agentsvc.errors import StoreError
from agentsvc.peers import Peers
from agentsvc.store import pruning
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal

_DAY = 86400
_KEY_SECONDS = _DAY
_LONGEST_PAUSE_SECONDS = 3600
_REST_SECONDS = 0.02  # between two steps

log = logging.getLogger(__name__)


@dataclass
class Retention:
    history: float = 30 * _DAY
    audit: float = 90 * _DAY

    async def run(self, journal: Journal, peers: Peers) -> None:
        while True:
            try:
                steps = await journal.run(self._steps) if peers.is_senior else iter(())
                while await journal.run(lambda _: next(steps, False)) is None:  # noqa: B023
                    await asyncio.sleep(_REST_SECONDS)
            except StoreError as error:
                log.error("cannot forget old history: %s", error)
            await asyncio.sleep(min(self.history, self.audit, _LONGEST_PAUSE_SECONDS))

    def _steps(self, database: Database) -> Iterator[None]:
        now = time.time()
        yield from pruning.prune_requests(database, now - min(self.history, _KEY_SECONDS))
        yield from pruning.prune_history(database, now - self.history)
        yield from pruning.prune_log(database, now - self.audit)
