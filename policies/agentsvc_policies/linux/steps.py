"""What a Linux device holds, the steps that change it, and what a platform must supply."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.linux.lines import CONSTANT, LIST, METER, Clause, Line, Site, digest
from agentsvc_policies.model import Policy


class ListedRule(NamedTuple):
    comment: str
    text: str  # as the device prints it, without counters
    handle: str = ""
    packets: int = 0
    bytes: int = 0


@dataclass
class Listing:
    """Everything of ours that a device holds for one IP family, apart from set elements."""

    rules: list[ListedRule] = field(default_factory=list)
    frame: list[str] = field(default_factory=list)  # hooks and helper chains, as the device prints them
    chains: dict[str, str] = field(default_factory=dict)  # by name; the value is the platform's own
    sets: dict[str, int] = field(default_factory=dict)  # name, and how many elements it can take
    hooked: bool = False
    seal: str = ""
    seals: int = 0  # with the older ones that stand before it

    @property
    def used(self) -> set[str]:
        """Among other words, the names of the sets that rules use."""
        return set(" ".join(rule.text for rule in self.rules).replace(" @", " ").split())

    @property
    def fingerprint(self) -> str:
        return digest("\n".join([*self.frame, *(rule.text for rule in self.rules)]))


class NewRule(NamedTuple):
    text: str
    comment: str


class WriteFrame(NamedTuple):
    helpers: frozenset[str]


class CreateSet(NamedTuple):
    name: str
    type: str
    size: int
    filling: int  # how many elements it is about to get


class AddElements(NamedTuple):
    name: str
    elements: Collection[str]


class DeleteElements(NamedTuple):
    name: str
    elements: Collection[str]


class DestroySet(NamedTuple):
    name: str


class InsertRule(NamedTuple):
    rule: NewRule
    position: int  # counted from 0, in the chain as earlier steps left it
    before: str | None  # the handle of the next rule that was already there


class DeleteRule(NamedTuple):
    position: int
    handle: str


class ReplaceRules(NamedTuple):
    rules: Sequence[NewRule]


class Seal(NamedTuple):
    """Note on the device how it printed our rules, so that any later edit shows, even after a restart."""

    text: str


SetStep = CreateSet | AddElements | DeleteElements | DestroySet
Step = WriteFrame | SetStep | InsertRule | DeleteRule | ReplaceRules | Seal


class Batch(NamedTuple):
    """Input for one run of a tool."""

    tool: str
    lines: list[str]


class Dialect(ABC):
    """How one platform writes and prints the rules of one IP family."""

    keys_on_pairs: ClassVar[bool]  # whether one set can hold a source and a destination together

    def __init__(self, site: Site, family: Family) -> None:
        self.site = site
        self.family = family
        self._frame_digests: dict[frozenset[str], str] = {}

    @classmethod
    @abstractmethod
    def check(cls, policy: Policy) -> None:
        """Raise InputError for anything in the policy that the platform cannot express."""

    @abstractmethod
    def prefixes(self, starts: list[str], length: int) -> list[str]:
        """Prefixes of one length as set elements."""

    @abstractmethod
    def element(self, addresses: Sequence[str], service: tuple[int, int] | None) -> str:
        """An element that is keyed on several fields."""

    @abstractmethod
    def set_size(self, stem: str, count: int) -> int:
        """How much room to give a new set of `count` elements."""

    @abstractmethod
    def lines(self, clause: Clause) -> Iterator[Line]: ...

    @abstractmethod
    def reassembly(self) -> Line:
        """A rule without effect, whose presence makes the kernel reassemble fragments before our hook."""

    @abstractmethod
    def batches(self, steps: Sequence[Step], listing: Listing) -> list[Batch]:
        """The commands for steps that may take effect together."""

    @abstractmethod
    def creation(self, step: CreateSet) -> Batch:
        """The commands for a set, on a device that may be bare."""

    @abstractmethod
    def removal(self, listing: Listing) -> list[Batch]:
        """The commands that take away everything in `listing`."""

    @abstractmethod
    def restoration(self, listing: Listing, writes_frame: bool) -> list[Batch]:
        """The commands that bring back the chains of `listing`, however far a change has got."""

    @abstractmethod
    def reversal(self, step: AddElements | DeleteElements) -> Batch:
        """The commands that undo the step, whether it has been taken wholly, partly or not at all."""

    @abstractmethod
    def script(self, batch: Batch) -> list[str]:
        """A batch as a person would run it."""

    @abstractmethod
    def parse_listing(self, text: str) -> Listing: ...

    @abstractmethod
    def parse_elements(self, text: str) -> dict[str, set[str]]: ...

    def frame_digest(self, helpers: frozenset[str]) -> str:
        if helpers not in self._frame_digests:
            self._frame_digests[helpers] = digest(str(self.batches([WriteFrame(helpers)], Listing())))
        return self._frame_digests[helpers]

    def set_name(self, stem: str, generation: int) -> str:
        return f"{self.site.name}_{stem}_{self.family}{generation:x}"

    def role_of(self, name: str) -> str:
        return (self.stem_of(name) or " ")[0]

    def stem_of(self, name: str) -> str | None:
        """The stem in the name of one of our sets; None for any other name."""
        rest = name.removeprefix(f"{self.site.name}_")
        ours = (
            rest != name
            and len(rest) == 15
            and rest[0] in (LIST, CONSTANT, METER)
            and rest[12:14] == f"_{self.family}"
        )
        return rest[:12] if ours else None
