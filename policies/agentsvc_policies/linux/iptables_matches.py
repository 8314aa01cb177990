"""A match as the options of iptables rules."""

from collections.abc import Iterator
from itertools import product

from agentsvc_policies import addresses, interfaces, ranges, services, tcp_flags
from agentsvc_policies.addresses import BITS, Family, Masked, Part
from agentsvc_policies.errors import invalid
from agentsvc_policies.interfaces import EVERY, Interfaces
from agentsvc_policies.linux import iptables_paths
from agentsvc_policies.linux.lines import CONSTANT, Members, SetSpec, digest
from agentsvc_policies.model import Direction, Match
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import ALL_PORTS, ICMP, NAMES, WITH_PORTS, WITH_TYPES

_MOST_PLAIN = 3  # a field with more ranges than this goes into a constant set
_MULTIPORT_SLOTS = 15

Choice = tuple[str, tuple[SetSpec, ...]]  # one way to match a field, with the sets that it needs


def check(match: Match) -> None:
    for protocol, messages in match.services or ():
        if protocol == ICMP and messages and any(m.startswith("255") for m in _messages(messages)[1]):
            raise invalid("iptables cannot match ICMP type 255: it takes that number for any type", "service")
    if len(match.protocols_except or ()) > 1:
        raise invalid(
            "iptables can leave out only one protocol; list the others in `service`", "service_except"
        )
    for field, chosen in (("in_interface", match.in_interfaces), ("out_interface", match.out_interfaces)):
        for name, holes in (chosen or EVERY).each():
            if (name != "*") + sum(hole.endswith("*") for hole in holes) > 1:
                raise invalid("iptables takes only one name with a * for an interface", f"{field}_except")


def fields(
    match: Match, direction: Direction, outside: tuple[str, ...], family: Family
) -> list[list[Choice]]:
    """A rule is made of one choice for each field."""
    entered = match.in_interfaces or EVERY
    if direction == "inbound" and entered == EVERY and len(outside) > 1:
        first = [_named(family, "src", list(outside), "")]
    else:  # a rule has room for one -i, so the direction must share it
        side = {"both": EVERY, "inbound": Interfaces(outside), "outbound": Interfaces(but=outside)}[direction]
        first = list(_interfaces(family, "-i", "src", interfaces.intersect(entered, side)))
    return [
        [(iptables_paths.match(match.paths), ())],
        first,
        list(_interfaces(family, "-o", "dst", match.out_interfaces or EVERY)),
        _address(family, "src", match.source),
        _address(family, "dst", match.destination),
        [(text, ()) for text in _transports(match)],
        [(text, ()) for text in _flags(match.flags)],
        [(f"-m conntrack --ctstate {','.join(match.states).upper()}" if match.states else "", ())],
    ]


def _interfaces(family: Family, option: str, side: str, chosen: Interfaces) -> Iterator[Choice]:
    for name, holes in chosen.each():
        holes.sort(key=lambda hole: hole.endswith("*"))
        plain = f"{option} {name}" if name != "*" else f"! {option} {holes.pop()}" if holes else ""
        rest, sets = _named(family, side, holes, "! ") if holes else ("", ())
        yield f"{plain.replace('*', '+')} {rest}".strip(), sets


def _named(family: Family, side: str, names: list[str], negation: str) -> Choice:
    anywhere = addresses.prefix_text(family, 0, BITS[family])
    spec = _constant("hash:net,iface", [f"{anywhere},{name}" for name in names])
    return f"-m set {negation}--match-set <{spec.stem}> src,{side}", (spec,)


def _address(family: Family, side: str, part: Part | None) -> list[Choice]:
    if part is None:
        return [("", ())]
    if isinstance(part, Masked) or len(part) <= 2 * _MOST_PLAIN:
        return [
            (f"-m iprange --{side}-range {text}" if "-" in text else f"-{side[0]} {text}", ())
            for text in addresses.describe(family, part)
        ]
    spec = _constant("hash:net", [addresses.prefix_text(family, *block) for block in ranges.blocks(part)])
    return [(f"-m set --match-set <{spec.stem}> {side}", (spec,))]


def _constant(kind: str, elements: list[str]) -> SetSpec:
    return SetSpec(CONSTANT + digest(" ".join([kind, *elements])), kind, Members(elements))


def _transports(match: Match) -> Iterator[str]:
    if match.services is None:
        yield f"! -p {match.protocols_except[0]}" if match.protocols_except else ""
    for protocol, ports in match.services or ():
        if protocol in WITH_PORTS:
            for source, destination in product(_ports("sport", match.source_ports), _ports("dport", ports)):
                yield f"-p {NAMES[protocol]}{source}{destination}"
        elif ports and protocol in WITH_TYPES:
            name, (negation, kinds) = NAMES[protocol], _messages(ports)
            yield from (f"-p {name} {negation}--{name}-type {kind}" for kind in kinds)
        else:
            yield f"-p {protocol}"


def _messages(messages: Ranges) -> tuple[str, list[str]]:
    """ICMP messages, or a negation and the only one that is left out."""
    listed = services.icmp_messages(messages, "/")
    if (
        len(listed) > 1
        and len(others := services.icmp_messages(ranges.subtract(ALL_PORTS, messages), "/")) == 1
    ):
        return "! ", others
    return "", listed


def _flags(flags: int | None) -> list[str]:
    def listed(bits: int) -> str:
        return ",".join(tcp_flags.names(bits)).upper() or "NONE"

    if flags is None:
        return [""]
    if len(failed := tcp_flags.tests(tcp_flags.ALL ^ flags)) == 1:
        return [f"-m tcp ! --tcp-flags {listed(failed[0][1])} {listed(failed[0][0])}"]
    return [f"-m tcp --tcp-flags {listed(mask)} {listed(value)}" for value, mask in tcp_flags.tests(flags)]


def _ports(option: str, ports: Ranges | None) -> Iterator[str]:
    if ports is None:
        yield ""
        return
    chunk: list[str] = []
    for item in ranges.describe(ports, ":"):
        if sum(1 + (":" in each) for each in [*chunk, item]) > _MULTIPORT_SLOTS:
            yield f" -m multiport --{option}s {','.join(chunk)}"
            chunk = []
        chunk.append(item)
    yield f" -m multiport --{option}s {','.join(chunk)}"
