"""The rules and sets that a Linux device should hold for one IP family.

Policies are cut into segments: all the blocks of one priority, a very long block, or one other policy. A
segment is a row of runs, each with one verdict. Order does not matter in a run, so its matches share sets.
Adding or removing a block costs what the block weighs, whatever the segment already holds.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from agentsvc_policies.composition import EXEMPT
from agentsvc_policies.linux import keys
from agentsvc_policies.linux.keys import Shape
from agentsvc_policies.linux.lines import LIST, POOL, Clause, Key, Line, Lookup, Members, Verdict, digest
from agentsvc_policies.linux.steps import Dialect
from agentsvc_policies.model import ANY, DEFAULT_PRIORITY, Direction, Match, Policy, Rule

LONG_BLOCK = 100_000  # ranges; such a list has sets of its own, which can be filled and dropped as a whole
_DENY = Verdict("deny", log=False, rate=0, meter="")


def is_long_block(policy: Policy) -> bool:
    """Only plain denies, which may as well come after the other blocks of their priority as among them."""
    return (
        policy.is_block
        and policy.weight >= LONG_BLOCK
        and all(rule.action == "deny" and not rule.log for rule in policy.rules)
    )


class Layout:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._segments: dict[tuple[int, int, str], Segment] = {}
        self._homes: dict[str, tuple[int, int, str]] = {}

    def stand_by(self) -> None:
        """Keep a set for blocked hosts even while it is empty, so that a block adds only an element."""
        self._pool(DEFAULT_PRIORITY).stand_by()

    def build(self, policy: Policy) -> "Segment | None":
        """The segment of a policy that has one to itself. It leaves the layout as it is."""
        if not (rules := self._rules(policy)):
            return None
        segment = Segment(self._dialect, policy.name, pooled=False)
        segment.add(policy, rules)
        return segment

    def put(self, name: str, policy: Policy | None, built: "Segment | None" = None) -> bool:
        """Replace or remove a policy. Returns whether it had or has any rule of this family."""
        if home := self._homes.pop(name, None):
            if home[2] == "":
                self._segments[home].remove(name)
            if home[2] or not self._segments[home].runs:
                del self._segments[home]
        if not (policy and (rules := self._rules(policy))):
            return bool(home)
        if policy.is_block and not is_long_block(policy):
            self._pool(policy.priority).add(policy, rules)
            self._homes[name] = (*policy.order[:2], "")
        elif segment := built or self.build(policy):
            self._segments[policy.order], self._homes[name] = segment, policy.order
        return True

    def _rules(self, policy: Policy) -> list[Rule]:
        return [rule for rule in policy.rules if rule.family == self._dialect.family]

    def lines(self) -> list[Line]:
        return [line for _, segment in sorted(self._segments.items()) for line in segment.lines()]

    def _pool(self, priority: int) -> "Segment":
        order = (-priority, 0, "")
        if order not in self._segments:
            self._segments[order] = Segment(self._dialect, f"{POOL}{priority})", pooled=True)
        return self._segments[order]


class _Group:
    """The matches of one run that have one shape and direction: plain rules while few, else sets."""

    def __init__(self, dialect: Dialect, shape: Shape, most_plain: float) -> None:
        self._dialect, self._shape, self._most_plain = dialect, shape, most_plain
        self._weight = 0
        self.matches: Counter[Match] = Counter()
        self.sets: dict[Key, Members] = {}
        self.standing: Key | None = None

    @property
    def in_sets(self) -> bool:
        return self._weight > self._most_plain

    def add(self, match: Match) -> bool:
        """Returns whether that changes any rule, and not only the elements of sets. So does `remove`."""
        had_sets, count = self.in_sets, len(self.sets)
        self.matches[match] += 1
        self._weight += _weight(match)
        if self.in_sets:
            for each in [match] if had_sets else self.matches.elements():
                for key, elements in keys.elements(each, self._shape, self._dialect).items():
                    if key not in self.sets:
                        self.sets[key] = Members()
                    self.sets[key].add(elements)
        return not had_sets or len(self.sets) != count

    def remove(self, match: Match) -> bool:
        count = len(self.sets)
        if (left := self.matches.pop(match) - 1) > 0:
            self.matches[match] = left
        self._weight -= _weight(match)
        if not self.in_sets:
            self.sets.clear()
            return True
        for key, elements in keys.elements(match, self._shape, self._dialect).items():
            self.sets[key].remove(elements)
            if not self.sets[key].counts and key != self.standing:
                del self.sets[key]
        return len(self.sets) != count


@dataclass(eq=False)
class _Run:
    verdict: Verdict
    groups: dict[tuple[Direction, Shape], _Group] = field(default_factory=dict)


@dataclass(slots=True)
class _Piece:
    """Consecutive rules of one policy that have one verdict."""

    direction: Direction
    matches: list[Match]
    run: _Run


class Segment:
    def __init__(self, dialect: Dialect, label: str, pooled: bool) -> None:
        self._dialect, self._label, self._pooled = dialect, label, pooled
        self._owners: list[str] = []  # sorted; the name of the policy of each piece
        self._pieces: list[_Piece] = []
        self._lines: list[Line] | None = None
        self.runs: list[_Run] = []

    def stand_by(self) -> None:
        self._insert(0, "", _DENY, "both", [])
        group = self._group(self._pieces[0].run, "both", Shape(True, False, False, ANY))
        group.standing = keys.host_key(self._dialect.family)
        group.sets.setdefault(group.standing, Members())
        self._lines = None

    def add(self, policy: Policy, rules: list[Rule]) -> None:
        def verdict(rule: Rule) -> Verdict:
            meter = f"{policy.name} {rule.written.start}" if rule.action == "limit" else ""
            return Verdict(rule.action, rule.log, rule.rate, meter)

        first = bisect_left(self._owners, policy.name)
        for index, (each, alike) in enumerate(groupby(rules, verdict), first):
            self._insert(index, policy.name, each, policy.direction, [rule.match for rule in alike])

    def remove(self, name: str) -> None:
        index = bisect_left(self._owners, name)
        while self._owners[index : index + 1] == [name]:
            del self._owners[index]
            piece = self._pieces.pop(index)
            before, after = self._around(index)
            if piece.run in (before, after):
                self._leave(piece)
                continue
            self._lines = None
            self.runs.remove(piece.run)
            if before and after and before.verdict == after.verdict:
                self._move(index, after, before)
                self.runs.remove(after)

    def lines(self) -> list[Line]:
        if self._lines is None:
            self._lines = []
            seen: Counter[Verdict] = Counter()
            needs_whole_packets = False
            for run in self.runs:
                seen[run.verdict] += 1
                clauses = list(self._clauses(run, seen[run.verdict]))
                lines = [line for clause in clauses for line in self._render(clause)]
                self._lines += sorted(lines, key=lambda line: line.text) if self._pooled else lines
                needs_whole_packets |= run.verdict.action == "permit" and any(map(_reads_ports, clauses))
            if needs_whole_packets and self._label != EXEMPT:  # later fragments have no ports to permit
                self._lines.insert(0, self._dialect.reassembly()._replace(label=self._label))
        return self._lines

    def _clauses(self, run: _Run, ordinal: int) -> Iterator[Clause]:
        for (direction, shape), group in run.groups.items():
            if not group.in_sets:
                yield from (Clause(run.verdict, direction, match) for match in group.matches)
                continue
            identity = f"{self._label} {tuple(run.verdict)} {ordinal} {direction} {shape.rest}"
            for key, members in sorted(group.sets.items(), key=lambda item: str(item[0])):
                lookup = Lookup(LIST + digest(f"{identity} {tuple(key)}"), key, members)
                yield Clause(run.verdict, direction, shape.rest, lookup)

    def _render(self, clause: Clause) -> Iterator[Line]:
        is_entry = clause.lookup is None and self._label != EXEMPT
        for line in self._dialect.lines(clause):
            helpers = tuple(filter(None, (clause.verdict.helper, *line.helpers)))
            yield Line(line.text, line.sets, helpers, clause.verdict.action, self._label, is_entry)

    def _around(self, index: int) -> tuple[_Run | None, _Run | None]:
        pieces = self._pieces
        return pieces[index - 1].run if index else None, pieces[index].run if index < len(pieces) else None

    def _insert(
        self, index: int, owner: str, verdict: Verdict, direction: Direction, matches: list[Match]
    ) -> None:
        before, after = self._around(index)
        run = next((run for run in (before, after) if run and run.verdict == verdict), None)
        if run is None:
            run, self._lines = _Run(verdict), None
            position = len(self.runs) if after is None else self.runs.index(after)
            if after and before is after:
                position += 1
                self.runs.insert(position, _Run(after.verdict))
                self._move(index, after, self.runs[position])
            self.runs.insert(position, run)
        self._owners.insert(index, owner)
        self._pieces.insert(index, _Piece(direction, matches, run))
        self._join(self._pieces[index])

    def _move(self, index: int, source: _Run, target: _Run) -> None:
        """Move the pieces of `source` from `index` on."""
        while index < len(self._pieces) and (piece := self._pieces[index]).run is source:
            self._leave(piece)
            piece.run = target
            self._join(piece)
            index += 1

    def _join(self, piece: _Piece) -> None:
        for match in piece.matches:
            if self._group(piece.run, piece.direction, keys.shape_of(match, self._dialect)).add(match):
                self._lines = None

    def _leave(self, piece: _Piece) -> None:
        for match in piece.matches:
            key = piece.direction, keys.shape_of(match, self._dialect)
            group = piece.run.groups[key]
            if group.remove(match):
                self._lines = None
            if not group.matches and not group.standing:
                del piece.run.groups[key]

    def _group(self, run: _Run, direction: Direction, shape: Shape) -> _Group:
        if (direction, shape) not in run.groups:
            if not shape.is_keyed or self._label == EXEMPT:
                most_plain = float("inf")
            else:  # the common forms of a block go straight into a set
                most_plain = -1 if self._pooled and shape.rest == ANY else keys.FEW
            run.groups[direction, shape] = _Group(self._dialect, shape, most_plain)
        return run.groups[direction, shape]


def _weight(match: Match) -> int:
    return max(keys.count(match.source), keys.count(match.destination))


def _reads_ports(clause: Clause) -> bool:
    match = clause.match
    return bool(
        (clause.lookup and clause.lookup.key.service)
        or match.source_ports
        or match.flags
        or any(service.ports for service in match.services or ())
    )
