"""Which rules may share a packet. It errs only by naming too many, so that exact tests stay few."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain, product

from agentsvc_policies import ranges
from agentsvc_policies.addresses import BITS, EVERYTHING, Family, Masked, Part
from agentsvc_policies.composition import Packet
from agentsvc_policies.model import Rule
from agentsvc_policies.ranges import Span
from agentsvc_policies.services import ALL_PORTS, flattened

Bounds = tuple[Span, ...]  # of source, destination, service and source port
_MOST_BOUNDS = 32  # for one rule
_LEAF = 1024  # a table of n bounds takes n * n bits, so larger ones are split where that is possible
_MOST_STEPS = 2048
_FEW = 4  # bits; more are found faster in the digits
_IPV6 = 1 << 32  # its addresses are placed after those of IPv4


def bounds_of(rule: Rule) -> list[Bounds]:
    match, family = rule.match, rule.family
    fields = [
        _address_edges(family, match.source),
        _address_edges(family, match.destination),
        flattened(match.services, match.protocols_except),
        match.source_ports or ALL_PORTS,
    ]
    if sum(map(len, fields)) == 8:
        return [tuple(fields)]  # type: ignore[arg-type]
    room, choices = _MOST_BOUNDS, []
    for edges in fields:
        fits = len(edges) // 2 <= room
        choices.append(list(ranges.spans(edges)) if fits else [(edges[0], edges[-1])])
        room //= len(choices[-1])
    return list(product(*choices))


def bounds_at(packet: Packet) -> Bounds:
    shift = _IPV6 if packet.family == 6 else 0
    service = packet.protocol << 16 | packet.detail
    values = packet.source + shift, packet.destination + shift, service, packet.source_port
    return tuple((value, value + 1) for value in values)


def _address_edges(family: Family, part: Part | None) -> ranges.Ranges:
    if isinstance(part, Masked):
        part = part.value, part.value + (1 << BITS[family]) - part.mask
    edges = part or EVERYTHING[family]
    return edges if family == 4 else tuple(edge + _IPV6 for edge in edges)


class Index:
    def __init__(self, items: Sequence[tuple[Bounds, int]]) -> None:
        """Each item is some bounds and the number of their rule, in the order of those numbers."""
        self._halves: tuple[int, int, Index, Index] | None = None
        for field in (0, 1) if len(items) > _LEAF else ():
            cut = sorted(bounds[field][0] for bounds, _ in items)[len(items) // 2]
            low = [item for item in items if item[0][field][0] < cut]
            high = [item for item in items if item[0][field][1] > cut]
            if len(low) + len(high) < 1.05 * len(items) and max(len(low), len(high)) < 0.75 * len(items):
                self._halves = field, cut, Index(low), Index(high)
                return
        self._numbers = [number for _, number in items]
        self._step = 1 + len(items) // _MOST_STEPS
        self._all = (1 << len(items)) - 1
        self._tables = [
            (
                field,
                *self._running([-stop for _, stop in spans]),
                *self._running([start for start, _ in spans]),
            )
            for field, spans in enumerate(zip(*(bounds for bounds, _ in items), strict=True))
            if len(set(spans)) > 1
        ]

    def near(self, bounds: Bounds) -> Iterator[int]:
        """The rules that may reach into `bounds`, some more than once. For one packet, they come in order."""
        index = self
        while index._halves:
            field, cut, low, high = index._halves
            if bounds[field][0] < cut < bounds[field][1]:
                return chain(low.near(bounds), high.near(bounds))
            index = low if bounds[field][0] < cut else high
        return index._looked_up(bounds)

    def _looked_up(self, bounds: Bounds) -> Iterator[int]:
        found, step = self._all, self._step
        for field, stops, stopping_after, starts, starting_before in self._tables:
            start, stop = bounds[field]
            found &= starting_before[-(-bisect_left(starts, stop) // step)]
            found &= stopping_after[-(-bisect_right(stops, -start - 1) // step)]
        if found.bit_count() <= _FEW:
            while found:
                yield self._numbers[(found & -found).bit_length() - 1]
                found &= found - 1
            return
        digits, place = bin(found)[:1:-1], -1
        while (place := digits.find("1", place + 1)) >= 0:
            yield self._numbers[place]

    def _running(self, keys: list[int]) -> tuple[list[int], list[int]]:
        """The keys in order, and for each step along them, a bit for each item that has been passed."""
        order = sorted(range(len(keys)), key=keys.__getitem__)
        passed, sets = 0, [0]
        for done, item in enumerate(order, 1):
            passed |= 1 << item
            if not done % self._step:
                sets.append(passed)
        return [keys[item] for item in order], [*sets, passed]
