"""What an agent may send, and how much it may hold."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from agentsvc.access.roles import Limits, Sender
from agentsvc.blocks import claim_owner
from agentsvc.errors import Forbidden
from agentsvc_drivers.inventory import Inventory
from agentsvc_policies import addresses
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.extent import Extent
from agentsvc_policies.model import DEFAULT_PRIORITY, Policy
from agentsvc_policies.schema import PolicyDocument


def fill_in(document: PolicyDocument, limits: Limits) -> None:
    document.setdefault("ttl", min(limits.default_ttl, limits.max_ttl))
    if limits.targets:
        document.setdefault("targets", limits.targets)


def check_policy(policy: Policy, sender: Sender, inventory: Inventory) -> None:
    if sender.limits and (cause := next(_faults(policy, sender.name, sender.limits, inventory), None)):
        raise Forbidden(cause)


def _faults(policy: Policy, agent: str, limits: Limits, inventory: Inventory) -> Iterator[str]:
    if not policy.is_block:
        yield "rules: an agent may send only blocks: no permit, and a source or destination in every rule"
    if policy.priority != DEFAULT_PRIORITY:
        yield f"priority: an agent may use only the default, {DEFAULT_PRIORITY}"
    if not policy.protect:
        yield "protect: only an operator may block protected addresses"
    if policy.ttl is None or policy.ttl > limits.max_ttl:
        yield f"ttl: {agent} may block for at most {limits.max_ttl:,.0f} s"
    if claim_owner(policy.name) not in (None, agent):
        yield f"name: an agent's names may start with block: only as block:{agent}:"
    allowed = set(inventory.select(limits.targets))
    if beyond := [name for name in inventory.select(policy.targets) if name not in allowed]:
        yield f"targets: {agent} may not change {beyond[0]}, only {', '.join(limits.targets or ())}"
    for rule in policy.rules:
        if rule.subject == "destination" and (part := rule.match.destination):
            delegated = parse_addresses(limits.destinations).get(rule.family, ())
            for left in addresses.subtract(rule.family, [part], delegated):
                yield (
                    f"rules[{rule.written.start}].destination: a rule with no source needs"
                    f" {next(addresses.describe(rule.family, left))} delegated to {agent}"
                )


class Holdings:
    """What each agent's active policies come to, and those that are being stored."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, Extent] = defaultdict(Extent)
        self._policies: dict[str, tuple[str, Extent]] = {}

    def __getitem__(self, agent: str) -> Extent:
        return self._totals.get(agent, Extent())

    def put(self, name: str, owner: str, extent: Extent | None) -> None:
        if earlier := self._policies.pop(name, None):
            self._count(*earlier, -1)
        if extent:
            self._policies[name] = owner, extent
            self._count(owner, extent, 1)

    @contextmanager
    def reserved(self, sender: Sender, extents: Mapping[str, Extent]) -> Iterator[Callable[[], None]]:
        """Hold room while a change is stored, so that requests that come together cannot all have it.

        Gives a check that no other instance has used the room meanwhile.
        """
        growth = Extent()
        for name, extent in extents.items():
            owner, earlier = self._policies.get(name, (None, Extent()))
            growth = growth.plus(extent).plus(earlier, -(owner == sender.name))
        growth = Extent(*(max(0, figure) for figure in growth))

        def check() -> None:
            if sender.limits:
                _check_caps(sender.name, sender.limits, self[sender.name], growth)

        self._count(sender.name, growth, 1)
        try:
            check()
            yield check
        finally:
            self._count(sender.name, growth, -1)

    def _count(self, owner: str, extent: Extent, times: int) -> None:
        self._totals[owner] = self._totals[owner].plus(extent, times)


def _check_caps(agent: str, limits: Limits, total: Extent, growth: Extent) -> None:
    if growth.entries and total.entries > limits.max_entries:
        raise Forbidden(f"{agent} would hold {total.entries:,} entries, and may hold {limits.max_entries:,}")
    for family, bits, grows, held, length in (
        (4, 32, growth.ipv4, total.ipv4, limits.ipv4_space),
        (6, 128, growth.ipv6, total.ipv6, limits.ipv6_space),
    ):
        if grows and held > 1 << bits - length:
            raise Forbidden(
                f"{agent} would block more IPv{family} addresses in all than a /{length}, its cap"
            )
