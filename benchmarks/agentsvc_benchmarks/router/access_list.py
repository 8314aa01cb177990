"""One access list: its entries in order, and how each profile treats edits and prints them."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from agentsvc_benchmarks.router.rules import ALL_ONES, LAST_SEQUENCE, VERSION, Address, Kind, Rule, rule_text

_OVERFLOW = "% Exceeded maximum sequence number.\n"


@dataclass(eq=False, slots=True)
class Entry:
    sequence: int
    rule: Rule
    log: str
    remarks: tuple[str, ...]  # those that stand before it
    text: str = ""  # as `show` prints it, once it has


class Edit(NamedTuple):
    entry: Entry
    added: bool
    before: Entry | None = None


class AccessList:
    """Methods that edit return what the device prints, which is nothing when all is well."""

    def __init__(self, name: str, kind: Kind, xe: bool) -> None:
        self.name, self.kind, self.version = name, kind, VERSION[kind]
        self.entries: list[Entry] = []
        self.edits: list[Edit] | None = None  # kept only while the kernel holds the list
        self._xe = xe
        self._sequences: list[int] = []
        self._by_rule: dict[Rule, Entry] = {}
        self._source_masks: set[int] = set()
        self._last_remarks: tuple[str, ...] = ()

    @property
    def last(self) -> int:
        return self._sequences[-1] if self._sequences else 0

    @property
    def exists(self) -> bool:
        """An empty IPv6 list disappears, and an empty IPv4 list stays."""
        return self.version == 4 or bool(self.entries or self._last_remarks)

    def add(self, sequence: int | None, rule: Rule, log: str) -> str:
        if twin := self._by_rule.get(rule):
            return f"% Duplicate entry exists at sequence {twin.sequence}\n" if self._xe else ""
        if (sequence := sequence or self.last + 10) > LAST_SEQUENCE:
            return _OVERFLOW
        if (taken := self._index(sequence)) is not None:
            if not (self._xe and self.version == 6):
                return "% Duplicate sequence number\n" + "% Failed to add ace to access-list\n" * self._xe
            self._remove(taken)
        if self.kind == "standard" and (cover := self._cover(sequence, rule.source)):
            return (
                "% Access rule can't be configured at higher sequence num"
                f" as it is part of the existing rule at sequence num {cover.sequence}\n"
            )
        entry = self._by_rule[rule] = Entry(sequence, rule, log, self._last_remarks)
        self._last_remarks = ()
        self._source_masks.add(rule.source.mask)
        index = bisect_left(self._sequences, sequence)
        if self.edits is not None:
            self.edits.append(Edit(entry, True, self._at(index)))
        self._sequences.insert(index, sequence)
        self.entries.insert(index, entry)
        return ""

    def remove_sequence(self, sequence: int) -> None:
        if (index := self._index(sequence)) is not None:
            self._remove(index)

    def remove_rule(self, rule: Rule) -> None:
        if entry := self._by_rule.get(rule):
            self.remove_sequence(entry.sequence)

    def add_remark(self, text: str) -> None:
        self._last_remarks += (text[:100],)

    def remove_remark(self, text: str) -> None:
        self._last_remarks = tuple(remark for remark in self._last_remarks if remark != text)
        for entry in self.entries:
            if text in entry.remarks:
                entry.remarks = tuple(remark for remark in entry.remarks if remark != text)

    def resequence(self, start: int, step: int) -> str:
        sequences = range(start, start + step * len(self.entries), step)
        if sequences and sequences[-1] > LAST_SEQUENCE:
            return _OVERFLOW
        self._sequences = list(sequences)
        for entry, sequence in zip(self.entries, sequences, strict=True):
            entry.sequence = sequence
        return ""

    def shown(self, hits: Mapping[Entry, int]) -> Iterator[str]:
        """Its lines in `show access-lists`."""
        yield f"{'IPv6' if self.version == 6 else self.kind.title() + ' IP'} access list {self.name}"
        entries = self.entries
        if self.kind == "standard":
            entries = sorted(entries, key=lambda entry: entry.rule.source.mask != ALL_ONES[4])
        for entry in entries:
            if not (text := entry.text):
                text = entry.text = rule_text(entry.rule, entry.log, self.kind, self._xe, in_config=False)
            if count := hits.get(entry):
                text += f" ({count} match{'es' * (count > 1)})"
            yield (
                f"    {text} sequence {entry.sequence}"
                if self.version == 6
                else f"    {entry.sequence} {text}"
            )

    def configured(self) -> Iterator[str]:
        """Its lines in the running configuration."""
        classic = self.name.isdigit() and self.version == 4 and not self._xe and self.entries
        indent = f"access-list {self.name} " if classic else " "
        if not classic:
            yield (
                f"ipv6 access-list {self.name}"
                if self.version == 6
                else f"ip access-list {self.kind} {self.name}"
            )
        previous = 0
        for entry in self.entries:
            start = indent + self._number(entry.sequence, previous)
            for remark in entry.remarks:
                yield f"{start if self._xe else indent}remark {remark}"
            yield start + rule_text(entry.rule, entry.log, self.kind, self._xe, in_config=True)
            previous = entry.sequence
        for remark in self._last_remarks:
            yield f"{indent}{self._number(min(previous + 10, LAST_SEQUENCE), previous)}remark {remark}"

    def _number(self, sequence: int, previous: int) -> str:
        if self.version == 6:
            return f"sequence {sequence} " if self._xe or sequence != previous + 10 else ""
        return f"{sequence} " if self._xe else ""

    def _at(self, index: int) -> Entry | None:
        return self.entries[index] if index < len(self.entries) else None

    def _index(self, sequence: int) -> int | None:
        index = bisect_left(self._sequences, sequence)
        return index if self._sequences[index : index + 1] == [sequence] else None

    def _remove(self, index: int) -> None:
        entry = self.entries.pop(index)
        del self._sequences[index], self._by_rule[entry.rule]
        if self.edits is not None:
            self.edits.append(Edit(entry, False))
        if self._xe:  # its remarks go with it
            return
        if following := self._at(index):
            following.remarks = entry.remarks + following.remarks
        else:
            self._last_remarks = entry.remarks + self._last_remarks

    def _cover(self, sequence: int, source: Address) -> Entry | None:
        """An earlier entry of a standard list that already decides for this host."""
        if source.mask == ALL_ONES[4]:
            for mask in self._source_masks:
                for action in ("permit", "deny"):
                    entry = self._by_rule.get(Rule(action, Address(source.value & mask, mask)))
                    if entry and entry.sequence < sequence:
                        return entry
        return None
