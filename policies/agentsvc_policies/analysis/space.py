"""Sets of packets, as binary decision diagrams over the bits of their headers."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from operator import and_, or_
from typing import TypeVar, get_args

from oxidd.bcdd import BCDDFunction, BCDDManager

from agentsvc_policies import ranges, tcp_flags
from agentsvc_policies.addresses import Family, Masked, Part
from agentsvc_policies.composition import Packet
from agentsvc_policies.errors import TooComplex
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.model import Match, Path, Rule, State
from agentsvc_policies.ranges import Ranges, Span
from agentsvc_policies.services import ICMP, ICMPV6, TCP, UDP, WITH_PORTS, WITH_TYPES, flattened

T = TypeVar("T")
Packets = BCDDFunction
SECONDS = 60.0
MAX_NODES = 16_000_000  # about 700 MB
_STATES: tuple[State, ...] = get_args(State)
_PATHS: tuple[Path, ...] = get_args(Path)

# Each field's bits, and the value that examples have where they can. With addresses before services,
# ClassBench's fw1_10k needs more than eight times the nodes.
_FIELDS = {
    "family": (1, 0),
    "service": (24, TCP << 16 | 80),
    "source_port": (16, 49152),
    "flags": (6, tcp_flags.BITS["syn"]),
    "state": (3, _STATES.index("new")),
    "path": (2, 0),
    "in": (16, 0),
    "out": (16, 0),
    "source4": (32, 0xC6336401),
    "destination4": (32, 0xCB007101),
    "source6": (128, 0x20010DB8 << 96 | 1),
    "destination6": (128, 0x20010DB8 << 96 | 2),
}
_VARIABLES = [
    (field, 1 << place, value >> place & 1)
    for field, (bits, value) in _FIELDS.items()
    for place in reversed(range(bits))
]


@contextmanager
def packet_space(rules: Iterable[Rule], seconds: float) -> Iterator["Space"]:
    """A space that can tell apart all the interfaces that `rules` name."""
    try:
        yield Space(rules, seconds)
    except MemoryError:
        raise TooComplex(f"it needs more than {MAX_NODES:,} decision nodes") from None


class Space:
    def __init__(self, rules: Iterable[Rule], seconds: float) -> None:
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        self._manager = BCDDManager(MAX_NODES, 1 << 20, 1)
        self._sweep_at = MAX_NODES // 8
        self.nothing, self.everything = self._manager.false(), self._manager.true()
        self._numbers = {field: self._manager.add_vars(bits) for field, (bits, _) in _FIELDS.items()}
        self._bits = {field: list(map(self._manager.var, own)) for field, own in self._numbers.items()}
        self._bytes: dict[tuple[str, int, int, int], Packets] = {}
        self._parts: dict[tuple[str, bool, Part], Packets] = {}
        self._conditions: dict[tuple[Family, Match], Packets] = {}
        self._examples: dict[tuple[Family, Match], Packet] = {}
        asked = {(r.match.in_interfaces, r.match.out_interfaces, r.match.paths) for r in rules}
        self._interfaces = _telling_names({chosen for each in asked for chosen in each[:2]})
        self._has_paths = any(each[2] for each in asked)
        self._possible = self.everything
        for path, lacking in (("originated", "in"), ("delivered", "out")) if self._has_paths else ():
            self._possible &= self.on_path(path).imp(self._among(lacking, [not n for n in self._interfaces]))
        self._usual_protocols = [
            self.values("service", (protocol << 16, protocol + 1 << 16)) & self.family(family)
            for protocol, family in ((TCP, 4), (TCP, 6), (UDP, 4), (UDP, 6), (ICMP, 4), (ICMPV6, 6))
        ]

    def tick(self) -> None:
        """Call between steps. Stops work that has run out of time, and frees unused nodes."""
        if time.monotonic() > self._deadline:
            raise TooComplex(f"it takes more than {self._seconds:g} s")
        if self._manager.approx_num_inner_nodes() > self._sweep_at:
            self._manager.gc()
            self._sweep_at = self._manager.num_inner_nodes() + MAX_NODES // 8

    def family(self, family: int) -> Packets:
        return self._bits["family"][0] if family == 6 else ~self._bits["family"][0]

    def on_path(self, *paths: str) -> Packets:
        return self._among("path", [path in paths for path in _PATHS])

    def of(self, rule: Rule) -> Packets:
        family, match = rule.family, rule.match
        key = family, Match(None, None, *match[2:])
        if (conditions := self._conditions.get(key)) is None:
            conditions = self._conditions[key] = self._of_conditions(*key)
        source = self.values(f"source{family}", match.source)
        return conditions & (source & self.values(f"destination{family}", match.destination))

    def values(self, field: str, part: Part | None) -> Packets:
        if part is None:
            return self.everything
        key = field, isinstance(part, Masked), part
        if (found := self._parts.get(key)) is None:
            found = self._parts[key] = (
                self._masked(field, *part)
                if isinstance(part, Masked)
                else self._between(field, part, 0, len(self._bits[field]), 0, len(part))
            )
        return found

    def example(self, packets: Packets) -> Packet:
        """One packet of a set that is not empty, as ordinary as it can be."""
        usual = next(
            (some for each in self._usual_protocols if (some := packets & each).satisfiable()), packets
        )
        values = {field: value for field, (_, value) in _FIELDS.items()}
        while branches := usual.cofactors():  # keep each usual bit, unless that leaves the set
            field, bit, is_set = _VARIABLES[usual.node_var() or 0]
            usual = branches[not is_set]
            if not usual.satisfiable():
                usual = branches[is_set]
                values[field] ^= bit
        family: Family = 6 if values["family"] else 4
        protocol, port = divmod(values["service"], 65536)
        port, code = divmod(port, 256) if protocol in WITH_TYPES else (port, 0)
        has_ports = protocol in WITH_PORTS
        path = _at(_PATHS, values["path"]) if self._has_paths else None
        return Packet(
            family,
            values[f"source{family}"],
            values[f"destination{family}"],
            protocol,
            values["source_port"] if has_ports else 0,
            port if has_ports or protocol in WITH_TYPES else 0,
            direction="outbound" if path == "originated" else "inbound",
            flags=values["flags"],
            state=_at(_STATES, values["state"]),
            code=code,
            in_interface=_at(self._interfaces, values["in"]),
            out_interface=_at(self._interfaces, values["out"]),
            path=path,
        )

    def example_of(self, rule: Rule) -> Packet:
        """One packet of a rule, with no diagram of its addresses."""
        rest = rule.family, Match(None, None, *rule.match[2:])
        if (usual := self._examples.get(rest)) is None:
            usual = self._examples[rest] = self.example(self._of_conditions(*rest))
        source, destination = rule.match[:2]  # a range and a mask both start with one of their addresses
        return usual._replace(
            source=source[0] if source else usual.source,
            destination=destination[0] if destination else usual.destination,
        )

    def seen_in(self, field: str, packets: Packets, most: int) -> tuple[bool, Ranges, bool]:
        """The first spans of a field's values; whether they are those that it lacks; whether more follow."""
        others = reduce(and_, (bit for name, bits in self._bits.items() if name != field for bit in bits))
        values, top = packets.exists(others), 1 << len(self._bits[field])
        inverted = all((values & self.values(field, (end, end + 1))).satisfiable() for end in (0, top - 1))
        edges: list[int] = []
        for start, stop in self._blocks(field, ~values if inverted else values, 0, len(self._bits[field])):
            if edges and edges[-1] == start:
                edges[-1] = stop
            elif len(edges) == 2 * most:
                return inverted, tuple(edges), True
            else:
                edges += (start, stop)
        return inverted, tuple(edges), False

    def _blocks(self, field: str, values: Packets, base: int, free: int) -> Iterator[Span]:
        if values.valid():
            yield base, base + (1 << free)
        elif values.satisfiable():
            tested = values.node_var() == self._numbers[field][-free]
            high, low = (tested and values.cofactors()) or (values, values)
            yield from self._blocks(field, low, base, free - 1)
            yield from self._blocks(field, high, base + (1 << free - 1), free - 1)

    def _of_conditions(self, family: Family, match: Match) -> Packets:
        found = self._possible & self.family(family) & self.values("source_port", match.source_ports)
        found &= self.values("service", flattened(match.services, match.protocols_except))
        if match.flags:
            found &= reduce(or_, (self._masked("flags", *test) for test in tcp_flags.tests(match.flags)))
        if match.states:
            found &= self._among("state", [state in match.states for state in _STATES])
        if match.paths:
            found &= self.on_path(*match.paths)
        for field, chosen in (("in", match.in_interfaces), ("out", match.out_interfaces)):
            if chosen:
                found &= self._among(field, list(map(chosen.has, self._interfaces)))
        return found

    def _among(self, field: str, chosen: list[bool]) -> Packets:
        """The numbers past the last choice stand for that one too, so that each number is some packet."""
        stops = [*range(1, len(chosen)), 1 << len(self._bits[field])]
        return self.values(field, ranges.merge((n, stops[n]) for n, yes in enumerate(chosen) if yes))

    def _masked(self, field: str, value: int, mask: int) -> Packets:
        found, bits = self.everything, self._bits[field]
        for shift in range(0, mask.bit_length(), 8):
            if tested := mask >> shift & 255:
                key = field, shift, value >> shift & tested, tested
                if (byte := self._bytes.get(key)) is None:
                    places = (place for place in range(shift, shift + 8) if mask >> place & 1)
                    literals = (bits[~p] if value >> p & 1 else ~bits[~p] for p in places)
                    byte = self._bytes[key] = reduce(and_, literals)
                found = byte & found
        return found

    def _between(self, field: str, edges: Ranges, base: int, free: int, low: int, high: int) -> Packets:
        """`edges` within the block at `base`, as a test of its `free` bits. Those in it lie in low:high."""
        low, high = bisect_right(edges, base, low, high), bisect_left(edges, base + (1 << free), low, high)
        if low == high:
            return self.everything if low % 2 else self.nothing
        if high - low == 2 and not low % 2:
            size = edges[low + 1] - edges[low]
            if size.bit_count() == 1 and not edges[low] % size:
                return self._masked(field, edges[low], (1 << free) - size)
        if high - low > 1000:
            self.tick()
        return self._bits[field][-free].ite(
            self._between(field, edges, base + (1 << free - 1), free - 1, low, high),
            self._between(field, edges, base, free - 1, low, high),
        )


def _at(choices: Sequence[T], number: int) -> T:
    return choices[min(number, len(choices) - 1)]


def _telling_names(sets: Iterable[Interfaces | None]) -> list[str]:
    """One interface name for each way in which the rules can treat a name."""
    given = {name for each in sets if each for name in each.names + each.but} - {"*"}
    found = {"", *(name for name in given if not name.endswith("*"))}
    for stem in (name[:-1] for name in given if name.endswith("*")):
        taken = {name[len(stem) :][:1] for name in given if name.startswith(stem)}
        found.add(stem + next(mark for mark in map(chr, count(ord("0"))) if mark not in taken))
    if len(found) > 1 << 16:
        raise TooComplex("it names more than 65,536 interfaces")
    return sorted(found)
