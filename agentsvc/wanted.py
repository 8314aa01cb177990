"""What one device should enforce: its policies, carved for it, below its exemptions."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address
from typing import Any, NamedTuple

from agentsvc_drivers.device import is_address
from agentsvc_drivers.driver import Driver, Facts
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies import composition
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.composition import EXEMPT, Connection
from agentsvc_policies.errors import invalid
from agentsvc_policies.model import Match, Policy
from agentsvc_policies.protection import ALWAYS_PROTECTED, carve

NOTHING_LEFT = "nothing is left to block; a policy with `protect: false` may cover protected addresses"


class Taken(NamedTuple):
    """A version that a device has taken. It keeps that until it takes another."""

    policy: Policy
    expires_at: float | None


class Others(NamedTuple):
    """What must stay open for every instance that shares the store."""

    clients: frozenset[str] = frozenset()
    databases: frozenset[tuple[str, int]] = frozenset()


class Wanted:
    def __init__(self, name: str, inventory: Inventory) -> None:
        self._name, self.inventory, self.device = name, inventory, inventory.devices[name]
        self._protected = parse_addresses([*ALWAYS_PROTECTED, *inventory.protected])
        self._staged: dict[str, Policy] = {}  # in the driver: what is taken, and what is on its way
        self._staged_for: object = None
        self._seen_interfaces: set[str] = set()
        self.facts: Facts | None = None
        self.others = Others()
        self.taken: dict[str, Taken] = {}

    def renewed(self, inventory: Inventory | None = None) -> "Wanted":
        """The same, with nothing staged."""
        fresh = Wanted(self._name, inventory or self.inventory)
        fresh.others, fresh.taken = self.others, self.taken.copy()
        if self.facts and fresh.device == self.device:
            fresh._seen_interfaces = self._seen_interfaces
            fresh.know(self.facts)
        return fresh

    def review(self, policy: Policy) -> tuple[Policy, list[str]]:
        """The policy as this device would hold it, with notes. Raises InputError if it cannot."""
        PLATFORMS[self.device.platform].check_policy(policy, self.device, self.facts)
        if policy.direction != "both" and (cause := self._never_seen()):
            raise invalid(cause, "direction")
        carved, spared = carve(policy, self._protected)
        more = ", and more" if len(spared) > 10 else ""
        return carved, [f"left out protected addresses: {', '.join(spared[:10])}{more}"] if spared else []

    def unknown_interface(self) -> str | None:
        """A mistyped interface would turn an inbound policy into one that matches nothing."""
        cause = self._never_seen()
        return cause if cause and any(t.policy.direction != "both" for t in self.taken.values()) else None

    def stage(self, driver: Driver[Any], name: str, policy: Policy | None) -> None:
        if policy:
            self._staged[name] = policy
        else:
            self._staged.pop(name, None)
        driver.put(name, policy and self.carved(policy))

    def restore(self, driver: Driver[Any], name: str) -> None:
        """Stage the version that the device has taken."""
        self.stage(driver, name, self.taken[name].policy if name in self.taken else None)

    def drop_expired(self, driver: Driver[Any], names: Iterable[str]) -> bool:
        """A device that refuses a newer version keeps the older one only until that would have expired."""
        expiries = {name: self.taken[name].expires_at for name in names if name in self.taken}
        overdue = [name for name, expiry in expiries.items() if expiry and expiry <= time.time()]
        for name in overdue:
            del self.taken[name]
            self.restore(driver, name)
        return bool(overdue)

    def is_staged_for(self, facts: Facts) -> bool:
        return bool(self._staged) and (facts, self.others, self.inventory) == self._staged_for

    def forget_staged(self) -> None:
        self._staged = {}

    def know(self, facts: Facts) -> None:
        self._seen_interfaces |= facts.interfaces
        self.facts = facts
        self._protected = parse_addresses([*ALWAYS_PROTECTED, *self.inventory.protected, *facts.addresses])

    def learn(self, driver: Driver[Any], facts: Facts) -> None:
        """Stage whatever the device's addresses, or the connections to it, now make different."""
        before, self._staged_for = self._protected, (facts, self.others, self.inventory)
        self.know(facts)
        if not self._staged:
            for name in list(self.taken):
                self.restore(driver, name)
        elif self._protected != before:
            for name, policy in list(self._staged.items()):
                if carve(policy, before)[0] != carve(policy, self._protected)[0]:
                    self.stage(driver, name, policy)
        self.stage(driver, EXEMPT, composition.exemptions(self._connections(facts)))

    def as_held(self, matches: Sequence[Match]) -> Iterator[Policy]:
        """What it holds that those packets may meet, exemptions included. Safe to read in a thread."""
        taken, facts = list(self.taken.values()), self.facts

        def held() -> Iterator[Policy]:
            yield from map(self.carved, composition.near((each.policy for each in taken), matches))
            if facts:
                yield composition.exemptions(self._connections(facts))

        return held()

    def carved(self, policy: Policy) -> Policy:
        return carve(policy, self._protected)[0]

    def weight(self, name: str) -> int:
        return self._staged[name].weight if name in self._staged else 0

    def _never_seen(self) -> str | None:
        missing = [name for name in self.device.interfaces.outside if name not in self._seen_interfaces]
        return (
            f"there is no interface {missing[0]}, which the inventory lists as outside"
            if self.facts and missing
            else None
        )

    def _connections(self, facts: Facts) -> Iterator[Connection]:
        """Ours to this device, as it sees it, and to every device and the store, which may cross this one."""
        servers: defaultdict[int, set[str]] = defaultdict(set)
        if facts.connection:
            servers[facts.connection.port].update(facts.connection.servers)
        for device in self.inventory.devices.values():
            if device.host and is_address(device.host):
                servers[device.login_port].add(device.host)
        for address, port in self.others.databases:
            if not ip_address(address).is_loopback:
                servers[port].add(address)
        clients = sorted(
            {*(facts.connection.clients if facts.connection else facts.addresses), *self.others.clients}
        )
        return (Connection(clients, sorted(hosts), port) for port, hosts in sorted(servers.items()))
