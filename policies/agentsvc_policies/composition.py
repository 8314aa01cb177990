"""How the policies on one device act together."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import FAMILIES, Family
from agentsvc_policies.model import Direction, Match, Policy, Rule, State
from agentsvc_policies.services import TCP, Service

EXEMPT = "(exempt)"  # no policy can have this name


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
    established: bool = False
    state: State = "new"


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
                        "permit", family, Match(server, client, (Service(TCP, None),), port, established=True)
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


def matches(rule: Rule, packet: Packet) -> bool:
    def just(value: int) -> tuple[int, int]:
        return value, value + 1

    only = Match(
        just(packet.source),
        just(packet.destination),
        (Service(packet.protocol, just(packet.port)),),
        just(packet.source_port),
        states=(packet.state,),
    )
    return (
        rule.family == packet.family
        and (packet.established or not rule.match.established)
        and rule.match.overlaps(only, rule.family)
    )


def trace(policies: Iterable[Policy], packet: Packet) -> list[tuple[Policy, Rule]]:
    """The rules that a packet meets: any limits on its way, then the rule that decides, if one does."""
    met = []
    for policy in sorted(policies, key=lambda policy: policy.order):
        if _directions_meet(policy.direction, packet.direction):
            for rule in policy.rules:
                if matches(rule, packet):
                    met.append((policy, rule))
                    if rule.action != "limit":
                        return met
    return met


def _directions_meet(a: Direction, b: Direction) -> bool:
    return a == b or "both" in (a, b)
