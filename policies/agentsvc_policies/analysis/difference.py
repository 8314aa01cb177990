"""Which packets get another verdict from one list of policies than from another."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice, product
from operator import or_
from typing import NamedTuple

from agentsvc_policies import addresses, composition, services
from agentsvc_policies.analysis.space import SECONDS, Packets, Space, packet_space
from agentsvc_policies.composition import Met, Packet
from agentsvc_policies.model import Direction, Policy, Rule
from agentsvc_policies.ordering import longest_ordered

UNMATCHED, UNLIMITED = "unmatched", "unlimited"
MOST_GROUPS = 5  # for one pair of verdicts, in one direction
_MOST_SPANS = 5
_FEW = 100  # up to this many edited rules, only their own packets are looked at


class Change(NamedTuple):
    """Packets that one old rule and one new rule treat differently."""

    before: str
    after: str
    direction: Direction
    outline: dict[str, str]  # the sources, destinations and services that occur among them
    example: Packet
    old_rule: Met | None
    new_rule: Met | None


class Difference(NamedTuple):
    changes: list[Change]
    complete: bool  # or there are more groups like these


def compare(old: Sequence[Policy], new: Sequence[Policy], seconds: float = SECONDS) -> Difference:
    sides = [sorted(side, key=lambda policy: policy.order) for side in (old, new)]
    everything = [policy for side in sides for policy in side]
    alike = all(policy.direction == "both" for policy in everything)
    directions: tuple[Direction, ...] = ("both",) if alike else ("inbound", "outbound")
    changes: list[Change] = []
    complete = True
    with packet_space((rule for policy in everything for rule in policy.rules), seconds) as space:
        for direction in directions:
            lists = (
                [r for p in side if p.direction in ("both", direction) for r in p.rules] for side in sides
            )
            for before, after, packets in _changed(space, *lists, with_log=False):
                packets &= ~space.on_path("originated") if direction == "inbound" else space.everything
                groups = _groups(space, sides, direction, (before, after), packets)
                changes += islice(groups, MOST_GROUPS)
                complete &= next(groups, None) is None
    return Difference(changes, complete)


def equivalent(space: Space, old: Sequence[Rule], new: Sequence[Rule]) -> bool:
    """Whether every packet gets the same action, logging and limits from both."""
    return next(_changed(space, old, new, with_log=True), None) is None


def _changed(
    space: Space, old: Sequence[Rule], new: Sequence[Rule], *, with_log: bool
) -> Iterator[tuple[str, str, Packets]]:
    if not (edited := _edited(old, new)):
        return
    area = space.everything
    if len(edited) <= _FEW:
        area = reduce(or_, map(space.of, edited))
        old, new = (
            [
                r
                for r in side
                if any(r.family == e.family and r.match.overlaps(e.match, e.family) for e in edited)
            ]
            for side in (old, new)
        )
    before, after = (_outcomes(space, side, area, with_log) for side in (old, new))
    for was, now in product(before, after):
        if was != now and not _is_limit(was) and not _is_limit(now):
            space.tick()
            if (packets := before[was] & after[now]).satisfiable():
                yield was, now, packets
    for limit in sorted(filter(_is_limit, {*before, *after})):
        one, other = before.get(limit, space.nothing), after.get(limit, space.nothing)
        for change in ((limit, UNLIMITED, one & ~other), (UNLIMITED, limit, other & ~one)):
            if change[2].satisfiable():
                yield change


def _edited(old: Sequence[Rule], new: Sequence[Rule]) -> list[Rule]:
    """All but rules that both lists have in one order. A packet that matches none of them cannot change."""

    def meaning(rule: Rule) -> object:
        return rule[:5], type(rule.match.source), type(rule.match.destination)

    places = {meaning(rule): place for place, rule in enumerate(old)}
    pairs = [(at, place) for place, rule in enumerate(new) if (at := places.pop(meaning(rule), -1)) >= 0]
    kept = dict(pairs[index] for index in longest_ordered([at for at, _ in pairs]))
    stay = set(kept), set(kept.values())
    return [r for side, own in zip((old, new), stay, strict=True) for n, r in enumerate(side) if n not in own]


def _outcomes(space: Space, rules: Sequence[Rule], area: Packets, with_log: bool) -> dict[str, Packets]:
    """The packets of `area` that get each verdict, and those that meet each limit."""

    def of(start: int, stop: int) -> tuple[Packets, dict[str, Packets]]:
        if stop - start == 1:
            rule = rules[start]
            packets, name = space.of(rule) & area, _verdict(rule) + " log" * (with_log and rule.log)
            return space.nothing if rule.action == "limit" else packets, {name: packets}
        middle = (start + stop) // 2
        (decided, first), (later, second) = of(start, middle), of(middle, stop)
        for name, packets in second.items():
            space.tick()
            own = first.get(name, space.nothing)
            first[name] = decided.ite(own, own | packets if _is_limit(name) else packets)
        return decided | later, first

    decided, found = of(0, len(rules)) if rules else (space.nothing, {})
    return found | {UNMATCHED: area & ~decided}


def _verdict(rule: Rule) -> str:
    return f"limit {rule.rate}bps" if rule.action == "limit" else rule.action


def _is_limit(verdict: str) -> bool:
    return verdict.startswith("limit")


def _groups(
    space: Space, sides: list[list[Policy]], direction: Direction, verdicts: tuple[str, str], left: Packets
) -> Iterator[Change]:
    while left.satisfiable():
        space.tick()
        example = space.example(left).going(direction)
        old, new = (
            next((met for met in composition.trace(side, example) if _verdict(met[1]) == verdict), None)
            for side, verdict in zip(sides, verdicts, strict=True)
        )
        group = left & space.on_path(example.path) if example.path else left
        for _, rule in filter(None, (old, new)):
            group &= space.of(rule)
        yield Change(*verdicts, direction, _outline(space, group, example.family), example, old, new)
        left &= ~group


def _outline(space: Space, packets: Packets, family: addresses.Family) -> dict[str, str]:
    found = {}
    for name in ("source", "destination", "service"):
        field = name if name == "service" else f"{name}{family}"
        inverted, edges, more = space.seen_in(field, packets, _MOST_SPANS)
        items = list(
            services.describe(services.unflattened(edges))
            if name == "service"
            else addresses.describe(family, edges)
        )
        text = ", ".join(items[:_MOST_SPANS]) + (" and more" if more or len(items) > _MOST_SPANS else "")
        found[name] = text if not inverted else f"any but {text}" if text else "any"
    return found
