"""Matches that can be intersected and subtracted, for rules that depend on the rules around them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from agentsvc_policies import addresses, interfaces, ranges, services, tcp_flags
from agentsvc_policies.addresses import EVERYTHING, Family, Part
from agentsvc_policies.importing.common import Fields, address_fields
from agentsvc_policies.interfaces import EVERY, Interfaces
from agentsvc_policies.model import State
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import ALL_PORTS, FLAT_ALL

MAX_BOXES = 2000
STATES = get_args(State)


class Box(NamedTuple):
    """None means any. `services` stands before the fields that mean something only with some protocols."""

    source: tuple[Part, ...] | None = None
    destination: tuple[Part, ...] | None = None
    services: Ranges | None = None  # flattened
    source_ports: Ranges | None = None
    flags: int | None = None
    states: frozenset[str] | None = None
    in_interface: Interfaces | None = None
    out_interface: Interfaces | None = None


ALL = Box()
_WHOLE = {
    family: Box((every,), (every,), FLAT_ALL, ALL_PORTS, tcp_flags.ALL, frozenset(STATES), EVERY, EVERY)
    for family, every in EVERYTHING.items()
}


def intersect(family: Family, some: Sequence[Box], others: Sequence[Box]) -> list[Box]:
    return _bounded(box for a in some for b in others if (box := _shared(family, a, b)) is not None)


def subtract(family: Family, some: Sequence[Box], holes: Sequence[Box]) -> list[Box]:
    left = list(some)
    for hole in holes:
        left = _bounded(piece for box in left for piece in _cut(family, box, hole))
    return left


def fields_of(family: Family, box: Box) -> Fields:
    box = Box(*(None if own == whole else own for own, whole in zip(box, _WHOLE[family], strict=True)))  # type: ignore[arg-type]
    found: Fields = {}
    for side, parts in (("source", box.source), ("destination", box.destination)):
        found |= address_fields(side, family, parts) if parts else {}
    if box.services and box.services[0] == 0:  # protocol 0 cannot be named, so the others were
        found["service_except"] = list(
            services.describe(services.unflattened(ranges.subtract(FLAT_ALL, box.services)))
        )
    elif box.services:
        found["service"] = list(services.describe(services.unflattened(box.services)))
    if box.source_ports:
        found["source_port"] = ranges.describe(box.source_ports)
    if box.flags == tcp_flags.ESTABLISHED:
        found["established"] = True
    elif box.flags:
        found["tcp_flags"] = list(map(tcp_flags.describe, tcp_flags.tests(box.flags)))
    if box.states:
        found["state"] = [state for state in STATES if state in box.states]
    for field, chosen in (("in_interface", box.in_interface), ("out_interface", box.out_interface)):
        if chosen and chosen.names != EVERY.names:
            found[field] = list(chosen.names)
        if chosen and chosen.but:
            found[f"{field}_except"] = list(chosen.but)
    return found


def _bounded(boxes: Iterator[Box]) -> list[Box]:
    found = []
    for box in boxes:
        found.append(box)
        if len(found) > MAX_BOXES:
            raise ValueError(f"with the jumps and returns before it, this comes to over {MAX_BOXES:,} rules")
    return found


def _shared(family: Family, a: Box, b: Box) -> Box | None:
    values: list[Any] = []
    for field, one, other in zip(Box._fields, a, b, strict=True):
        if one is None or other is None:
            values.append(other if one is None else one)
        elif both := _both(family, field, one, other):
            values.append(both)
        else:
            return None
    return Box(*values)


def _cut(family: Family, box: Box, hole: Box) -> Iterator[Box]:
    """For each field in turn: what misses the hole there, of what has met it so far."""
    if (shared := _shared(family, box, hole)) is None:
        yield box
        return
    for place, field in enumerate(Box._fields):
        if hole[place] is not None:
            for left in _without(family, field, box[place] or _WHOLE[family][place], hole[place]):
                yield Box._make((*shared[:place], left, *box[place + 1 :]))


def _both(family: Family, field: str, a: Any, b: Any) -> Any:
    if isinstance(a, Interfaces):
        return both if (both := interfaces.intersect(a, b)).names else None
    outside = _without(family, field, a, b)
    return next(iter(_without(family, field, a, outside[0])), None) if outside else a


def _without(family: Family, field: str, a: Any, b: Any) -> list[Any]:
    if isinstance(a, Interfaces):
        return interfaces.subtract(a, b)
    left: Any
    if field in ("source", "destination"):
        left = tuple(addresses.subtract(family, a, b))
    else:
        left = a & ~b if field == "flags" else a - b if field == "states" else ranges.subtract(a, b)
    return [left] if left else []
