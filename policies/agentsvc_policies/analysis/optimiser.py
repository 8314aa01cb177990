"""Fewer entries for the same verdicts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, product
from math import prod
from typing import Any

from agentsvc_policies import ranges, services
from agentsvc_policies.addresses import EVERYTHING, Masked
from agentsvc_policies.analysis.difference import equivalent
from agentsvc_policies.analysis.space import SECONDS, Space, packet_space
from agentsvc_policies.analysis.table import Table
from agentsvc_policies.ios.compiler import count
from agentsvc_policies.model import Match, Policy, Rule
from agentsvc_policies.services import ALL_PORTS

_SOURCE, _DESTINATION, _SERVICES, _SOURCE_PORTS = _FIELDS = range(4)  # places in a Match
_MOST_PIECES = 256  # that one rule is cut into, so that each can be dropped alone


def optimise(policy: Policy, seconds: float = SECONDS) -> Policy:
    """The policy without what is dead or redundant, and with its addresses and ports merged.

    It keeps its place among other policies. Protection carves a block's rules in different ways later on,
    so there only rules that are carved alike may stand in for each other.
    """
    carved = policy.is_block and policy.protect
    rules: list[Rule] = []
    with packet_space(policy.rules, seconds) as space:
        for _, alike in groupby(policy.rules, lambda rule: carved and (rule.subject, rule.has_service)):
            given = list(alike)
            shorter = _merged(space, _needed(space, [p for rule in given for p in _pieces(rule)]), carved)
            if not equivalent(space, given, shorter):
                raise AssertionError("the optimised rules are not equivalent to the written ones")
            rules += shorter
    result = replace(policy, rules=tuple(rules), optimized=True)
    note = f"optimised from {count(policy):,} to {count(result):,} access-list entries, and proved equivalent"
    return replace(result, notes=(*policy.notes, note))


def _pieces(rule: Rule) -> Iterator[Rule]:
    choices: list[Sequence[Any]] = [[value] for value in rule.match]
    for field in _FIELDS if rule.action != "limit" else ():
        if _can_merge(value := rule.match[field]) and (field == _SERVICES or len(value) <= 2 * _MOST_PIECES):  # type: ignore[arg-type]
            own = _split(field, value)
            if len(own) * prod(map(len, choices)) <= _MOST_PIECES:
                choices[field] = own
    return (rule._replace(match=Match(*values)) for values in product(*choices))


def _split(field: int, value: Any) -> Sequence[Any]:
    if field != _SERVICES:
        return list(ranges.spans(value))
    return [
        (s._replace(ports=span),) for s in value for span in (ranges.spans(s.ports) if s.ports else [None])
    ]


def _can_merge(value: object) -> bool:
    return value is not None and not isinstance(value, Masked)


def _needed(space: Space, rules: list[Rule]) -> list[Rule]:
    table = Table(space, [[rule] for rule in rules])
    gone: set[int] = set()
    for row in range(len(rules)):
        if any(other < row for other in table.near(row)[:1]) and not table.reaching(row).packet:
            gone.add(row)
            table.decides[row] = False
    for row in reversed(range(len(rules))):
        if table.decides[row] and table.stand_ins(
            row, [n for n in table.near(row) if n > row and n not in gone]
        ):
            gone.add(row)
            table.decides[row] = False
    return [rule for row, rule in enumerate(rules) if row not in gone]


def _merged(space: Space, rules: list[Rule], carved: bool) -> list[Rule]:
    while True:
        count = len(rules)
        for field in (_SERVICES, _SOURCE_PORTS, _DESTINATION, _SOURCE):
            rules = _merged_on(space, rules, field, carved)
        if len(rules) == count:
            return rules


def _merged_on(space: Space, rules: list[Rule], field: int, carved: bool) -> list[Rule]:
    """Move each rule up into the last that differs only in `field`, unless it would override one."""
    table = Table(space, [[rule] for rule in rules])
    groups: dict[int, list[Rule]] = {}
    homes: dict[object, int] = {}

    def is_blocked(row: int, home: int) -> bool:
        return any(
            home < other < row
            and table.verdicts[other] != table.verdicts[row]
            and (table.packets(row) & table.packets(other)).satisfiable()
            for other in table.near(row)
        )

    for row, rule in enumerate(rules):
        match, home = rule.match, row
        if rule.action != "limit" and _can_merge(match[field]):
            rest = match[:field], match[field + 1 :], type(match.source), type(match.destination)
            key = rule.action, rule.log, rule.family, rest
            if (home := homes.setdefault(key, row)) != row and is_blocked(row, home):
                home = homes[key] = row
        groups.setdefault(home, []).append(rule)
    return [_union(group, field, carved) if len(group) > 1 else group[0] for group in groups.values()]


def _union(rules: list[Rule], field: int, carved: bool) -> Rule:
    first, values = rules[0], list[Any](rule.match[field] for rule in rules)
    if field == _SERVICES:
        values = list(map(services.flattened, values))
    union: Any = ranges.merge(span for value in values for span in ranges.spans(value))
    name = Match._fields[field]
    if field == _SERVICES:
        union = services.unflattened(union)
    elif union == (ALL_PORTS if field == _SOURCE_PORTS else EVERYTHING[first.family]):
        union = union if carved and name == first.subject else None  # carving needs addresses to cut
    return first._replace(match=first.match._replace(**{name: union}))
