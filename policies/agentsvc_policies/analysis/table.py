"""A first-match list, and the questions that checking and optimising ask about one of its rows.

No diagram of the whole list is built: for rules that cross, it grows with the square of their number.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from agentsvc_policies import composition
from agentsvc_policies.analysis.index import Index, bounds_at, bounds_of
from agentsvc_policies.analysis.space import Packets, Space
from agentsvc_policies.composition import Packet
from agentsvc_policies.model import Match, Rule


class Escape(NamedTuple):
    packet: Packet | None  # one that none of the rows takes
    taken_by: list[int]  # with no such packet, rows that take them all between them


class Table:
    def __init__(self, space: Space, rows: Sequence[Sequence[Rule]]) -> None:
        """Each row is some rules with one verdict. All are of one policy."""
        self.space, self.rows = space, rows
        self.verdicts = [(row[0].action, row[0].log) for row in rows]
        self.decides = [row[0].action != "limit" for row in rows]  # cleared for rows that are to go
        self._bounds = [[bounds for rule in row for bounds in bounds_of(rule)] for row in rows]
        self._index = Index([(bounds, n) for n, own in enumerate(self._bounds) for bounds in own])
        self._everything = Match(paths=rows[0][0].match.paths if rows else None)
        self._packets: list[Packets | None] = [None] * len(rows)

    def packets(self, row: int) -> Packets:
        if (found := self._packets[row]) is None:
            found = self._packets[row] = reduce(or_, map(self.space.of, self.rows[row]))
        return found

    def near(self, row: int) -> list[int]:
        """The other rows that may share a packet with it, in order."""
        self.space.tick()
        found: set[int] = set()
        for bounds in self._bounds[row]:
            found.update(self._index.near(bounds))
        found.discard(row)
        return sorted(found)

    def within(self, inner: int, outer: int) -> bool:
        wide = {rule.family for rule in self.rows[outer] if rule.match == self._everything}
        if all(rule.family in wide for rule in self.rows[inner]):
            return True
        return self.packets(inner).imp(self.packets(outer)).valid()

    def escape(self, packets: Packets, counts: Callable[[int], bool]) -> Escape:
        """Try a packet, take away the first row that catches it, and repeat. Most rows are never touched."""
        taken_by = []
        while packets.satisfiable():
            self.space.tick()
            packet = self.space.example(packets)
            if (row := self._first(packet, counts)) is None:
                return Escape(packet, [])
            taken_by.append(row)
            packets &= ~self.packets(row)
        return Escape(None, sorted(taken_by))

    def reaching(self, row: int, among: int | None = None) -> Escape:
        """A packet that gets as far as `row` and matches it, and `among` too if that is given."""
        packets = self.packets(row) if among is None else self.packets(row) & self.packets(among)
        return self.escape(packets, lambda other: other < row)

    def stand_ins(self, row: int, later: Sequence[int]) -> list[int]:
        """Rows that would do just the same to its packets if it were gone, or none.

        `later` are the rows below it that could get in their way.
        """
        verdict = self.verdicts[row]

        def alike_before(end: int) -> Callable[[int], bool]:
            return lambda other: other < row or (row < other < end and self.verdicts[other] == verdict)

        if not any(self.decides[other] and self.verdicts[other] == verdict for other in later):
            return []
        if self.decides[later[0]] and self.verdicts[later[0]] == verdict and self.within(row, later[0]):
            return [later[0]]
        left, taken_by = self.escape(self.packets(row), alike_before(len(self.rows)))
        if left:
            return []
        for other in later:
            if other > taken_by[-1]:
                break
            if self.verdicts[other] == verdict:
                continue
            if self.escape(self.packets(row) & self.packets(other), alike_before(other)).packet:
                return []
        return [other for other in taken_by if other > row]

    def _first(self, packet: Packet, counts: Callable[[int], bool]) -> int | None:
        only = composition.as_match(packet)
        for row in self._index.near(bounds_at(packet)):
            if self.decides[row] and counts(row):
                for rule in self.rows[row]:
                    if rule.family == packet.family and rule.match.overlaps(only, rule.family):
                        return row
        return None
