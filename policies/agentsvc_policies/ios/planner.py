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
from agentsvc_policies.ios import compiler, edits, patches
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.edits import Edit
from agentsvc_policies.ios.held import Draft, Held, ListId, Numbered, Site
from agentsvc_policies.ios.layout import ADOPTED, REST, Layout
from agentsvc_policies.ios.output import Slot
from agentsvc_policies.model import Direction

_SMALL_EDIT = 100  # lines; beyond this, and half the list, a swap is no more work and takes effect at once


class Occupied(Exception):
    """A list that is not ours is bound where ours must go."""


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
    stray_file: str | None = None
    leftovers: list[ListId] = field(default_factory=list)
    builds: dict[ListId, Draft] = field(default_factory=dict)
    swaps: dict[Slot, str | None] = field(default_factory=dict)
    edits: dict[ListId, list[Edit]] = field(default_factory=dict)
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
        lists = self.leftovers or self.builds or self.edits or self.retired
        return not (lists or self.swaps or self.merges or self.stray_file)

    def blocks(self, held: Held) -> Iterator[Block]:
        yield Block(None, [file_removal(self.stray_file)] if self.stray_file else [])
        yield removal(self.leftovers)
        for each, draft in self.builds.items():
            yield from (deletion(each, draft.unwanted()), insertion(each, draft.missing()))
        yield from binding(self.swaps, held.bindings)
        for each, steps in self.edits.items():
            for edit in steps:
                yield from (
                    renumbering(each, edit),
                    insertion(each, edit.inserts),
                    deletion(each, edit.deletes),
                )
        yield from binding(self.merges, held.bindings)
        yield removal(self.retired)


def plan(
    site: Site, layout: Layout, held: Held, families: Collection[Family], in_step: Collection[Family] = ()
) -> Plan:
    """Lists of the families `in_step` are known to be as the layout was when it last settled."""
    patched = {
        family: patch
        for family in families
        if family in in_step
        and (patch := patches.patch(site, layout, held, family))
        and all(_is_small([edit], len(held.lists[each])) for each, edit in patch.edits.items())
    }
    for prefer_edits in (False, True):
        made = _plan(site, layout, held, set(families) - patched.keys(), prefer_edits)
        made.families, made.stray_file = families, held.stray_file
        for patch in patched.values():
            made.edits |= {each: [edit] for each, edit in patch.edits.items()}
            made.added, made.removed = made.added + patch.added, made.removed + patch.removed
            made.entries += sum(len(edit.inserts) - len(edit.deletes) for edit in patch.edits.values())
        made.peak = _peak(made, held)
        if made.peak <= site.capacity:
            break
    return made


def release(site: Site, held: Held) -> Plan:
    swaps = {slot: site.original(name) for slot, name in held.bindings.items() if site.is_ours(name)}
    return Plan((4, 6), held.stray_file, swaps=swaps, retired=[*held.lists, *held.drafts])


def insertion(each: ListId, entries: Numbered) -> Block:
    prefix = "" if each.family == 4 else "sequence "
    return Block(
        compiler.header(*each), [f"{prefix}{sequence} {entry}" for sequence, entry in entries.items()]
    )


def deletion(each: ListId, numbers: Sequence[int]) -> Block:
    prefix = "no " if each.family == 4 else "no sequence "
    return Block(compiler.header(*each), [f"{prefix}{sequence}" for sequence in numbers])


def renumbering(each: ListId, edit: Edit) -> Block:
    step = edit.renumber_by
    return Block(None, [f"ip access-list resequence {each.name} {step} {step}"] if step else [])


def removal(lists: Sequence[ListId]) -> Block:
    return Block(None, [f"no {compiler.header(*each)}" for each in lists])


def file_removal(file: str) -> str:
    return f"delete /force {file}"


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
    names = {each.name for each in (*held.lists, *held.drafts)} | set(held.bindings.values())
    final: dict[ListId, int] = {}
    wanted, incidental = set[str](), set[str]()
    for group in _groups(site, layout, held, families):
        size = sum(len(run.entries) for run in group.runs)
        for run in group.runs:
            (incidental if run.owner in (EXEMPT, ADOPTED, REST) else wanted).update(run.entries)
        current = (ListId(group.family, bound[slot]) for slot in group.slots if slot in bound)
        base = next((each for each in current if held.lists.get(each) and each not in final), None)
        steps = edits.edit(held.lists[base], group.runs, group.family) if base else None
        if base and steps is not None and (prefer_edits or _is_small(steps, size)):
            made.edits |= {base: steps} if steps else {}
            rebinding = made.merges if steps else made.swaps
        elif resumed := next(_resumable(site, held, group, final), None):
            base, rebinding = resumed[0], made.swaps
            made.builds[base] = resumed[1]
        else:
            number = next(
                n for n in count(1) if not any(re.match(rf"{site.name}-{n}($|-)", name) for name in names)
            )
            base = ListId(group.family, "-".join(filter(None, (site.name, str(number), group.original))))
            names.add(base.name)
            made.builds[base], rebinding = Draft(edits.number(group.runs), {}), made.swaps
        rebinding.update({slot: base.name for slot in group.slots if bound.get(slot) != base.name})
        final[base] = size
    left = {slot: name for slot, name in bound.items() if site.is_ours(name) and slot not in site.slots}
    made.merges |= {slot: site.original(name) for slot, name in left.items()}
    made.retired = [each for each in held.lists if each in in_use and each not in final]
    made.leftovers += (  # a longer build has taken its place; a short one is only overtaking it
        each
        for each, draft in held.drafts.items()
        if each not in final
        and any(new.family == each.family and final[new] >= len(draft.sent) for new in made.builds)
    )

    before = {entry for each in in_use & held.lists.keys() for entry in held.lists[each].entries.values()}
    made.added, made.removed = len(wanted - before), len(before - wanted - incidental - _endings(families))
    untouched = sum(len(entries) for each, entries in held.lists.items() if each.family not in families)
    made.entries = untouched + sum(final.values())
    return made


def _is_small(steps: Sequence[Edit], size: int) -> bool:
    return sum(map(len, steps)) <= max(_SMALL_EDIT, size // 2)


def _resumable(
    site: Site, held: Held, group: _Group, used: Collection[ListId]
) -> Iterator[tuple[ListId, Draft]]:
    """Interrupted builds that it takes fewer lines to finish than to start afresh."""
    for each, begun in held.drafts.items():
        suits = each not in used and (each.family, site.original(each.name)) == group[:2]
        if suits and (whole := edits.refit(begun.whole, group.runs)):
            draft = Draft(whole, dict(begun.sent))
            if 2 * len(draft.unwanted()) < len(draft.sent):
                yield each, draft


def _peak(made: Plan, held: Held) -> int:
    growth = sum(len(draft.whole) for draft in made.builds.values())
    growth += sum(len(edit.inserts) for steps in made.edits.values() for edit in steps)
    in_use = {ListId(slot.family, name) for slot, name in held.bindings.items()}
    present = (held.lists.get(each) or held.originals.get(each) or () for each in in_use)
    return growth and growth + sum(map(len, present))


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
        same = (g for g in groups if g[:2] == (slot.family, original) and _alike(g.runs, runs))
        if group := next(same, None):
            group.slots.append(slot)
        else:
            groups.append(_Group(slot.family, original, runs, [slot]))
    return groups


def _alike(one: list[Run], other: list[Run]) -> bool:
    return len(one) == len(other) and all(
        a.entries == b.entries or set(a.entries) == set(b.entries) for a, b in zip(one, other, strict=True)
    )
