"""Turning one access list into another, by sequence number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.entries import identity
from agentsvc_policies.ordering import longest_ordered

LAST_SEQUENCE = 2**31 - 1

Numbered = dict[int, str]  # entries by sequence number, in that order


@dataclass
class Edit:
    """Insertions go from the top down, and then deletions from the bottom up.

    That way every packet gets its old verdict or its new one at every moment.
    """

    before: Numbered  # after any renumbering
    inserts: Numbered = field(default_factory=dict)
    deletes: list[int] = field(default_factory=list)
    renumber_by: int | None = None

    def __len__(self) -> int:
        return len(self.inserts) + len(self.deletes)

    @property
    def after(self) -> Numbered:
        gone = set(self.deletes)
        return dict(sorted(item for item in (self.before | self.inserts).items() if item[0] not in gone))

    def insert_groups(self) -> Iterator[Numbered]:
        """A router carries on after a refused line, so entries of another action wait for these."""
        for _, alike in groupby(self.inserts.items(), key=lambda item: item[1][0]):
            yield dict(alike)


def number(runs: Sequence[Run]) -> Numbered:
    """A new list, with as much room between its entries as round numbers allow."""
    entries = [entry for run in runs for entry in run.entries]
    step = _step(len(entries))
    return dict(zip(range(step, step * len(entries) + 1, step), entries, strict=True))


def edit(held: Numbered, runs: Sequence[Run], can_renumber: bool) -> Edit | None:
    """None if there is no room, or an entry would have to move, which a router takes for a duplicate."""
    places = {entry: index for index, run in enumerate(runs) for entry in run.entries}
    shared = [(sequence, entry) for sequence, entry in held.items() if entry in places]
    if len(longest_ordered([places[entry] for _, entry in shared])) < len(shared):
        return None
    kept = {entry: sequence for sequence, entry in shared}
    deletes = [sequence for sequence, entry in reversed(held.items()) if kept.get(entry) != sequence]
    going = {identity(held[sequence]) for sequence in deletes}
    if going and any(identity(entry) in going for entry in places if entry not in kept):
        return None
    inserts = _place(runs, kept, held)
    if inserts is not None:
        return Edit(held, inserts, deletes)
    step = _step(len(held))
    spread = dict(zip(range(step, step * len(held) + 1, step), held.values(), strict=True))
    if can_renumber and spread != held and (retry := edit(spread, runs, can_renumber=False)):
        retry.renumber_by = step
        return retry
    return None


def _step(count: int) -> int:
    return int(10 ** min(6, len(str(LAST_SEQUENCE // (count + 2))) - 1))


def _place(runs: Sequence[Run], kept: Mapping[str, int], taken: Numbered) -> Numbered | None:
    """Free numbers for the new entries, each after the last kept one of its run; or None."""
    inserts: Numbered = {}
    low, waiting, appending = 0, list[str](), False

    def fill(high: int) -> bool:
        # Additions to a run are packed, to leave room for more; a new run keeps clear of its neighbours.
        stride = 1 if appending else max(1, min(high - low, 10**6 * (len(waiting) + 1)) // (len(waiting) + 1))
        sequence = low
        for entry in waiting:
            sequence += stride
            while sequence in taken:
                sequence += 1
            inserts[sequence] = entry
        return sequence < high

    for run in runs:
        numbers = [kept[entry] for entry in run.entries if entry in kept]
        if numbers:
            if not fill(min(numbers)):
                return None
            low, waiting = max(numbers), []
        appending = bool(numbers)
        if len(numbers) < len(run.entries):
            waiting += (entry for entry in run.entries if entry not in kept)
    return inserts if fill(LAST_SEQUENCE + 1) else None
