"""From a written policy to its meaning."""

import secrets
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import groupby, islice, product
from typing import Any, NamedTuple, cast, get_args

from agentsvc_policies import addresses, documents, extent, protection, services
from agentsvc_policies.address_text import AddressReader, parse_host
from agentsvc_policies.addresses import EVERYTHING, FAMILIES, MAX_MASKED, Addresses, Family, Part
from agentsvc_policies.conditions import choice, in_family, on_paths, read_conditions, read_paths
from agentsvc_policies.errors import InputError, at, invalid
from agentsvc_policies.model import DEFAULT_PRIORITY, Action, Direction, Match, Policy, Rule, Subject
from agentsvc_policies.schema import POLICY_SCHEMA, PolicyDocument, RuleDocument, listed
from agentsvc_policies.units import parse_bit_rate, parse_seconds

MIN_RATE, MAX_RATE = 16_000, 30 * 10**9  # one full-size packet a second; where hashlimit stays within 2%
_NOT_MATCH_FIELDS = {"action", "rate", "log", "comment"}
_ALONE = {"rate", "source_except", "destination_except", "service_except"}  # these are never joined
_IMPLY_A_SERVICE = {"source_port", "established", "tcp_flags"}
_CATCH_ALLS = ("any", "0.0.0.0/0", "::/0")  # joined to a long list, one would have it read rule by rule
_ANYWHERE: Addresses = {family: [EVERYTHING[family]] for family in FAMILIES}

Networks = Mapping[str, Sequence[str]]


def check_document(data: Any, unnamed: str | None = None) -> PolicyDocument:
    """`data` in the shape of a policy. If it has no name, it gets `unnamed` or a new one."""
    document = documents.validate(POLICY_SCHEMA, data)
    if "name" not in document:
        document["name"] = unnamed or f"policy-{secrets.token_hex(8)}"
    return document


def parse_policy(
    document: PolicyDocument, *, protected: bool = True, shared: Networks | None = None, strict: bool = False
) -> Policy:
    """With `protected`, a block loses the entries that cover a whole private range.

    With `strict`, protection also holds for rules that have a service. `shared` networks lie under its own.
    """
    with at("ttl"):
        ttl = parse_seconds(document["ttl"]) if "ttl" in document else None
    with at("direction"):
        direction: Direction = choice(document.get("direction", "both"), get_args(Direction))
    reader = _RuleReader(document, shared, strict)
    rules = reader.rules()
    is_block = all(r.action != "permit" and r.subject for r in rules)
    catch_alls = [rule for rule in rules if rule.match == reader.everything and rule.action != "limit"]
    for rule in catch_alls:
        if rule.action != "permit" and "direction" not in document:
            cause = "this denies everything that is left, so the policy must state its direction"
            raise invalid(f"{cause}: inbound, outbound or both", "rules", rule.written.start)
    ends_in_catch_all = bool(catch_alls) and catch_alls[-1].written == rules[-1].written
    notes = _first_few(f"{old} has host bits; read as {new}" for old, new in reader.addresses.cleared.items())
    protect = document.get("protect", True)
    if protected and protect and is_block and reader.private:
        reader = _RuleReader(document, shared, strict, spare_private=True)
        rules = reader.rules()
        notes += _first_few(f"left out {entry}: it covers a whole private range" for entry in reader.private)
    return Policy(
        name=document["name"],
        rules=tuple(rules),
        targets=tuple(listed(document["targets"])) if "targets" in document else None,
        priority=document.get("priority", DEFAULT_PRIORITY),
        direction=direction,
        ttl=ttl,
        protect=protect,
        is_block=is_block,
        ends_in_catch_all=ends_in_catch_all,
        notes=tuple(notes),
        optimize=document.get("optimize", False),
    )


def rules_of(document: PolicyDocument, indexes: range, shared: Networks | None = None) -> Iterator[Rule]:
    """The meaning of the written rules at `indexes`, with none of them joined."""
    reader = _RuleReader(document, shared)
    return (rule for index in indexes if index < len(document["rules"]) for rule in reader.one(index))


def check_network_name(name: str) -> None:
    if name.lower() == "any" or ":" in name or name.replace(".", "").replace("-", "").isdecimal():
        raise ValueError("this name could be taken for an address")


def written_rules(document: PolicyDocument, policy: Policy) -> list[list[Rule]]:
    """The meaning of each written rule, given `policy` as it was read from `document`, unprotected."""
    reader, rows = _RuleReader(document, None), list[list[Rule]]()
    for written, joined in groupby(policy.rules, lambda rule: rule.written):
        rules = list(joined)
        rows += [rules] if len(written) == 1 else (reader.part(rules, index) for index in written)
    return rows


def _first_few(notes: Iterable[str], most: int = 10) -> list[str]:
    remaining = iter(notes)
    shown = list(islice(remaining, most))
    return [*shown, f"and {more:,} more like that"] if (more := sum(1 for _ in remaining)) else shown


def _runs(rules: list[RuleDocument]) -> Iterator[tuple[range, RuleDocument]]:
    """Join neighbours that differ only in their first match field, so that a long list is read once."""
    start, field, rest, values = 0, "", cast(dict[str, Any], {}), cast(list[str], [])
    value: Any
    like: dict[str, Any] = {}  # the rule before, if another value in its `field` would join it
    for index, rule in enumerate(rules):
        if like:
            like[field] = value = rule.get(field)
            if rule == like and type(value) is str and value not in _CATCH_ALLS:
                values.append(value)
                continue
        own = dict(rule)
        own.pop("comment", None)
        key = "source" if "source" in own else "destination" if "destination" in own else "service"
        value = own.pop(key, None)
        alone = not _ALONE.isdisjoint(own) or (key == "service" and not _IMPLY_A_SERVICE.isdisjoint(own))
        alone = alone or value in _CATCH_ALLS or (len(values) == 1 and values[0] in _CATCH_ALLS)
        if index and (key != field or own != rest or alone or value is None or not values):
            yield range(start, index), cast(RuleDocument, {**rest, field: values} if values else rest)
            start, values = index, []
        field, rest, like = key, own, {}
        if isinstance(value, str):
            values.append(value)
            like = {} if alone or "comment" in rule else dict(rule)
        elif value:
            values += value
    yield range(start, len(rules)), cast(RuleDocument, {**rest, field: values} if values else rest)


class _Side(NamedTuple):
    field: Subject
    addresses: Addresses
    named: set[Family]  # the families in which it was given as something other than `any`


class _RuleReader:
    def __init__(
        self,
        document: PolicyDocument,
        shared: Networks | None,
        strict: bool = False,
        spare_private: bool = False,
    ) -> None:
        self._written = document["rules"]
        self._strict, self._spare_private = strict, spare_private
        self._budget = extent.Budget()
        self.everything = Match(paths=read_paths(document))
        self.private: dict[str, None] = {}  # entries that cover a whole private range
        self._services = {name: listed(value) for name, value in document.get("services", {}).items()}
        own: dict[str, Sequence[str]] = {
            name: listed(value) for name, value in document.get("networks", {}).items()
        }
        self.addresses = AddressReader(ChainMap(own, cast(Any, shared)) if shared else own)
        for name, members in own.items():
            with at("networks", name):
                check_network_name(name)
                AddressReader().read(members)
        for name, members in self._services.items():
            with at("services", name):
                if name.lower() in ("any", "ip", *services.PROTOCOLS):
                    raise ValueError("this name could be taken for a protocol")
                services.parse_services(members, {})

    def rules(self) -> list[Rule]:
        rules: list[Rule] = []
        for written, joined in _runs(self._written):
            if len(written) > 1:
                count, budget = self.addresses.count, copy(self._budget)
                try:
                    rules += self._read(joined, written)
                    continue
                except (InputError, ValueError):  # one at a time, they show which of them is at fault
                    self.addresses.count, self._budget = count, budget
            for index in written:
                rules += self.one(index)
        return rules

    def one(self, index: int) -> list[Rule]:
        with at("rules", index):
            return self._read(self._written[index], range(index, index + 1))

    def part(self, joined: list[Rule], index: int) -> list[Rule]:
        """Like `one`, for a rule that went into `joined`. A long list is mostly single hosts."""
        rule = self._written[index]
        host = rule.get("source") or rule.get("destination")
        if len(joined) == 1 and isinstance(host, str) and host.replace(".", "").isdecimal():
            (family, value), match = parse_host(host), joined[0].match
            ends = ((value, value + 1), match.destination) if "source" in rule else (None, (value, value + 1))
            if family == joined[0].family:
                return [Rule(joined[0].action, family, Match._make(ends + match[2:]), joined[0].log)]
        return self.one(index)

    def _read(self, rule: RuleDocument, written: range) -> list[Rule]:
        with at("action"):
            action: Action = choice(rule["action"], get_args(Action))
        if rule.keys() <= _NOT_MATCH_FIELDS:
            raise ValueError("a rule with no match field must say `source: any`")
        rate, conditions = _rate(rule, action), read_conditions(rule, self._services, self._budget)
        if paths := self.everything.paths:
            conditions = [on_paths(match, paths) for match in conditions]
        has_service = not self._strict and any(
            item.strip().lower() not in ("any", "ip") for item in listed(rule.get("service", []))
        )
        sources = self._side(rule, "source", guarded=not has_service)
        destinations = self._side(rule, "destination", guarded=not has_service and not sources.named)
        rules: list[Rule] = []
        for family in FAMILIES:
            ends = [side.addresses.get(family, ()) for side in (sources, destinations)]
            if not all(ends) or not (kinds := in_family(conditions, family)):
                continue
            if action == "limit":  # a packet that matched twice would be charged twice
                ends = [addresses.disjoint(family, parts) for parts in ends]
            if len(ends[0]) * len(ends[1]) > MAX_MASKED:
                raise ValueError(
                    f"its non-contiguous masks come to more than {MAX_MASKED:,} separate matches"
                )
            for kind in kinds:
                self._budget.spend_matches(len(ends[0]) * len(ends[1]), kind)
            subject = next((side.field for side in (sources, destinations) if family in side.named), None)
            for source, destination, kind in product(ends[0], ends[1], kinds):
                match = Match(_narrow(family, source), _narrow(family, destination), *kind[2:])
                rules.append(
                    Rule(action, family, match, rule.get("log", False), rate, subject, has_service, written)
                )
        if self._spare_private:
            return rules
        if not rules:
            raise ValueError(
                "it can match no packet: its addresses and services are of different IP families"
            )
        unused = (sources.named or destinations.named) - {made.family for made in rules}
        if len(written) > 1 and (unused or any(made.match == self.everything for made in rules)):
            raise ValueError("one of these rules may match nothing, or everything")
        return rules

    def _side(self, rule: RuleDocument, field: Subject, guarded: bool) -> "_Side":
        fields = cast(dict[str, str | list[str]], rule)
        found = _ANYWHERE
        if field in fields:
            self.addresses.admit = self._admit if guarded else None
            with at(field):
                found = self.addresses.read(listed(fields[field]))
            self.addresses.admit = None
        named = {family for family, parts in found.items() if parts[0] != EVERYTHING[family]}
        if (exceptions := f"{field}_except") in fields:
            with at(exceptions):
                holes = self.addresses.read(listed(fields[exceptions]))
                found = {f: addresses.subtract(f, parts, holes.get(f, ())) for f, parts in found.items()}
                if not any(found.values()) and not self._spare_private:
                    raise ValueError(f"this leaves no {field} address")
        return _Side(field, found, named)

    def _admit(self, family: Family, span: tuple[int, int]) -> bool:
        if span[1] - span[0] >= 1 << 16 and protection.spans_private_range(family, span):
            self.private[next(addresses.describe(family, span))] = None
            return not self._spare_private
        return True


def _narrow(family: Family, part: Part) -> Part | None:
    return None if part == EVERYTHING[family] else part


def _rate(rule: RuleDocument, action: Action) -> int:
    with at("rate"):
        if ("rate" in rule) != (action == "limit"):
            raise ValueError("is required with action limit" if action == "limit" else "needs action limit")
        rate = parse_bit_rate(rule["rate"]) if "rate" in rule else 0
        if action == "limit" and not MIN_RATE <= rate <= MAX_RATE:
            raise ValueError("must be from 16kbps to 30Gbps")
    return rate
