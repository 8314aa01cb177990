"""Protocols with their ports or ICMP types."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from agentsvc_policies import ranges
from agentsvc_policies.addresses import Family
from agentsvc_policies.errors import at, quoted
from agentsvc_policies.ranges import Ranges, Span

ICMP, TCP, UDP, ICMPV6, SCTP = 1, 6, 17, 58, 132
WITH_PORTS = frozenset({TCP, UDP, SCTP})
WITH_TYPES = frozenset({ICMP, ICMPV6})
ALL_PORTS = (0, 65536)
FLAT_ALL = (0, 256 << 16)
PROTOCOLS = {
    "icmp": ICMP, "igmp": 2, "ipip": 4, "tcp": TCP, "udp": UDP, "gre": 47, "esp": 50, "ah": 51,
    "icmpv6": ICMPV6, "eigrp": 88, "ospf": 89, "pim": 103, "vrrp": 112, "l2tp": 115, "sctp": SCTP,
}  # fmt: skip
NAMES = {number: name for name, number in PROTOCOLS.items()}
_ALIASES = {"icmp6": ICMPV6, "ipv6-icmp": ICMPV6}
_EXTENSION_HEADERS = frozenset({0, 43, 44, 60})  # firewalls look past these, so they never match


class Service(NamedTuple):
    protocol: int
    ports: Ranges | None  # destination ports, or ICMP's type * 256 + code; None for all of the protocol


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
    whole = tuple(s._replace(ports=None) if s.ports == ALL_PORTS else s for s in merged)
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


def subtract(services: Services, holes: Services) -> Services:
    cuts = {protocol: ports or ALL_PORTS for protocol, ports in holes}
    left = (Service(p, ranges.subtract(ports or ALL_PORTS, cuts.get(p, ()))) for p, ports in services)
    return tuple(s._replace(ports=None) if s.ports == ALL_PORTS else s for s in left if s.ports)


@lru_cache(maxsize=4096)
def flattened(services: Services | None, protocols_except: tuple[int, ...] | None = None) -> Ranges:
    """The same packets as one set of numbers, each protocol * 65536 + port."""
    if services is None:
        return ranges.subtract(FLAT_ALL, ranges.merge((p << 16, p + 1 << 16) for p in protocols_except or ()))
    return ranges.merge(
        ((protocol << 16) + start, (protocol << 16) + stop)
        for protocol, ports in services
        for start, stop in ranges.spans(ports or ALL_PORTS)
    )


def unflattened(numbers: Ranges) -> Services:
    found: dict[int, list[int]] = {}
    for start, stop in ranges.spans(numbers):
        for protocol in range(start >> 16, (stop - 1 >> 16) + 1):
            base = protocol << 16
            found.setdefault(protocol, []).extend((max(start - base, 0), min(stop - base, 65536)))
    return tuple(
        Service(p, None if tuple(edges) == ALL_PORTS else tuple(edges)) for p, edges in found.items()
    )


def icmp_parts(messages: Ranges) -> tuple[Ranges, dict[int, Ranges]]:
    """The types that are there whole, and the codes of each type that is not."""
    inner = ((-(-start // 256), stop // 256) for start, stop in ranges.spans(messages))
    whole = ranges.merge(span for span in inner if span[0] < span[1])
    codes: dict[int, Ranges] = {}
    for message in ranges.values(ranges.subtract(messages, tuple(edge * 256 for edge in whole))):
        kind, code = divmod(message, 256)
        codes[kind] = ranges.merge([*ranges.spans(codes.get(kind, ())), (code, code + 1)])
    return whole, codes


def icmp_messages(messages: Ranges, separator: str) -> list[str]:
    """Each whole type, and each type and code, for tools that take one at a time."""
    whole, codes = icmp_parts(messages)
    pairs = (f"{kind}{separator}{code}" for kind, some in codes.items() for code in ranges.values(some))
    return [*map(str, ranges.values(whole)), *pairs]


def protocol_name(protocol: int) -> str:
    return NAMES.get(protocol) or f"proto/{protocol}"


def describe(services: Services) -> Iterator[str]:
    """As a policy would write them."""
    for protocol, ports in services:
        name = protocol_name(protocol)
        if ports is None:
            yield name
            continue
        whole, codes = icmp_parts(ports) if protocol in WITH_TYPES else (ports, {})
        yield from (f"{name}/{item}" for item in ranges.describe(whole))
        yield from (f"{name}/{kind}/{item}" for kind, some in codes.items() for item in ranges.describe(some))


def _parse_service(item: str) -> tuple[int, Span]:
    name, slash, detail = item.partition("/")
    if not slash or name.strip().lower() == "proto":
        protocol = parse_protocol(item)
        return protocol, ALL_PORTS
    protocol = parse_protocol(name)
    if protocol in WITH_PORTS:
        return protocol, _parse_span(detail, 65536, "port")
    if protocol not in WITH_TYPES:
        raise ValueError(f"{quoted(item)}: {name} has no ports")
    kinds, slash, codes = detail.partition("/")
    first, stop = _parse_span(kinds, 256, "type")
    if not slash:
        return protocol, (first * 256, stop * 256)
    if stop > first + 1:
        raise ValueError(f"{quoted(item)}: codes belong to one type, like icmp/3/4")
    low, high = _parse_span(codes, 256, "code")
    return protocol, (first * 256 + low, first * 256 + high)


def _parse_span(item: str, limit: int, what: str) -> Span:
    ends = [end.strip() for end in item.split("-")]
    if len(ends) > 2 or not all(end.isdecimal() and len(end) <= 5 and int(end) < limit for end in ends):
        raise ValueError(f"{quoted(item)} is not a {what} from 0 to {limit - 1}, or a range like 10-20")
    if int(ends[0]) > int(ends[-1]):
        raise ValueError(f"the range {quoted(item)} must run from low to high")
    return int(ends[0]), int(ends[-1]) + 1
