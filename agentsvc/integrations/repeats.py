"""What keeps a detector that repeats itself from costing anything."""

import asyncio
import math
import time
from weakref import WeakValueDictionary

from agentsvc.access.roles import Sender
from agentsvc.catalog import Active
from agentsvc.service import Service
from agentsvc.store.records import Condition, Event
from agentsvc_policies.model import Policy

_RENEW_SECONDS = 60
_WAY_SECONDS = 0.015  # about as long as a block takes to store, or to push
_QUIET_SECONDS = 60
_MOST_REFUSALS = 100  # of one sender in that time


class Repeats:
    def __init__(self, service: Service) -> None:
        self._journal = service.journal
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refused: dict[str, set[str]] = {}
        self._forget_at = self._way_until = 0.0
        service.dispatcher.watchers.append(lambda each: self.make_way() if each.is_new else None)

    def turn(self, policy: str) -> asyncio.Lock:
        """Messages about one policy take turns, so that each sees what the one before it stored."""
        return self._turns.setdefault(policy, asyncio.Lock())

    def make_way(self) -> None:
        """A change is on its way, and each of its steps would queue behind a storm's requests."""
        self._way_until = time.monotonic() + _WAY_SECONDS

    async def give_way(self) -> None:
        """Hold back the reply to a repeat, and so its sender's next, while a change is on its way."""
        for _ in range(2):
            if (seconds := self._way_until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)

    def refused(self, sender: Sender, request: str, cause: str) -> None:
        """Few detectors read a reply, so a refusal goes in the log: once a minute, however often it comes."""
        if time.monotonic() > self._forget_at:
            self._refused, self._forget_at = {}, time.monotonic() + _QUIET_SECONDS
        said = self._refused.setdefault(sender.name, set())
        if len(said) < _MOST_REFUSALS and (key := f"{request} {cause}") not in said:
            said.add(key)
            self._journal.note(Event("denied", sender.name, detail={"request": request, "cause": cause}))


def is_same(active: Active, policy: Policy, sender: Sender) -> bool:
    """Whether the sender holds this policy already, for whatever time."""
    return active.version.owner == sender.name and all(
        getattr(active.policy, field) == getattr(policy, field)
        for field in ("rules", "targets", "direction", "priority", "protect")
    )


def unchanged(active: Active | None) -> Condition:
    """That the store has the version that memory had."""
    return Condition(if_match=[str(active.version.number)]) if active else Condition(if_none_match=["*"])


def seconds_left(active: Active) -> float:
    return (active.version.expires_at or math.inf) - time.time()


def outlasts(active: Active, ttl: float | None) -> bool:
    """Whether a renewal would add too little to be worth a version."""
    return seconds_left(active) >= (ttl - min(ttl / 10, _RENEW_SECONDS) if ttl else math.inf)
