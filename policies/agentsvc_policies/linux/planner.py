"""The steps that take a Linux device from what it holds to what is wanted, without a wrong verdict.

Old and new rules are lined up in one list. Additions are made from the top down, then removals from
the bottom up. A packet's first match is then always its old one or its new one: no rule below its new
match gains it before that match does, and no rule below its old match keeps it longer.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby, islice
from typing import NamedTuple

from agentsvc_policies.linux.lines import LIST, POOL, Line, Members, SetSpec, digest
from agentsvc_policies.linux.steps import (
    AddElements,
    Batch,
    CreateSet,
    DeleteElements,
    DeleteRule,
    DestroySet,
    Dialect,
    InsertRule,
    ListedRule,
    Listing,
    NewRule,
    ReplaceRules,
    Step,
    WriteFrame,
)
from agentsvc_policies.ordering import longest_ordered

HELPERS = ("refuse", "log_permit", "log_deny", "log_reject")
_ENTRY = "#"  # in a rule's comment: it counts as an entry itself, not through a set
_SAMPLE = 32
_SHORT_EDIT = 100
_MOST_DELETES = 5000  # past this many, and twice what stays, a new set is faster than deleting
_MOST_EDITS = 500  # past this many rule edits, and a quarter of the chain, the kernel refills it faster


@dataclass
class HeldSet:
    size: int  # negative if its elements are not known, so that it is never used again
    elements: set[str]
    source: Members | None = None  # what it was last made equal to


@dataclass
class Held:
    """What a device holds for one IP family, as last read or written."""

    listing: Listing = field(default_factory=Listing)
    sets: dict[str, HeldSet] = field(default_factory=dict)

    @property
    def is_sealed(self) -> bool:
        """Whether the rules are still as we left them."""
        return self.listing.seal.endswith(f" {self.listing.fingerprint}")


class SetChange(NamedTuple):
    name: str
    spec: SetSpec
    size: int
    is_new: bool
    add: Collection[str]
    delete: Collection[str]
    recheck: Collection[str]


@dataclass
class Plan:
    transactions: list[list[Step]]  # each must have taken effect before the next begins
    rules: list[NewRule]
    sets: list[SetChange]
    frame: str  # identifies the wanted hooks and helper chains
    writes_frame: bool
    writes_rules: bool
    added: int
    removed: int
    entries: int
    lines: int  # how many elements it adds or deletes
    edits: int  # and how many rules
    risk: frozenset[str]  # names what could lock us out: new hooks, or any rule that is not a block's

    @property
    def is_short_edit(self) -> bool:
        """At most one transaction, on a few elements of sets that are in use."""
        if self.writes_frame or self.writes_rules or len(self.transactions) > 1 or self.lines > _SHORT_EDIT:
            return False
        return all(
            isinstance(step, AddElements | DeleteElements) for steps in self.transactions for step in steps
        )

    def undo(self, dialect: Dialect, listing: Listing) -> list[Batch]:
        """Back to `listing` from any point of this plan, until it destroys the unused sets."""
        edited = [change for change in self.sets if not change.is_new]
        return [
            *(dialect.reversal(DeleteElements(each.name, each.delete)) for each in edited if each.delete),
            *dialect.restoration(listing, self.writes_frame),
            *(dialect.reversal(AddElements(each.name, each.add)) for each in edited if each.add),
        ]

    def settle(self, held: Held) -> None:
        """Record that the device's sets are now as planned."""
        kept = {}
        for change in self.sets:
            state = kept[change.name] = (
                HeldSet(change.size, set()) if change.is_new else held.sets[change.name]
            )
            state.elements.update(change.add)
            state.elements.difference_update(change.delete)
            state.source = change.spec.members
            state.source.touched = set()
        held.sets = kept


class _Row(NamedTuple):
    """A rule that stays (both), goes (`old` only) or comes (`new` only)."""

    old: ListedRule | None
    new: int | None  # an index into the wanted lines


def plan(dialect: Dialect, held: Held, lines: list[Line]) -> Plan:
    listing, sealed = held.listing, held.is_sealed
    live = listing.used & held.sets.keys()
    specs = {spec.stem: spec for line in lines for spec in line.sets}
    wanted = {id(spec.members) for spec in specs.values()}
    by_merit = sorted(held.sets, key=lambda name: (id(held.sets[name].source) in wanted, name in live))
    existing = {dialect.stem_of(name): name for name in by_merit}
    sets = {stem: _change(dialect, held, spec, existing.get(stem)) for stem, spec in specs.items()}
    while True:
        rules = [_rule(line, sets) for line in lines]
        rows = _line_up(listing.rules, rules, sealed)
        moved = _edited_but_moved(rows, lines, sets, live) if sealed else set()
        if not moved:
            break
        sets |= {stem: _change(dialect, held, specs[stem], None) for stem in moved}

    helpers = frozenset(helper for line in lines for helper in line.helpers) | (
        listing.chains.keys() & HELPERS
    )
    frame = dialect.frame_digest(helpers)
    writes_frame = not (sealed and listing.seal.startswith(f"{frame} "))
    prepare: list[Step] = [WriteFrame(helpers)] if writes_frame else []
    finish: list[Step] = []
    for change in sets.values():
        if change.is_new:
            prepare.append(CreateSet(change.name, change.spec.type, change.size, len(change.add)))
        if change.add and not (sealed and change.name in live):
            prepare.append(AddElements(change.name, change.add))
        if change.delete and not (sealed and change.name in live):
            (finish if change.name in live else prepare).append(DeleteElements(change.name, change.delete))
    dropped = held.sets.keys() - {change.name for change in sets.values()}
    in_place = {stem: c for stem, c in sets.items() if sealed and c.name in live and (c.add or c.delete)}
    if not writes_frame and _adds_one_verdict(rows, lines, in_place):
        prepare += (AddElements(change.name, change.add) for change in in_place.values() if change.add)
        in_place = {stem: change._replace(add=()) for stem, change in in_place.items()}
    transactions = [prepare, *_in_safe_order(rows, lines, rules, in_place), finish]
    transactions.append([DestroySet(name) for name in sorted(dropped)])

    lists = [change for change in sets.values() if change.spec.role == LIST]
    added = sum(len(each.add if each.name in live else each.spec.members.counts) for each in lists)
    removed = sum(len(each.delete) for each in lists if each.name in live)
    for name in dropped:
        if dialect.role_of(name) == LIST and name in live:
            stem, elements = dialect.stem_of(name) or "", held.sets[name].elements
            carried = sum(map(elements.__contains__, specs[stem].members.counts)) if stem in specs else 0
            added, removed = added - carried, removed + len(elements) - carried
    before = {rule.comment for rule in listing.rules if _ENTRY in rule.comment}
    after = {rule.comment for rule in rules if _ENTRY in rule.comment}
    edits = [old.comment for old, new in rows if old and new is None]
    edits += (rules[new].comment for old, new in rows if not old and new is not None)
    risky = [comment for comment in edits if not comment.startswith(POOL)]
    return Plan(
        transactions=[steps for steps in transactions if steps],
        rules=rules,
        sets=list(sets.values()),
        frame=frame,
        writes_frame=writes_frame,
        writes_rules=any(row.old is None or row.new is None for row in rows),
        added=added + len(after - before),
        removed=removed + len(before - after),
        entries=sum(len(change.spec.members.counts) for change in lists) + len(after),
        lines=sum(
            len(each.add if each.name in live else each.spec.members.counts) + len(each.delete)
            for each in sets.values()
        ),
        edits=len(edits),
        risk=frozenset([*risky, *[frame] * writes_frame]),
    )


def sample(elements: Collection[str]) -> list[str]:
    """All of a few elements, or a spread of many; for reading back what should not have changed."""
    return list(islice(elements, 0, None, len(elements) // _SAMPLE + 1))


def _change(dialect: Dialect, held: Held, spec: SetSpec, name: str | None) -> SetChange:
    """Edit the set called `name`. Make a new one if there is none, it is too small, or that is quicker."""
    wanted = spec.members.counts.keys()
    if name:
        state = held.sets[name]
        named: Collection[str] = wanted
        if state.source is spec.members and spec.members.touched is not None:
            named = spec.members.touched
            delete = [element for element in named if element not in wanted and element in state.elements]
        else:
            delete = list(state.elements.difference(spec.members.counts))
        add = [element for element in named if element not in state.elements and element in wanted]
        mostly_gone = len(delete) > _MOST_DELETES + 2 * len(wanted)
        if len(state.elements) + len(add) <= state.size and not mostly_gone:
            recheck = [
                element for element in sample(named) if element in state.elements and element in wanted
            ]
            return SetChange(name, spec, state.size, False, add, delete, recheck)
    name = next(
        n for generation in count() if (n := dialect.set_name(spec.stem, generation)) not in held.sets
    )
    return SetChange(name, spec, dialect.set_size(spec.stem, len(wanted)), True, list(wanted), [], [])


def _rule(line: Line, sets: dict[str, SetChange]) -> NewRule:
    text = line.text
    for spec in line.sets:
        text = text.replace(f"<{spec.stem}>", sets[spec.stem].name)
    return NewRule(text, f"{line.label[:100]} {_ENTRY if line.is_entry else '='}{digest(text)}")


def _line_up(old: list[ListedRule], new: list[NewRule], trusted: bool) -> list[_Row]:
    """Both lists in one, keeping as many rules in place as their order allows."""
    if [rule.comment for rule in old] == [rule.comment for rule in new] and trusted:
        return [_Row(rule, index) for index, rule in enumerate(old)]
    places = {rule.comment: index for index, rule in enumerate(old)} if trusted else {}
    shared = [(index, places.pop(rule.comment)) for index, rule in enumerate(new) if rule.comment in places]
    kept = dict(shared[n] for n in longest_ordered([place for _, place in shared]))
    rows: list[_Row] = []
    done = 0
    for index in range(len(new)):
        if index in kept:
            rows += (_Row(rule, None) for rule in old[done : kept[index]])
            done = kept[index] + 1
        rows.append(_Row(old[kept[index]] if index in kept else None, index))
    return rows + [_Row(rule, None) for rule in old[done:]]


def _edited_but_moved(
    rows: list[_Row], lines: list[Line], sets: dict[str, SetChange], live: set[str]
) -> set[str]:
    """Sets that cannot be edited in place, because the edit would also show at their old position."""
    arriving = (
        sets[spec.stem] for old, new in rows if old is None and new is not None for spec in lines[new].sets
    )
    return {change.spec.stem for change in arriving if change.name in live and (change.add or change.delete)}


def _adds_one_verdict(rows: list[_Row], lines: list[Line], in_place: dict[str, SetChange]) -> bool:
    """Then the order of the additions does not matter, and all the sets can be filled in one step."""
    growing = {stem for stem, change in in_place.items() if change.add}
    actions = {
        lines[new].action
        for old, new in rows
        if new is not None and (old is None or any(spec.stem in growing for spec in lines[new].sets))
    }
    return len(actions) == 1 and "limit" not in actions


def _in_safe_order(
    rows: list[_Row], lines: list[Line], rules: list[NewRule], in_place: dict[str, SetChange]
) -> Iterator[list[Step]]:
    """Rule edits that follow each other are one transaction, and so are set edits with one action."""
    coming: list[tuple[str | None, int | Step]] = []
    going: list[tuple[str | None, int | Step]] = []
    for number, (old, new) in enumerate(rows):
        if old is None or new is None:
            (going if old else coming).append((None, number))
            continue
        for spec in lines[new].sets:
            if change := in_place.pop(spec.stem, None):
                if change.add:
                    coming.append((f"add {lines[new].action}", AddElements(change.name, change.add)))
                if change.delete:
                    going.append((f"delete {lines[new].action}", DeleteElements(change.name, change.delete)))
    present = [row.old is not None for row in rows]
    edits = sum(row.old is None or row.new is None for row in rows)
    for _, alike in groupby([*coming, *reversed(going)], key=lambda item: item[0]):
        items = [item for _, item in alike]
        numbers = {item for item in items if isinstance(item, int)}
        if not numbers:
            yield [item for item in items if not isinstance(item, int)]
        elif len(numbers) == edits and edits > max(_MOST_EDITS, len(rows) // 4):
            yield [ReplaceRules(rules)]
        else:
            yield _edit_rules(rows, rules, present, numbers)


def _edit_rules(rows: list[_Row], rules: list[NewRule], present: list[bool], numbers: set[int]) -> list[Step]:
    """Insert or delete the rows in `numbers`. Insertions come first, as they name old rules' handles."""
    inserts: list[Step] = []
    deletes: list[Step] = []
    following: list[str | None] = [None] * (len(rows) + 1)
    for number in reversed(range(len(rows))):
        old = rows[number].old
        following[number] = old.handle if old and present[number] else following[number + 1]
    position = 0
    for number, (old, new) in enumerate(rows):
        if number in numbers and new is not None:
            inserts.append(InsertRule(rules[new], position, following[number]))
            present[number] = True
        if number in numbers and old:
            deletes.append(DeleteRule(position - len(deletes), old.handle))
            present[number] = False
            position += 1
        position += present[number]
    return inserts + deletes
