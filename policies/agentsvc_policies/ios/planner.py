"""What takes a router from the lists that it holds to those that are wanted.

A small change is an edit by sequence number. Anything else is built under a fresh name and swapped in. A
list's name is `NAME-N`, followed by `-ORIGINAL` if it has adopted the list that was bound there before.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.composition import EXEMPT
from agentsvc_policies.ios import compiler, edits
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.edits import Edit, Numbered
from agentsvc_policies.ios.layout import ADOPTED, REST, Layout
from agentsvc_policies.ios.output import Slot
from agentsvc_policies.model import Direction

_SMALL_EDIT = 100  # lines; beyond this, and half the list, a swap is no more work and takes effect at once


class Occupied(Exception):
    """A list that is not ours is bound where ours must go."""


class Site(NamedTuple):
    name: str
    slots: Mapping[Slot, Direction]  # where lists go, and which traffic passes there
    adopt: bool
    capacity: int

    def is_ours(self, name: str) -> bool:
        return bool(re.match(rf"{self.name}-\d+($|-)", name))

    def original(self, bound: str | None) -> str | None:
        """The list of somebody else's that is bound in a slot, or that ours has adopted there."""
        return bound if bound is None or not self.is_ours(bound) else "-".join(bound.split("-")[2:]) or None


class ListId(NamedTuple):
    family: Family
    name: str


@dataclass
class Held:
    bindings: dict[Slot, str] = field(default_factory=dict)
    lists: dict[ListId, Numbered] = field(default_factory=dict)  # ours
    originals: dict[ListId, list[str]] = field(default_factory=dict)


class Block(NamedTuple):
    """Configuration lines under one header; with no header, in global mode."""

    header: str | None
    lines: Sequence[str]

    def script(self) -> list[str]:
        return [self.header, *map(" ".__add__, self.lines), "exit"] if self.header else list(self.lines)


@dataclass
class Plan:
    """In the order of its fields: a list is edited once it has left the slots that it no longer suits."""

    families: Collection[Family]
    leftovers: list[ListId] = field(default_factory=list)
    builds: dict[ListId, Numbered] = field(default_factory=dict)
    swaps: dict[Slot, str | None] = field(default_factory=dict)
    edits: dict[ListId, Edit] = field(default_factory=dict)
    merges: dict[Slot, str | None] = field(
        default_factory=dict
    )  # slots that join an edited list, or that we leave
    retired: list[ListId] = field(default_factory=list)
    added: int = 0
    removed: int = 0
    entries: int = 0
    peak: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.leftovers or self.builds or self.swaps or self.edits or self.merges or self.retired)

    def blocks(self, held: Held) -> Iterator[Block]:
        yield removal(self.leftovers)
        yield from (insertion(each, entries) for each, entries in self.builds.items())
        yield from binding(self.swaps, held.bindings)
        for each, edit in self.edits.items():
            yield from (renumbering(each, edit), insertion(each, edit.inserts), deletion(each, edit))
        yield from binding(self.merges, held.bindings)
        yield removal(self.retired)


def plan(site: Site, layout: Layout, held: Held, families: Collection[Family]) -> Plan:
    made = _plan(site, layout, held, families, prefer_edits=False)
    return made if made.peak <= site.capacity else _plan(site, layout, held, families, prefer_edits=True)


def release(site: Site, held: Held) -> Plan:
    swaps = {slot: site.original(name) for slot, name in held.bindings.items() if site.is_ours(name)}
    return Plan((4, 6), swaps=swaps, retired=list(held.lists))


def insertion(each: ListId, entries: Numbered) -> Block:
    prefix = "" if each.family == 4 else "sequence "
    return Block(
        compiler.header(*each), [f"{prefix}{sequence} {entry}" for sequence, entry in entries.items()]
    )


def deletion(each: ListId, edit: Edit) -> Block:
    prefix = "no " if each.family == 4 else "no sequence "
    return Block(compiler.header(*each), [f"{prefix}{sequence}" for sequence in edit.deletes])


def renumbering(each: ListId, edit: Edit) -> Block:
    step = edit.renumber_by
    return Block(None, [f"ip access-list resequence {each.name} {step} {step}"] if step else [])


def removal(lists: Sequence[ListId]) -> Block:
    return Block(None, [f"no {compiler.header(*each)}" for each in lists])


def binding(wanted: Mapping[Slot, str | None], bound: Mapping[Slot, str]) -> list[Block]:
    """A new binding replaces the old one, so nothing is unbound first."""
    blocks = []
    for slot, name in wanted.items():
        command = "ip access-group" if slot.family == 4 else "ipv6 traffic-filter"
        line = f"{command} {name} {slot.way}" if name else f"no {command} {bound[slot]} {slot.way}"
        blocks.append(Block(f"interface {slot.interface}", [line]))
    return blocks


class _Group(NamedTuple):
    """Slots that are to hold equal lists, and so share one."""

    family: Family
    original: str | None
    runs: list[Run]
    slots: list[Slot]


def _plan(site: Site, layout: Layout, held: Held, families: Collection[Family], prefer_edits: bool) -> Plan:
    made = Plan(families)
    bound = {slot: name for slot, name in held.bindings.items() if slot.family in families}
    in_use = {ListId(slot.family, name) for slot, name in bound.items()}
    made.leftovers = [each for each in held.lists if each.family in families and each not in in_use]
    names = {each.name for each in held.lists} | set(held.bindings.values())
    final: dict[ListId, int] = {}
    wanted, incidental = set[str](), set[str]()
    for group in _groups(site, layout, held, families):
        size = sum(len(run.entries) for run in group.runs)
        for run in group.runs:
            (incidental if run.owner in (EXEMPT, ADOPTED, REST) else wanted).update(run.entries)
        current = (ListId(group.family, bound[slot]) for slot in group.slots if slot in bound)
        base = next((each for each in current if held.lists.get(each) and each not in final), None)
        edit = edits.edit(held.lists[base], group.runs, can_renumber=group.family == 4) if base else None
        if base and edit is not None and (prefer_edits or len(edit) <= max(_SMALL_EDIT, size // 2)):
            made.edits |= {base: edit} if edit else {}
            rebinding = made.merges if edit else made.swaps
        else:
            number = next(
                n for n in count(1) if not any(re.match(rf"{site.name}-{n}($|-)", name) for name in names)
            )
            base = ListId(group.family, "-".join(filter(None, (site.name, str(number), group.original))))
            names.add(base.name)
            made.builds[base], rebinding = edits.number(group.runs), made.swaps
        rebinding.update({slot: base.name for slot in group.slots if bound.get(slot) != base.name})
        final[base] = size
    left = {slot: name for slot, name in bound.items() if site.is_ours(name) and slot not in site.slots}
    made.merges |= {slot: site.original(name) for slot, name in left.items()}
    made.retired = [each for each in held.lists if each in in_use and each not in final]

    before = {entry for each, entries in held.lists.items() if each in in_use for entry in entries.values()}
    made.added, made.removed = len(wanted - before), len(before - wanted - incidental - _endings(families))
    untouched = sum(len(entries) for each, entries in held.lists.items() if each.family not in families)
    made.entries = untouched + sum(final.values())
    if growth := sum(map(len, made.builds.values())) + sum(len(edit.inserts) for edit in made.edits.values()):
        present = (held.lists.get(each) or held.originals.get(each) or () for each in in_use)
        made.peak = untouched + sum(map(len, present)) + growth
    return made


def _endings(families: Collection[Family]) -> set[str]:
    return set(map(compiler.permit_the_rest, families))


def _groups(site: Site, layout: Layout, held: Held, families: Collection[Family]) -> list[_Group]:
    groups: list[_Group] = []
    computed: dict[tuple[Family, Direction, str | None], list[Run]] = {}
    for slot, direction in site.slots.items():
        if slot.family not in families:
            continue
        bound = held.bindings.get(slot)
        original, ours = site.original(bound), bound is not None and site.is_ours(bound)
        if (key := (slot.family, direction, original)) not in computed:
            adopted = held.originals.get(ListId(slot.family, original or ""), [])
            computed[key] = layout.runs(slot.family, direction, adopted)
        runs = computed[key]
        own = [run for run in runs if run.owner not in (EXEMPT, ADOPTED, REST)]
        if not ours and not any(original or run.entries[0].startswith("deny") for run in own):
            continue  # with no list of ours there, packets already get these verdicts
        if original and not ours and not site.adopt:
            where = f"{original} is already bound {slot.way} on {slot.interface}"
            raise Occupied(f"{where}; set `adopt: true` to keep it below the policies")
        if original and not held.originals.get(ListId(slot.family, original)):
            raise Occupied(
                f"the list {original}, of {slot.interface}, is empty or missing; fill it, or unbind it"
            )
        same = (g for g in groups if g[:2] == (slot.family, original) and _entries(g.runs) == _entries(runs))
        if group := next(same, None):
            group.slots.append(slot)
        else:
            groups.append(_Group(slot.family, original, runs, [slot]))
    return groups


def _entries(runs: list[Run]) -> list[list[str]]:
    return [run.entries for run in runs]
