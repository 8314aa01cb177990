"""What one device should enforce: its policies, carved for it, below its exemptions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from agentsvc_drivers.device import is_address
from agentsvc_drivers.driver import Driver, Facts
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies import composition
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.composition import EXEMPT, Connection
from agentsvc_policies.errors import invalid
from agentsvc_policies.model import Policy
from agentsvc_policies.protection import ALWAYS_PROTECTED, carve

NOTHING_LEFT = "nothing is left to block; a policy with `protect: false` may cover protected addresses"


class Wanted:
    def __init__(self, name: str, inventory: Inventory) -> None:
        self._inventory = inventory
        self._device = inventory.devices[name]
        self._protected = parse_addresses([*ALWAYS_PROTECTED, *inventory.protected])
        self.facts: Facts | None = None
        self.policies: dict[str, Policy] = {}  # the versions that the device has taken
        self.staged: dict[str, Policy] = {}  # the same, and any that are on their way

    def review(self, policy: Policy) -> tuple[Policy, list[str]]:
        """The policy as this device would hold it, with notes. Raises InputError if it cannot."""
        PLATFORMS[self._device.platform].check_policy(policy, self._device)
        if self.facts and policy.direction != "both":
            for interface in self._device.interfaces.outside:
                if interface not in self.facts.interfaces:
                    cause = f"there is no interface {interface}, which the inventory lists as outside"
                    raise invalid(cause, "direction")
        carved, spared = carve(policy, self._protected)
        more = ", and more" if len(spared) > 10 else ""
        return carved, [f"left out protected addresses: {', '.join(spared[:10])}{more}"] if spared else []

    def stage(self, driver: Driver[Any], name: str, policy: Policy | None) -> None:
        if policy:
            self.staged[name] = policy
        else:
            self.staged.pop(name, None)
        driver.put(name, policy and carve(policy, self._protected)[0])

    def restore(self, driver: Driver[Any], name: str) -> None:
        """Stage the accepted version again."""
        self.stage(driver, name, self.policies.get(name))

    def learn(self, driver: Driver[Any], facts: Facts) -> None:
        """Stage whatever the device's addresses, or our connection to it, now make different."""
        before, self.facts = self._protected, facts
        self._protected = parse_addresses([*ALWAYS_PROTECTED, *self._inventory.protected, *facts.addresses])
        if not self.staged:
            for name in list(self.policies):
                self.restore(driver, name)
        elif self._protected != before:
            for name, policy in list(self.staged.items()):
                if carve(policy, before)[0] != carve(policy, self._protected)[0]:
                    self.stage(driver, name, policy)
        self.stage(driver, EXEMPT, composition.exemptions(self._connections(facts)))

    def as_held(self) -> Iterator[Policy]:
        """The exemptions and the policies that the device has taken, carved. Safe to read in a thread."""
        policies = [*filter(None, [self.staged.get(EXEMPT)]), *self.policies.values()]
        return (carve(policy, self._protected)[0] for policy in policies)

    def weight(self, name: str) -> int:
        return self.staged[name].weight if name in self.staged else 0

    def _connections(self, facts: Facts) -> Iterator[Connection]:
        """Ours to this device, as it sees it, and ours to every device, since they may cross this one."""
        servers: defaultdict[int, set[str]] = defaultdict(set)
        if facts.connection:
            servers[facts.connection.port].update(facts.connection.servers)
        for device in self._inventory.devices.values():
            if device.host and is_address(device.host):
                servers[device.port or 22].add(device.host)
        clients = facts.connection.clients if facts.connection else facts.addresses
        return (Connection(clients, sorted(hosts), port) for port, hosts in sorted(servers.items()))
