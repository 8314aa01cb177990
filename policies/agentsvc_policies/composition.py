"""How the policies on one device act together."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentsvc_policies import tcp_flags
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import FAMILIES, Family, Masked
from agentsvc_policies.errors import invalid
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.model import Direction, Match, Path, Policy, Rule, State
from agentsvc_policies.services import TCP, WITH_TYPES, Service

EXEMPT = "(exempt)"  # no policy can have this name
_LO = Interfaces(("lo",))
LOOPBACK = Policy(  # what a device's hooks let pass before any rule
    EXEMPT,
    tuple(
        Rule("permit", family, match)
        for family in FAMILIES
        for match in (Match(in_interfaces=_LO), Match(out_interfaces=_LO))
    ),
    priority=1001,
)

Met = tuple[Policy, Rule]


class Connection(NamedTuple):
    """TCP connections that must survive every policy."""

    clients: Sequence[str]
    servers: Sequence[str]
    port: int


class Packet(NamedTuple):
    family: Family
    source: int
    destination: int
    protocol: int
    source_port: int = 0
    port: int = 0  # or the ICMP type
    direction: Direction = "inbound"
    flags: int = tcp_flags.BITS["syn"]
    state: State = "new"
    code: int = 0  # of ICMP
    in_interface: str = ""
    out_interface: str = ""
    path: Path | None = None  # None will do while no rule asks

    def going(self, direction: Direction) -> "Packet":
        return self if direction == "both" else self._replace(direction=direction)

    @property
    def detail(self) -> int:
        """What a service's `ports` are compared with."""
        return self.port * 256 + self.code if self.protocol in WITH_TYPES else self.port


def exemptions(connections: Iterable[Connection]) -> Policy:
    """Permits, above every policy, for both halves of each connection. They need no connection tracking."""
    rules: list[Rule] = []
    for connection in connections:
        clients, servers = parse_addresses(connection.clients), parse_addresses(connection.servers)
        port = (connection.port, connection.port + 1)
        for family in FAMILIES:
            if family in clients and family in servers:
                client, server = clients[family][0], servers[family][0]
                rules += (
                    Rule("permit", family, Match(client, server, (Service(TCP, port),))),
                    Rule(
                        "permit",
                        family,
                        Match(server, client, (Service(TCP, None),), port, tcp_flags.ESTABLISHED),
                    ),
                )
    return Policy(EXEMPT, tuple(rules), priority=1001)


def shadows(policy: Policy, block: Policy) -> bool:
    """Whether `policy` comes first and permits some packet that `block` is meant to stop."""
    return (
        policy.order < block.order
        and _directions_meet(policy.direction, block.direction)
        and any(
            permit.family == rule.family and permit.match.overlaps(rule.match, rule.family)
            for permit in policy.rules
            if permit.action == "permit"
            for rule in block.rules
        )
    )


def as_match(packet: Packet) -> Match:
    def just(value: int) -> tuple[int, int]:
        return value, value + 1

    return Match(
        just(packet.source),
        just(packet.destination),
        (Service(packet.protocol, just(packet.detail)),),
        just(packet.source_port),
        1 << packet.flags,
        (packet.state,),
        in_interfaces=Interfaces((packet.in_interface,)),
        out_interfaces=Interfaces((packet.out_interface,)),
        paths=packet.path and (packet.path,),
    )


def matches(rule: Rule, packet: Packet) -> bool:
    return rule.family == packet.family and rule.match.overlaps(as_match(packet), rule.family)


def trace(policies: Iterable[Policy], packet: Packet) -> list[Met]:
    """The rules that a packet meets: any limits on its way, then the rule that decides, if one does."""
    met, only = [], as_match(packet)
    for policy in sorted(policies, key=lambda policy: policy.order):
        if _directions_meet(policy.direction, packet.direction):
            for rule in policy.rules:
                if rule.family == packet.family and rule.match.overlaps(only, rule.family):
                    if rule.match.paths and not packet.path:
                        cause = f"{policy.name} holds only for {' and '.join(rule.match.paths)} packets"
                        raise invalid(f"{cause}; say if this is delivered, forwarded or originated", "path")
                    met.append((policy, rule))
                    if rule.action != "limit":
                        return met
    return met


def near(policies: Iterable[Policy], matches: Sequence[Match]) -> Iterable[Policy]:
    """Quickly leaves out most policies that none of those packets can meet, by their sources."""
    parts = [match.source for match in matches]
    if not parts or any(part is None or isinstance(part, Masked) for part in parts):
        return policies
    low, high = min(part[0] for part in parts if part), max(part[-1] for part in parts if part)
    found = []
    for policy in policies:
        for rule in policy.rules:
            part = rule.match.source
            if not part or type(part) is Masked or (part[0] < high and low < part[-1]):
                found.append(policy)
                break
    return found


def _directions_meet(a: Direction, b: Direction) -> bool:
    return a == b or "both" in (a, b)
