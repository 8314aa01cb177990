"""The parts of a Linux firewall, in the form that both nftables and iptables take."""

from base64 import b64encode
from collections import Counter
from collections.abc import Collection, Sequence
from hashlib import blake2b
from typing import Literal, NamedTuple

from agentsvc_policies.model import Action, Direction, Match

_STEP = 20_000  # elements; other threads can run only between two steps


def digest(text: str) -> str:
    """Over 64 bits, in eleven characters that any device takes in a name."""
    return b64encode(blake2b(text.encode(), digest_size=9).digest(), b"xy")[:11].decode()


class Members:
    """The elements of one set, as the device prints them, each with the number of claims on it."""

    __slots__ = ("counts", "touched")

    def __init__(self, elements: Collection[str] = ()) -> None:
        self.counts = Counter(elements)
        self.touched: set[str] | None = None  # since it was last deployed; None if it never was

    def add(self, elements: Sequence[str]) -> None:
        for start in range(0, len(elements), _STEP):
            self.counts.update(elements[start : start + _STEP])
        if self.touched is not None:
            self.touched.update(elements)

    def remove(self, elements: Collection[str]) -> None:
        counts = self.counts
        for element in elements:
            if (left := counts.pop(element) - 1) > 0:
                counts[element] = left
        if self.touched is not None:
            self.touched.update(elements)


POOL = "(blocks-"  # the start of the label of the rules that blocks share

LIST = "s"  # holds the addresses of rules, and is edited in place
CONSTANT = "c"  # named after its contents
METER = "m"  # filled by the kernel, for a rate limit


class SetSpec(NamedTuple):
    """A set that a line needs. Its stem starts with its role, so that a device's listing shows that."""

    stem: str
    type: str
    members: Members

    @property
    def role(self) -> str:
        return self.stem[0]


class Line(NamedTuple):
    """One kernel rule. `<stem>` in its text stands for the name that a set gets on the device."""

    text: str
    sets: tuple[SetSpec, ...] = ()
    helpers: tuple[str, ...] = ()  # that the frame must have for it
    action: Action | None = None
    label: str = ""  # whose it is
    is_entry: bool = False  # it counts as an entry itself, not through a set


class Verdict(NamedTuple):
    action: Action
    log: bool
    rate: int
    meter: str  # tells limit rules apart, since each keeps its own quota

    @property
    def helper(self) -> str | None:
        """The helper chain that carries it out, unless one word does."""
        action = "deny" if self.action == "limit" else self.action
        return f"log_{action}" if self.log else "refuse" if action == "reject" else None


class Key(NamedTuple):
    """What a set is looked up by: addresses, each cut to a prefix length, and perhaps protocol and port."""

    source: int | None
    destination: int | None
    service: bool


class Lookup(NamedTuple):
    stem: str
    key: Key
    members: Members


class Clause(NamedTuple):
    """Packets that go in `direction`, fit `match` and are in the set of `lookup` get `verdict`."""

    verdict: Verdict
    direction: Direction
    match: Match
    lookup: Lookup | None = None


class Site(NamedTuple):
    """Where on a device the rules go."""

    name: str = "agentsvc"  # of everything made there
    placement: Literal["ingress", "egress"] | None = "ingress"  # None: loaded, but met by no packet
    outside: tuple[str, ...] = ()
    exempt: bool = True  # let loopback, neighbour discovery and the DHCP client pass
