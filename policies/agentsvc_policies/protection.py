"""Addresses that a block must not cover."""

from dataclasses import replace
from itertools import islice

from agentsvc_policies import addresses, ranges
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import EVERYTHING, Addresses, Family
from agentsvc_policies.errors import at
from agentsvc_policies.model import Policy, Rule

ALWAYS_PROTECTED = ("169.254.0.0/16", "224.0.0.0/4", "fe80::/10", "ff00::/8")
_PRIVATE = parse_addresses(
    ["10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fd00::/8"]
)
_PRIVATE_SPANS = {family: list(ranges.spans(parts[0])) for family, parts in _PRIVATE.items()}


def spans_private_range(family: Family, span: ranges.Span) -> bool:
    """Whether one entry of a list covers a whole private range, short of being `any`."""
    return span != EVERYTHING[family] and any(
        span[0] <= a and b <= span[1] for a, b in _PRIVATE_SPANS[family]
    )


def carve(policy: Policy, protected: Addresses) -> tuple[Policy, list[str]]:
    """The policy without the protected addresses, and those of them that it would have covered."""
    if not (policy.is_block and policy.protect):
        return policy, []
    rules: list[Rule] = []
    spared: dict[str, None] = {}
    for rule in policy.rules:
        field, family = rule.subject or "source", rule.family
        part, holes = getattr(rule.match, field), protected.get(family, ())
        if rule.has_service or not any(addresses.overlap(family, part, hole) for hole in holes):
            rules.append(rule)
            continue
        with at("rules", rule.written.start, field):
            left = addresses.subtract(family, [part], holes)
            for piece in addresses.subtract(family, holes, addresses.subtract(family, holes, [part])):
                spared |= dict.fromkeys(islice(addresses.describe(family, piece), 20))
        rules += (rule._replace(match=rule.match._replace(**{field: piece})) for piece in left)  # type: ignore[arg-type]
    return (replace(policy, rules=tuple(rules)), list(spared)) if spared else (policy, [])
