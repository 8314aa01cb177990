"""What a policy means, once it has been read."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from agentsvc_policies import addresses, interfaces, ranges, services
from agentsvc_policies.addresses import Addresses, Family, Part
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import Services

Action = Literal["permit", "deny", "reject", "limit"]
Direction = Literal["both", "inbound", "outbound"]
State = Literal["invalid", "established", "related", "new", "untracked"]
Path = Literal["forwarded", "delivered", "originated"]  # through the device, to it, or made by it
Subject = Literal["source", "destination"]
DEFAULT_PRIORITY = 100


class Match(NamedTuple):
    """The packets of one IP family for which every field holds. None means any."""

    source: Part | None = None
    destination: Part | None = None
    services: Services | None = None
    source_ports: Ranges | None = None
    flags: int | None = None  # see tcp_flags; only with TCP
    states: tuple[State, ...] | None = None
    protocols_except: tuple[int, ...] | None = None  # only with no `services`
    in_interfaces: Interfaces | None = None
    out_interfaces: Interfaces | None = None
    paths: tuple[Path, ...] | None = None  # its policy's

    def overlaps(self, other: "Match", family: Family) -> bool:
        return (
            all(
                a is None or b is None or addresses.overlap(family, a, b)
                for a, b in ((self.source, other.source), (self.destination, other.destination))
            )
            and (not self.services or not other.services or services.overlap(self.services, other.services))
            and (
                not self.source_ports
                or not other.source_ports
                or ranges.overlap(self.source_ports, other.source_ports)
            )
            and (not self.states or not other.states or not set(self.states).isdisjoint(other.states))
            and (not self.paths or not other.paths or not set(self.paths).isdisjoint(other.paths))
            and (not self.flags or not other.flags or bool(self.flags & other.flags))
            and all(
                not a.protocols_except
                or not b.services
                or any(service.protocol not in a.protocols_except for service in b.services)
                for a, b in ((self, other), (other, self))
            )
            and all(
                not a or not b or interfaces.intersect(a, b).names
                for a, b in (
                    (self.in_interfaces, other.in_interfaces),
                    (self.out_interfaces, other.out_interfaces),
                )
            )
        )


ANY = Match()


class Rule(NamedTuple):
    """A match and what happens to it.

    A written rule becomes one of these for each family and each non-contiguous mask. Neighbours that
    differ only in one address or service field become one together.
    """

    action: Action
    family: Family
    match: Match
    log: bool = False
    rate: int = 0  # bits a second, for `limit`
    subject: Subject | None = None  # the first address field that was given, and not as `any`
    has_service: bool = False  # an operator wrote one, so protected addresses are not carved out of it
    written: range = range(1)  # the indexes of the written rules that it stands for


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    rules: tuple[Rule, ...]
    targets: tuple[str, ...] | None = None
    priority: int = DEFAULT_PRIORITY
    direction: Direction = "both"
    ttl: float | None = None
    protect: bool = True
    is_block: bool = False
    ends_in_catch_all: bool = False
    notes: tuple[str, ...] = ()
    optimize: bool = False
    optimized: bool = False  # its rules no longer line up with the written ones
    weight: int = field(init=False)  # roughly how many entries it comes to; for telling small jobs from large

    def __post_init__(self) -> None:
        edges = sum(len(rule.match.source or ()) + len(rule.match.destination or ()) for rule in self.rules)
        object.__setattr__(self, "weight", len(self.rules) + edges // 2)

    @property
    def size(self) -> int:
        """About how many addresses and ranges it names."""
        return self.weight - len(self.rules)

    def names(self, wanted: Addresses) -> bool:
        """Whether some rule has one of these addresses in its source or destination."""
        return any(
            addresses.overlap(rule.family, part, other)
            for rule in self.rules
            for other in wanted.get(rule.family, ())
            for part in rule.match[:2]
            if part
        )

    @property
    def order(self) -> tuple[int, int, str]:
        """Sorts policies in the order in which a device matches them."""
        return -self.priority, 0 if self.is_block else 2 if self.ends_in_catch_all else 1, self.name
