"""Turning a match into elements of hash sets."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from agentsvc_policies import addresses, ranges
from agentsvc_policies.addresses import BITS, LONG_LIST, Family, Masked, Part
from agentsvc_policies.errors import invalid
from agentsvc_policies.linux.lines import Key
from agentsvc_policies.linux.steps import Dialect
from agentsvc_policies.model import Match, Policy
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import TCP, UDP

FEW = 8  # up to this many ranges cost less as plain rules than as sets
MAX_ELEMENTS = 4_000_000
_MOST_A_RANGE = 2 * 32 * 15 * FEW  # an IPv6 range, at 15 elements for each hex digit of each end, with ports

# Each prefix length in use costs every packet a lookup, so the others are expanded into these.
_LENGTHS = {4: (8, 12, 16, 18, 20, 22, 24, 26, 28, 32), 6: tuple(range(4, 129, 4))}
_EXPANDED = {f: [next(n for n in _LENGTHS[f] if n >= length) for length in range(BITS[f] + 1)] for f in BITS}


class Shape(NamedTuple):
    """Matches of one shape can share sets: these fields go into the key, and the `rest` is equal."""

    source: bool
    destination: bool
    service: bool
    rest: Match

    @property
    def is_keyed(self) -> bool:
        return self.source or self.destination


def count(part: Part | None) -> int:
    """How many ranges of a field could go into a set."""
    return 0 if part is None or isinstance(part, Masked) else len(part) // 2


def shape_of(match: Match, dialect: Dialect | type[Dialect]) -> Shape:
    """Key on the longer address list. A short rule is keyed on all it can, to share sets with others."""
    sources, destinations = count(match.source), count(match.destination)
    short = 0 < max(sources, destinations) <= FEW
    pair = (
        short and dialect.keys_on_pairs and _is_one_prefix(match.source) and _is_one_prefix(match.destination)
    )
    source, destination = pair or 0 < sources >= destinations, pair or destinations > sources
    service = short and _ports(match) is not None
    rest = Match(
        None if source else match.source,
        None if destination else match.destination,
        None if service else match.services,
        *match[3:],
    )
    return Shape(source, destination, service, rest)


def elements(match: Match, shape: Shape, dialect: Dialect) -> dict[Key, list[str]]:
    sides: list[dict[int, list[str]] | dict[None, None]] = [
        _by_length(dialect, part) if keyed and part else {None: None}
        for keyed, part in ((shape.source, match.source), (shape.destination, match.destination))
    ]
    ports: Sequence[tuple[int, int] | None] = (shape.service and _ports(match)) or [None]
    found = {}
    for (source, sources), (destination, destinations) in product(*(side.items() for side in sides)):
        columns = [column for column in (sources, destinations) if column]
        found[Key(source, destination, shape.service)] = (
            columns[0]
            if len(columns) == 1 and not shape.service
            else [dialect.element(row, port) for row in product(*columns) for port in ports]
        )
    return found


def check_size(policy: Policy, dialect: type[Dialect]) -> None:
    """Raise InputError if ranges and odd prefix lengths would expand into too many elements."""
    if policy.weight * _MOST_A_RANGE <= MAX_ELEMENTS:
        return
    left = MAX_ELEMENTS
    for rule in policy.rules:
        shape = shape_of(rule.match, dialect)
        made = len((shape.service and _ports(rule.match)) or [None])
        for keyed, part in zip(shape[:2], rule.match[:2], strict=True):
            made *= _element_count(rule.family, part, left) if keyed and part else 1
        if (left := left - made) < 0:
            cause = f"with this rule, the policy expands into more than {MAX_ELEMENTS:,} set elements"
            raise invalid(cause, "rules", rule.written.start)


def _element_count(family: Family, part: Ranges, enough: int) -> int:
    made = 0
    for _, starts in _prefixes(family, part):
        if (made := made + len(starts)) > enough:
            break
    return made


def host_key(family: Family) -> Key:
    return Key(BITS[family], None, False)


def _is_one_prefix(part: Part | None) -> bool:
    return part is not None and count(part) == 1 and len(list(ranges.blocks(part))) == 1


def _ports(match: Match) -> list[tuple[int, int]] | None:
    """The match's protocols and ports, if they are a few single TCP or UDP ports."""
    if match.source_ports or match.flags:  # these are rendered with the protocol, so it must stay in the rule
        return None
    found: list[tuple[int, int]] = []
    for protocol, ports in match.services or ():
        if protocol not in (TCP, UDP) or not ports or not ports[0] or len(found) + ranges.size(ports) > FEW:
            return None
        found += ((protocol, port) for port in ranges.values(ports))
    return found or None


def _by_length(dialect: Dialect, part: Ranges) -> dict[int, list[str]]:
    texts: Callable[[Any], list[str]] = partial(addresses.texts, dialect.family)
    if _is_long(dialect.family, part):
        from agentsvc_policies import long_lists

        texts = long_lists.texts
    found: defaultdict[int, list[str]] = defaultdict(list)
    for length, starts in _prefixes(dialect.family, part):
        found[length] += dialect.prefixes(texts(starts), length)
    return found


def _prefixes(family: Family, part: Ranges) -> Iterator[tuple[int, Any]]:
    """The prefixes of the lengths in use that cover `part`: a length, and some starts, again and again."""
    bits, expanded = BITS[family], _EXPANDED[family]
    if _is_long(family, part):
        from agentsvc_policies import long_lists

        yield from long_lists.prefixes(part, expanded)
        return
    if hosts := [start for start, stop in ranges.spans(part) if stop - start == 1]:
        yield bits, hosts
    wide = (span for span in ranges.spans(part) if span[1] - span[0] > 1)
    for start, free in (block for span in wide for block in ranges.blocks(span)):
        length = expanded[bits - free]
        yield length, range(start, start + (1 << free), 1 << bits - length)


def _is_long(family: Family, part: Ranges) -> bool:
    return family == 4 and len(part) >= 2 * LONG_LIST
