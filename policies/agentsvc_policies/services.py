"""Protocols with their ports or ICMP types."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentsvc_policies import ranges
from agentsvc_policies.addresses import Family
from agentsvc_policies.errors import at, quoted
from agentsvc_policies.ranges import Ranges, Span

ICMP, TCP, UDP, ICMPV6, SCTP = 1, 6, 17, 58, 132
WITH_PORTS = frozenset({TCP, UDP, SCTP})
PROTOCOLS = {
    "icmp": ICMP, "igmp": 2, "ipip": 4, "tcp": TCP, "udp": UDP, "gre": 47, "esp": 50, "ah": 51,
    "icmpv6": ICMPV6, "eigrp": 88, "ospf": 89, "pim": 103, "vrrp": 112, "l2tp": 115, "sctp": SCTP,
}  # fmt: skip
NAMES = {number: name for name, number in PROTOCOLS.items()}
_ALIASES = {"icmp6": ICMPV6, "ipv6-icmp": ICMPV6}
_EXTENSION_HEADERS = frozenset({0, 43, 44, 60})  # firewalls look past these, so they never match


class Service(NamedTuple):
    protocol: int
    ports: Ranges | None  # destination ports, or ICMP types; None for all of the protocol


Services = tuple[Service, ...]  # sorted, with each protocol at most once


def parse_services(items: Sequence[str], named: Mapping[str, Sequence[str]]) -> Services | None:
    """The union of `items`, or None if that is every protocol."""
    found: dict[int, list[Span]] = {}
    anything = False
    for index, item in enumerate(items):
        with at(*([index] if len(items) > 1 else [])):
            for member in named.get(item.strip(), [item]):
                if member.strip().lower() in ("any", "ip"):
                    anything = True
                else:
                    protocol, span = _parse_service(member)
                    found.setdefault(protocol, []).append(span)
    merged = [Service(protocol, ranges.merge(spans)) for protocol, spans in sorted(found.items())]
    whole = tuple(s._replace(ports=None) if s.ports == (0, _limit(s.protocol)) else s for s in merged)
    return None if anything else whole


def parse_ports(items: Sequence[str]) -> Ranges:
    return ranges.merge(_parse_span(item, 65536, "port") for item in items)


def parse_protocol(name: str) -> int:
    name = name.strip().lower()
    protocol = PROTOCOLS.get(name) or _ALIASES.get(name)
    if protocol is None and name.startswith("proto/") and name[6:].isdecimal() and len(name) < 10:
        protocol = int(name[6:])
        if protocol > 255 or protocol in _EXTENSION_HEADERS:
            raise ValueError(f"{protocol} is not the number of a protocol that a firewall can match")
    if protocol is None:
        raise ValueError(f"{quoted(name)} is not a service; write it like tcp/22, icmp/8, gre or proto/47")
    return protocol


def in_family(services: Services, family: Family) -> Services:
    foreign = ICMPV6 if family == 4 else ICMP
    return tuple(service for service in services if service.protocol != foreign)


def overlap(a: Services, b: Services) -> bool:
    return any(
        x.protocol == y.protocol and (x.ports is None or y.ports is None or ranges.overlap(x.ports, y.ports))
        for x in a
        for y in b
    )


def _limit(protocol: int) -> int:
    return 65536 if protocol in WITH_PORTS else 256


def _parse_service(item: str) -> tuple[int, Span]:
    name, slash, detail = item.partition("/")
    if not slash or name.strip().lower() == "proto":
        protocol = parse_protocol(item)
        return protocol, (0, _limit(protocol))
    protocol = parse_protocol(name)
    if protocol not in WITH_PORTS and protocol not in (ICMP, ICMPV6):
        raise ValueError(f"{quoted(item)}: {name} has no ports")
    return protocol, _parse_span(detail, _limit(protocol), "port" if protocol in WITH_PORTS else "type")


def _parse_span(item: str, limit: int, what: str) -> Span:
    ends = [end.strip() for end in item.split("-")]
    if len(ends) > 2 or not all(end.isdecimal() and len(end) <= 5 and int(end) < limit for end in ends):
        raise ValueError(f"{quoted(item)} is not a {what} from 0 to {limit - 1}, or a range like 10-20")
    if int(ends[0]) > int(ends[-1]):
        raise ValueError(f"the range {quoted(item)} must run from low to high")
    return int(ends[0]), int(ends[-1]) + 1
