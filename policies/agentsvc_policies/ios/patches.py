"""Planning a small change from the entries that changed, without walking the lists.

It holds only while the lists are as the layout was when it last settled. Whatever is not a plain addition or
removal is left to the planner, which looks at everything.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.composition import EXEMPT
from agentsvc_policies.ios import compiler, edits
from agentsvc_policies.ios.edits import Edit, NoRoom
from agentsvc_policies.ios.entries import identity
from agentsvc_policies.ios.held import LAST_SEQUENCE, Held, ListId, Listing, Numbered, Site
from agentsvc_policies.ios.layout import Claim, Claims, Layout, Rank
from agentsvc_policies.model import Direction

_MOST_CHANGES = 2000  # beyond this, looking at everything is no slower
_TOP: Rank = (-(10**6), 0, "", 0)
_BOTTOM: Rank = (1, 0, "", 0)


class Patch(NamedTuple):
    edits: dict[ListId, Edit]
    added: int
    removed: int


class _Change(NamedTuple):
    """Entries, each with its rank."""

    coming: dict[str, Rank]
    going: dict[str, Rank]


class _NotPlain(Exception):
    pass


def patch(site: Site, layout: Layout, held: Held, family: Family) -> Patch | None:
    if len(layout.changed[family]) > _MOST_CHANGES:
        return None
    changes: dict[ListId, _Change] = {}
    made: dict[ListId, Edit] = {}
    try:
        for each, direction in _uses(site, held, family):
            change = _change(layout, family, direction)
            if each in held.lists:
                changes[each], edit = change, _edit(site, layout, held, each, direction, change)
                if made.setdefault(each, edit) != edit:
                    return None  # a shared list must part
            elif any(change):
                return None  # a slot needs its first list
    except (_NotPlain, NoRoom):
        return None
    sizes = {each: len(held.lists[each]) + len(e.inserts) - len(e.deletes) for each, e in made.items()}
    if any(sizes[a] == sizes[b] and changes[a] != changes[b] for a, b in combinations(made, 2)):
        return None  # they may have become equal, and so one list
    lists = [(held.lists[each], change) for each, change in changes.items()]
    coming = {entry for _, change in lists for entry in change.coming}
    going = {entry for _, change in lists for entry in change.going} - coming
    return Patch(
        {each: edit for each, edit in made.items() if edit},
        added=sum(not any(listing.has(entry) for listing, _ in lists) for entry in coming),
        removed=sum(all(e in change.going or not listing.has(e) for listing, change in lists) for e in going),
    )


def _uses(site: Site, held: Held, family: Family) -> set[tuple[ListId, Direction]]:
    slots = (item for item in site.slots.items() if item[0].family == family)
    return {(ListId(family, held.bindings.get(slot, "")), direction) for slot, direction in slots}


def _change(layout: Layout, family: Family, direction: Direction) -> _Change:
    change = _Change({}, {})
    for key, before in layout.changed[family].items():
        now = layout.claims[family].get(key, ())
        if any(c.owner == EXEMPT or not layout.is_one_run(family, c.rank) for c in {*before} ^ {*now}):
            raise _NotPlain
        old, new = _first(before, direction), _first(now, direction)
        if old and new:
            if (old.rank, old.logs) != (new.rank, new.logs):
                raise _NotPlain
        elif claim := old or new:
            (change.going if old else change.coming)[key + " log" * claim.logs] = claim.rank
    return change


def _first(claims: Claims, direction: Direction) -> Claim | None:
    return next((claim for claim in claims if claim.direction in ("both", direction)), None)


def _edit(
    site: Site, layout: Layout, held: Held, each: ListId, direction: Direction, change: _Change
) -> Edit:
    family, listing = each.family, held.lists[each]
    adopted = held.originals.get(ListId(family, site.original(each.name) or ""), [])
    standing = layout.standing(family, bool(adopted))
    unclaimed = {*standing, *map(identity, adopted), compiler.permit_the_rest(family)}
    deletes = {listing.find(entry) or 0 for entry in change.going}
    if 0 in deletes or not unclaimed.isdisjoint(map(identity, (*change.coming, *change.going))):
        raise _NotPlain

    def rank_at(number: int) -> Rank:
        if (key := identity(listing.entries[number])) in standing:
            return _TOP
        claim = _first(layout.changed[family].get(key, layout.claims[family].get(key, ())), direction)
        return claim.rank if claim else _BOTTOM

    return Edit(_place(listing, change.coming, rank_at), sorted(deletes, reverse=True))


def _place(listing: Listing, coming: Mapping[str, Rank], rank_at: Callable[[int], Rank]) -> Numbered:
    by_rank = defaultdict(list)
    for entry, rank in sorted(coming.items()):
        by_rank[rank].append(entry)
    numbers, inserts = listing.numbers, Numbered()
    for rank, entries in sorted(by_rank.items()):
        start, stop = bisect_left(numbers, rank, key=rank_at), bisect_right(numbers, rank, key=rank_at)
        high = numbers[stop] if stop < len(numbers) else LAST_SEQUENCE + 1
        if start < stop:
            inserts |= edits.pack(listing, entries, numbers[start])
        else:
            low = max(numbers[start - 1] if start else 0, next(reversed(inserts), 0))
            inserts |= edits.spread(listing, entries, low, high)
        if next(reversed(inserts)) >= high:
            raise _NotPlain
    return inserts
