"""Turning one access list into another, by sequence number."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

from agentsvc_policies.addresses import Family
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.held import LAST_SEQUENCE, Listing, Numbered
from agentsvc_policies.ordering import longest_ordered

_SHORT_LIST = 1000  # entries; up to here, one that must move is left to a swap
_MOST_MOVES = 16  # each takes six lines
_ANY_ADDRESS = re.compile(r"((?:permit|deny) \w+ (?:host \S+ |\S+/\d+ |[\d.]+ [\d.]+ )?)any((?: .*)?)")
_HALVES = {4: ("0.0.0.0 127.255.255.255", "128.0.0.0 127.255.255.255"), 6: ("::/1", "8000::/1")}


class NoRoom(Exception):
    def __init__(self, after: int) -> None:
        self.after = after


@dataclass
class Edit:
    """After any renumbering, insertions go from the top down, and then deletions from the bottom up.

    That way every packet gets its old verdict or its new one at every moment.
    """

    inserts: Numbered = field(default_factory=dict)
    deletes: list[int] = field(default_factory=list)
    renumber_by: int | None = None

    def __len__(self) -> int:
        return len(self.inserts) + len(self.deletes)

    def applied_to(self, held: Listing) -> Listing:
        after = Listing(dict(held.entries))
        if self.renumber_by:
            after.renumber(self.renumber_by)
        after.insert(self.inserts)
        after.delete(self.deletes)
        return after

    def insert_groups(self) -> Iterator[Numbered]:
        """A router carries on after a refused line, so entries of another action wait for these."""
        for _, alike in groupby(self.inserts.items(), key=lambda item: item[1][0]):
            yield dict(alike)


def number(runs: Sequence[Run]) -> Listing:
    """A new list, with as much room between its entries as round numbers allow."""
    entries = [entry for run in runs for entry in run.entries]
    step = _step(len(entries))
    return Listing(dict(zip(range(step, step * len(entries) + 1, step), entries, strict=True)))


def refit(unbound: Listing, runs: Sequence[Run]) -> Listing | None:
    """A new list that shares as many numbers as it can with one that no packet meets."""
    kept = _kept(unbound, runs)
    try:
        return Listing({number: entry for entry, number in kept.items()} | _place(runs, kept, unbound))
    except NoRoom:
        return None


def edit(held: Listing, runs: Sequence[Run], family: Family) -> list[Edit] | None:
    """The edits to make in turn, or None if it takes a swap."""
    try:
        return _edit(held, runs, family)
    except NoRoom as full:
        after = full.after
    with suppress(NoRoom):
        if family == 6:
            return _make_room(held, runs, after)
        step = _step(len(held))
        if steps := _edit(Edit(renumber_by=step).applied_to(held), runs, family):
            steps[0].renumber_by = step
            return steps
    return None


def pack(held: Listing, entries: Sequence[str], first: int) -> Numbered:
    """Additions to the run that starts at `first` take its lowest free numbers, and so use them all."""
    return {(first := held.free_after(first)): entry for entry in entries}


def spread(held: Listing, entries: Sequence[str], low: int, high: int) -> Numbered:
    """New runs keep clear of their neighbours. Raises NoRoom unless they, and `low`, stay below `high`."""
    stride, number = max(1, min(10**6, (high - low) // (len(entries) + 1))), low
    placed = {(number := held.free_after(number + stride - 1)): entry for entry in entries}
    if number >= high:
        raise NoRoom(min(low, high - 1))
    return placed


def _edit(
    held: Listing, runs: Sequence[Run], family: Family, also: Collection[str] = ()
) -> list[Edit] | None:
    """Entries in `also` are moved even if they could stay."""
    kept = _kept(held, runs)
    fresh = (entry for run in runs for entry in run.entries if entry not in kept)
    if moving := {*also, *filter(held.find, fresh)}:
        return _move(held, runs, family, moving)
    staying = set(kept.values())
    made = Edit(_place(runs, kept, held), [n for n in reversed(held.numbers) if n not in staying])
    return [made] if made else []


def _move(held: Listing, runs: Sequence[Run], family: Family, moving: set[str]) -> list[Edit] | None:
    """A router holds an entry only once, so while one moves, its two halves stand in for it."""
    if len(held) <= _SHORT_LIST or len(moving) > _MOST_MOVES:
        return None
    halves = {entry: _halves(entry, family) for entry in moving}
    wanted = {entry for run in runs for entry in run.entries}
    stand_ins = [half for pair in halves.values() for half in pair]
    if len(set(stand_ins)) < 2 * len(moving) or any(held.find(half) or half in wanted for half in stand_ins):
        return None
    meanwhile = [Run(run.owner, [h for e in run.entries for h in halves.get(e, (e,))]) for run in runs]
    if not (first := _edit(held, meanwhile, family)) or len(first) > 1:
        return None
    second = _edit(first[0].applied_to(held), runs, family)
    return second and first + second


def _make_room(held: Listing, runs: Sequence[Run], after: int) -> list[Edit] | None:
    """IPv6 lists cannot be resequenced, so the entries around a gap that is full move apart."""
    numbers, wanted = [0, *held.numbers, LAST_SEQUENCE], {entry for run in runs for entry in run.entries}
    gap = bisect_right(numbers, after)
    for reach in range(1, _MOST_MOVES // 2 + 1):
        low, *around, high = numbers[max(0, gap - reach - 1) : gap + reach + 1]
        if high - low > 100 * reach:
            entries = wanted.intersection(held.entries[number] for number in around)
            with suppress(NoRoom):
                return _edit(held, runs, 6, [entry for entry in entries if _halves(entry, 6)])
    return None


def _halves(entry: str, family: Family) -> list[str]:
    """Two entries that together match the same packets, if it has an `any` to split."""
    found = _ANY_ADDRESS.fullmatch(entry)
    return [found[1] + half + found[2] for half in _HALVES[family]] if found else []


def _kept(held: Listing, runs: Sequence[Run]) -> dict[str, int]:
    """The most entries that can stay where they are."""
    places = {entry: index for index, run in enumerate(runs) for entry in run.entries}
    shared = [(entry, number) for number in held.numbers if (entry := held.entries[number]) in places]
    return dict(shared[index] for index in longest_ordered([places[entry] for entry, _ in shared]))


def _step(count: int) -> int:
    return int(10 ** min(6, len(str(LAST_SEQUENCE // (count + 2))) - 1))


def _place(runs: Sequence[Run], kept: Mapping[str, int], held: Listing) -> Numbered:
    """Free numbers for the new entries, from the top down."""
    inserts: Numbered = {}
    low, waiting = 0, list[str]()
    for run in runs:
        fresh = [entry for entry in run.entries if entry not in kept]
        if numbers := [kept[entry] for entry in run.entries if entry in kept]:
            packed = pack(held, fresh, min(numbers))
            inserts |= spread(held, waiting, low, min(numbers)) | packed
            low, waiting = max((*numbers, *packed)), []
        else:
            waiting += fresh
    return inserts | spread(held, waiting, low, LAST_SEQUENCE + 1)
