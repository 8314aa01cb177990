"""Rules that do nothing, or less than they seem to."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from agentsvc_policies.analysis.space import SECONDS, packet_space
from agentsvc_policies.analysis.table import Table
from agentsvc_policies.composition import Packet
from agentsvc_policies.model import Rule

MOST_CONFLICTS = 5  # named for one rule


class Finding(NamedTuple):
    kind: Literal["duplicate", "shadowed", "redundant", "conflict"]
    rule: int
    blame: list[int]
    example: Packet


def find_anomalies(rows: Sequence[Sequence[Rule]], seconds: float = SECONDS) -> list[Finding]:
    """At most one finding for each row. Any of those that are no conflict can go, alone or together."""
    with packet_space((rule for row in rows for rule in row), seconds) as space:
        table = Table(space, rows)
        found: dict[int, Finding] = {}
        crowded: dict[int, Packet | None] = {}  # rows that later ones may stand in for, and a packet of each
        for row in range(len(rows)):
            if not (near := table.near(row)):
                continue
            earlier = [other for other in near if other < row and table.decides[other]]
            reached = table.reaching(row) if earlier else None
            if reached and not reached.packet:
                found[row] = _unreached(table, row, near, reached.taken_by)
                table.decides[row] = False
            elif table.decides[row]:
                if any(other > row and table.verdicts[other] == table.verdicts[row] for other in near):
                    crowded[row] = reached.packet if reached else None
                if conflicts := list(islice(_conflicts(table, row, earlier), MOST_CONFLICTS)):
                    found[row] = Finding("conflict", row, [other for other, _ in conflicts], conflicts[0][1])
        for row in reversed(crowded):
            stand_ins = table.stand_ins(row, [other for other in table.near(row) if other > row])
            if stand_ins:
                example = crowded[row] or space.example_of(rows[row][0])
                found[row] = Finding("redundant", row, stand_ins, example)
                table.decides[row] = False
        return [found[row] for row in sorted(found)]


def _unreached(table: Table, row: int, near: list[int], taken_by: list[int]) -> Finding:
    action, packets = table.verdicts[row][0], table.packets(row)
    own = table.space.example_of(table.rows[row][0])
    earlier = [other for other in near if other < row]
    for other in earlier:
        if table.verdicts[other][0] == action and table.packets(other) == packets:
            return Finding("duplicate", row, [other], own)
    unlike = (other for other in (*taken_by, *earlier) if table.verdicts[other][0] != action)
    for other in unlike:
        if table.decides[other] and (example := table.reaching(other, among=row).packet):
            return Finding("shadowed", row, sorted({*taken_by, other}), example)
    return Finding("redundant", row, taken_by, own)


def _conflicts(table: Table, row: int, earlier: list[int]) -> Iterator[tuple[int, Packet]]:
    """Rows that give some of its packets the opposite verdict. One inside it is a plain exception."""
    permits = table.verdicts[row][0] == "permit"
    for other in earlier:
        opposite = (table.verdicts[other][0] == "permit") != permits
        if opposite and not table.within(other, row) and (example := table.reaching(other, among=row).packet):
            yield other, example
