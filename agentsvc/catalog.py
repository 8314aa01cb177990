"""The active policies, in memory. It follows the store."""

import asyncio
import heapq
import json
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from agentsvc.access.agents import Holdings
from agentsvc.errors import NotFound
from agentsvc.reports import PolicySummary
from agentsvc.store.records import Version
from agentsvc_policies import composition, extent
from agentsvc_policies.errors import quoted
from agentsvc_policies.model import Policy

_LONGEST_WAIT_SECONDS = 5.0


class Active(NamedTuple):
    version: Version
    policy: Policy
    devices: tuple[str, ...]

    def summary(self) -> PolicySummary:
        version, policy = self.version, self.policy
        return PolicySummary.model_validate(
            version._asdict()
            | {"name": policy.name, "version": version.number, "devices": self.devices}
            | {"priority": policy.priority, "direction": policy.direction, "is_block": policy.is_block}
        )


class Catalog:
    def __init__(self) -> None:
        self.active: dict[str, Active] = {}
        self.sharing: dict[str, tuple[set[str], Active]] = {}  # policies, with the shared networks they use
        self.holdings = Holdings()
        self._permitting: dict[str, Active] = {}
        self._expiries: list[tuple[float, str, str]] = []
        self._sooner = asyncio.Event()

    def __getitem__(self, name: str) -> Active:
        if name not in self.active:
            raise NotFound(f"there is no active policy named {quoted(name)}")
        return self.active[name]

    def put(self, name: str, active: Active | None) -> None:
        self.active.pop(name, None)
        self._permitting.pop(name, None)
        self.sharing.pop(name, None)
        self.holdings.put(name, "", None)
        if active:
            self.active[name] = active
            if active.version.networks:
                self.sharing[name] = set(json.loads(active.version.networks)), active
            if active.version.strict:
                self.holdings.put(name, active.version.owner, extent.measure(active.policy))
            if not active.policy.is_block:
                self._permitting[name] = active
            self.watch_expiry(active.version)

    def shadowing(self, block: Policy, devices: Collection[str]) -> list[str]:
        return sorted(
            name
            for name, other in self._permitting.items()
            if name != block.name
            and any(device in devices for device in other.devices)
            and composition.shadows(other.policy, block)
        )

    def watch_expiry(self, version: Version) -> None:
        if version.expires_at is not None:
            entry = (version.expires_at, version.policy, version.deployment)
            heapq.heappush(self._expiries, entry)
            if self._expiries[0] is entry:
                self._sooner.set()
            if len(self._expiries) > 2 * len(self.active) + 1000:  # renewals leave old entries behind
                self._expiries = sorted(filter(self._current, self._expiries))

    def expired(self) -> list[Version]:
        """The versions whose time is up. Each is returned once."""
        due = []
        while self._expiries and self._expiries[0][0] <= time.time():
            due.append(heapq.heappop(self._expiries))
        return [self.active[entry[1]].version for entry in due if self._current(entry)]

    async def next_expiry(self) -> None:
        """Wait until something may have expired. Short waits follow a clock that is set forward."""
        self._sooner.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(
                min(self._expiries[0][0] - time.time(), _LONGEST_WAIT_SECONDS) if self._expiries else None
            ):
                await self._sooner.wait()

    def _current(self, entry: tuple[float, str, str]) -> bool:
        return entry[1] in self.active and self.active[entry[1]].version.deployment == entry[2]
