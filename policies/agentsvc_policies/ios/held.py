"""What a router is known to hold."""

import re
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.ios.entries import identity
from agentsvc_policies.ios.output import Slot
from agentsvc_policies.model import Direction

LAST_SEQUENCE = 2**31 - 1

Numbered = dict[int, str]  # entries by sequence number


@dataclass
class Listing:
    """One list, indexed so that neither a look-up nor a small change walks it."""

    entries: Numbered = field(default_factory=dict)  # in no order

    def __post_init__(self) -> None:
        self.numbers = sorted(self.entries)
        self.permits = sum(entry[0] == "p" for entry in self.entries.values())
        self._by_identity = dict(zip(map(identity, self.entries.values()), self.entries, strict=True))

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def ends(self) -> set[int]:
        return {*self.numbers[:1], *self.numbers[-1:]}

    def ordered(self) -> Numbered:
        return {number: self.entries[number] for number in self.numbers}

    def find(self, entry: str) -> int | None:
        """The number of this entry, or of one that a router would take for its duplicate."""
        return self._by_identity.get(identity(entry))

    def has(self, entry: str) -> bool:
        return self.entries.get(self.find(entry) or 0) == entry

    def free_after(self, number: int) -> int:
        numbers, start = self.numbers, bisect_right(self.numbers, number)
        taken = bisect_right(range(start, len(numbers)), number + 1 - start, key=lambda i: numbers[i] - i)
        return number + 1 + taken

    def insert(self, entries: Numbered) -> None:
        for number, entry in entries.items():
            insort(self.numbers, number)
            self.entries[number], self._by_identity[identity(entry)] = entry, number
            self.permits += entry[0] == "p"

    def delete(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            entry = self.entries.pop(number)
            del self.numbers[bisect_left(self.numbers, number)]
            self._by_identity.pop(identity(entry), None)
            self.permits -= entry[0] == "p"

    def renumber(self, step: int) -> None:
        self.entries = {step * place: self.entries[old] for place, old in enumerate(self.numbers, 1)}
        self.__post_init__()


class Draft(NamedTuple):
    """A list that is built unbound: all that it is to hold, and what the router has been sent so far."""

    whole: Listing
    sent: Numbered

    def missing(self) -> Numbered:
        return {n: entry for n, entry in self.whole.ordered().items() if self.sent.get(n) != entry}

    def unwanted(self) -> list[int]:
        return [n for n, entry in self.sent.items() if self.whole.entries.get(n) != entry]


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
    lists: dict[ListId, Listing] = field(default_factory=dict)  # ours
    originals: dict[ListId, list[str]] = field(default_factory=dict)
    drafts: dict[ListId, Draft] = field(default_factory=dict)  # builds that were interrupted
    stray_file: str | None = None  # an upload of ours, whose connection was cut
