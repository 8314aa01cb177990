"""Policies as access-list entries."""

from collections.abc import Iterable, Iterator
from itertools import groupby, product
from typing import NamedTuple

from agentsvc_policies import addresses, ranges, services, tcp_flags
from agentsvc_policies.addresses import BITS, FAMILIES, Family, Masked, Part
from agentsvc_policies.errors import invalid
from agentsvc_policies.ios.entries import ANY_PROTOCOL, address_text, identity, protocol_text
from agentsvc_policies.model import Match, Policy, Rule
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import SCTP, TCP, UDP

# A bound list denies what it does not permit, so these come first in every list.
_NEIGHBOURS = ("permit icmp any any 135", "permit icmp any any 136")
_AUTOCONFIGURATION = (  # left to an adopted list, which may guard against rogue routers
    "permit icmp any host ff02::2 133",
    "permit icmp fe80::/10 any 134",
    "permit udp any fe80::/10 eq 546",
)


class Run(NamedTuple):
    """Entries with one verdict, whose order among themselves does not matter."""

    owner: str
    entries: list[str]


def check(policy: Policy) -> None:
    """Raise InputError for anything that an access list cannot express."""
    for rule in policy.rules:
        match, where = rule.match, ("rules", rule.written.start)
        if match.paths:
            cause = "IOS cannot tell the router's own packets from forwarded ones"
            raise invalid(f"{cause}; without `path` the policy holds for them all", "path")
        if rule.action in ("reject", "limit"):
            raise invalid(f"IOS access lists have no {rule.action}", *where, "action")
        if match.states:
            raise invalid("IOS access lists keep no state; `established: true` may do", *where, "state")
        if any(s.protocol == SCTP and (s.ports or match.source_ports) for s in match.services or ()):
            raise invalid("IOS cannot match SCTP ports", *where, "service")
        if match.in_interfaces or match.out_interfaces:
            field = "in_interface" if match.in_interfaces else "out_interface"
            raise invalid("an IOS entry cannot name an interface; `direction` may do", *where, field)
        if match.protocols_except:
            cause = "IOS cannot match every protocol but some; list the others in `service`"
            raise invalid(cause, *where, "service_except")
        if rule.family == 6 and _flags(match.flags)[0].startswith(" match-all"):
            cause = "in IPv6, IOS can only test that one flag is set; `source: 0.0.0.0/0` leaves IPv6 out"
            raise invalid(cause, *where, "tcp_flags")
        if rule.family == 6 and any(isinstance(part, Masked) for part in match[:2]):
            raise invalid("IOS cannot match an IPv6 mask that is not contiguous", *where)


def count(policy: Policy) -> int:
    """How many entries the policy comes to, without making them."""

    def prefixes(part: Part | None) -> int:
        return 1 if part is None or isinstance(part, Masked) else sum(1 for _ in ranges.blocks(part))

    return sum(
        prefixes(rule.match.source)
        * prefixes(rule.match.destination)
        * len(list(_transports(rule.match, rule.family)))
        for rule in policy.rules
    )


def runs(policy: Policy, family: Family) -> list[Run]:
    rules = (rule for rule in policy.rules if rule.family == family)
    return [
        Run(policy.name, [entry for rule in alike for entry in _entries(rule)])
        for _, alike in groupby(rules, key=lambda rule: (rule.action, rule.log))
    ]


def without_duplicates(given: Iterable[Run]) -> list[Run]:
    """A router holds an entry only once, and a later copy could never match anyway."""
    seen: set[str] = set()
    kept = []
    for owner, entries in given:
        keys = list(map(identity, entries)) if entries and " log" in entries[0] else entries
        if fresh := [
            entry for key, entry in dict(zip(keys, entries, strict=True)).items() if key not in seen
        ]:
            kept.append(Run(owner, fresh))
        seen.update(keys)
    return kept


def standing_exemptions(family: Family, dhcp_addresses: tuple[str, ...] | None, adopting: bool) -> list[str]:
    """Neighbour discovery, and the router's own DHCP client. No DHCP reply may pass through the router."""
    if family == 6:
        return [*_NEIGHBOURS, *(() if adopting else _AUTOCONFIGURATION)]
    hosts = () if dhcp_addresses is None else ("255.255.255.255", *dhcp_addresses)
    return [f"permit udp any eq 67 host {host} eq 68" for host in hosts]


def permit_the_rest(family: Family) -> str:
    return f"permit {ANY_PROTOCOL[family]} any any"


def header(family: Family, name: str) -> str:
    return f"ip access-list extended {name}" if family == 4 else f"ipv6 access-list {name}"


def compile_policy(policy: Policy, name: str) -> list[str]:
    """One list for each family, unbound. Each ends by permitting what the policy does not match."""
    lines: list[str] = []
    for family in FAMILIES:
        if own := runs(policy, family):
            whole = without_duplicates([*own, Run("", [permit_the_rest(family)])])
            lines += (
                header(family, f"{name}-v{family}"),
                *(f" {e}" for run in whole for e in run.entries),
                "exit",
            )
    return lines


def _entries(rule: Rule) -> Iterator[str]:
    match, family = rule.match, rule.family
    sources, destinations = _addresses(family, match.source), _addresses(family, match.destination)
    options = " log" * rule.log
    for (protocol, source_port, port), destination in product(_transports(match, family), destinations):
        head, tail = f"{rule.action} {protocol} ", f"{source_port} {destination}{port}{options}"
        yield from [head + source + tail for source in sources]


def _addresses(family: Family, part: Part | None) -> list[str]:
    if part is None:
        return ["any"]
    if isinstance(part, Masked):
        return [address_text(family, *part)]
    blocks = list(ranges.blocks(part))
    hosts = addresses.texts(family, (start for start, free in blocks if not free))
    wider = (address_text(family, start, (1 << BITS[family]) - (1 << free)) for start, free in blocks if free)
    return [*wider, *map("host ".__add__, hosts)]


def _transports(match: Match, family: Family) -> Iterator[tuple[str, str, str]]:
    """The protocol, and what follows the source and the destination."""
    if match.services is None:
        yield ANY_PROTOCOL[family], "", ""
    for protocol, ports in match.services or ():
        if protocol in (TCP, UDP):
            details = [port + flags for port in _ports(ports) for flags in _flags(match.flags)]
        else:
            details = [f" {kind}" for kind in services.icmp_messages(ports, " ")] if ports else [""]
        yield from product([protocol_text(family, protocol)], _ports(match.source_ports), details)


def _flags(flags: int | None) -> list[str]:
    if flags is None:
        return [""]
    if flags == tcp_flags.ESTABLISHED:
        return [" established"]
    enough = [name for name in tcp_flags.BITS if not tcp_flags.any_of([name]) & ~flags]
    if tcp_flags.any_of(enough) == flags:
        return [f" {name}" for name in enough]
    return [f" match-all {tcp_flags.describe(test)}" for test in tcp_flags.tests(flags)]


def _ports(ports: Ranges | None) -> list[str]:
    described = ranges.describe(ports, " ") if ports else []
    return [f" range {item}" if " " in item else f" eq {item}" for item in described] or [""]
