"""How much a policy comes to, and how far that may go."""

from dataclasses import dataclass
from typing import NamedTuple

from agentsvc_policies import ranges, tcp_flags
from agentsvc_policies.addresses import BITS, Family, Masked, Part
from agentsvc_policies.model import Match, Policy

MAX_PORT_PAIRS = 65_536  # in one rule
MAX_MATCHES = 1_000_000
MAX_SERVICES = 1_000_000


class Extent(NamedTuple):
    entries: int = 0  # in a plain list: one for each source prefix, destination prefix and service
    ipv4: int = 0  # how many source addresses it names
    ipv6: int = 0

    def plus(self, other: "Extent", times: int = 1) -> "Extent":
        return Extent(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


def measure(policy: Policy) -> Extent:
    entries, space = 0, {4: 0, 6: 0}
    for rule in policy.rules:
        match = rule.match
        entries += prefix_count(match.source) * prefix_count(match.destination) * _port_pairs(match)
        if rule.subject == "source" and match.source:
            space[rule.family] += _address_count(rule.family, match.source)
    return Extent(entries, space[4], space[6])


def prefix_count(part: Part | None) -> int:
    return 1 if part is None or isinstance(part, Masked) else ranges.block_count(part)


@dataclass(slots=True)
class Budget:
    """Stops the reading of a short document that would multiply without bound."""

    matches: int = 0
    services: int = 0

    def spend_matches(self, addresses: int, transport: Match) -> None:
        if (pairs := _port_pairs(transport)) > MAX_PORT_PAIRS:
            raise ValueError(f"its ports, flags and interfaces come to more than {MAX_PORT_PAIRS:,} pairs")
        self.matches += addresses * pairs
        if self.matches > MAX_MATCHES:
            raise ValueError(f"with this rule, masks and services come to more than {MAX_MATCHES:,} matches")

    def spend_services(self, count: int) -> None:
        self.services += count
        if self.services > MAX_SERVICES:
            raise ValueError(f"a policy may use at most {MAX_SERVICES:,} services")


def _port_pairs(match: Match) -> int:
    services = sum(_range_count(service.ports) for service in match.services or ())
    pairs = (services or 1) * _range_count(match.source_ports)
    if match.flags and match.flags != tcp_flags.ESTABLISHED:
        pairs *= len(tcp_flags.tests(match.flags))
    for chosen in filter(None, (match.in_interfaces, match.out_interfaces)):
        pairs *= len(chosen.names)
    return pairs


def _address_count(family: Family, part: Part) -> int:
    return 1 << BITS[family] - part.mask.bit_count() if isinstance(part, Masked) else ranges.size(part)


def _range_count(ports: ranges.Ranges | None) -> int:
    return len(ports) // 2 if ports else 1
