"""Bringing memory up to date with what other instances have stored."""

from collections.abc import Callable
from dataclasses import dataclass

from agentsvc.access import tokens
from agentsvc.access.keyring import Keyring
from agentsvc.confirmations import Confirmations
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import stored_draft
from agentsvc.networks import Networks
from agentsvc.pauses import Pauses
from agentsvc.store.database import Database
from agentsvc.store.news import News


@dataclass
class Following:
    dispatcher: Dispatcher
    networks: Networks
    pauses: Pauses
    keyring: Keyring
    confirmations: Confirmations
    reload: Callable[[], object]

    def digest(self, database: Database, news: News) -> Callable[[], None]:
        """The reading happens in the store's thread. The function that it gives runs on the event loop."""
        kinds = {event.kind for event in news.events}
        policies = [stored_draft(database, each.version, each.body).policy for each in news.versions]
        to_undo = {
            row.id: version
            for row in news.results
            if row.reason and row.status not in ("failed", "rolled_back")
            for version in database.versions(row.policy, row.version + 1, 1)
        }
        networks = self.networks.read(database) if "network" in kinds else None
        pauses = self.pauses.read(database) if kinds & {"pause", "resume", "release"} else None
        known = tokens.stored(database) if kinds & {"token", "revoke"} else None

        def follow() -> None:
            if networks is not None:
                self.networks.take(networks)
            if pauses is not None:
                self.pauses.take(pauses)
            if known is not None:
                self.keyring.take(known)
            for each, policy in zip(news.versions, policies, strict=True):
                self.dispatcher.follow(each, policy)
            for event in news.events:
                if event.kind == "confirm" and event.detail:
                    self.confirmations.confirmed(event.detail["deployment"])
            for row in news.results:
                self.dispatcher.merge(row, to_undo.get(row.id))
            if "inventory" in kinds:
                self.reload()

        return follow
