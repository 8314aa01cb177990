"""Reading what a rule asks of a packet besides its addresses."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast, get_args

from agentsvc_policies import interfaces, services, tcp_flags
from agentsvc_policies.addresses import Family
from agentsvc_policies.errors import at, invalid, quoted
from agentsvc_policies.extent import Budget
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.model import ANY, Match, Path, State
from agentsvc_policies.schema import PolicyDocument, RuleDocument, listed
from agentsvc_policies.services import TCP, UDP, WITH_PORTS, Service, Services

_NO_CONDITION = {"action", "source", "destination", "comment", "log"}

T = TypeVar("T")


def choice(value: str, choices: Sequence[T]) -> T:
    if value.strip().lower() not in choices:
        raise ValueError(f"{quoted(value)} is not one of {', '.join(map(str, choices))}")
    return cast(T, value.strip().lower())


def read_conditions(rule: RuleDocument, named: Mapping[str, Sequence[str]], budget: Budget) -> list[Match]:
    """Matches with no addresses, of which a packet must fit one. None fits two."""
    if rule.keys() <= _NO_CONDITION:
        return [ANY]

    def read_services(value: str | list[str]) -> Services | None:
        budget.spend_services(sum(len(named.get(item.strip(), [item])) for item in listed(value)))
        return services.parse_services(listed(value), named)

    kinds = ports = states = None
    if "service" in rule:
        with at("service"):
            kinds = read_services(rule["service"])
    flags = _flags(rule)
    if flags is not None:
        kinds = kinds or (Service(TCP, None),)
        if any(kind.protocol != TCP for kind in kinds):
            field = "established" if "established" in rule else "tcp_flags"
            cause = "only TCP can be established" if field == "established" else "only TCP has flags"
            raise invalid(f"{cause}; give other services their own rule", field)
    if "source_port" in rule:
        with at("source_port"):
            value = rule["source_port"]
            ports = services.parse_ports([str(v) for v in (value if isinstance(value, list) else [value])])
            kinds = kinds or (Service(TCP, None), Service(UDP, None))
            if any(kind.protocol not in WITH_PORTS for kind in kinds):
                raise ValueError("only TCP, UDP and SCTP have ports; give other services their own rule")
    if "state" in rule:
        with at("state"):
            chosen = {choice(state, get_args(State)) for state in listed(rule["state"])}
            states = tuple(state for state in get_args(State) if state in chosen)
    entered, leaves = _interfaces(rule, "in_interface"), _interfaces(rule, "out_interface")
    match = Match(
        None, None, kinds, ports, None if flags == tcp_flags.ALL else flags, states, None, entered, leaves
    )
    if "service_except" not in rule:
        return [match]
    with at("service_except"):
        holes = read_services(rule["service_except"])
        if not holes or not (left := _without(match, holes)):
            raise ValueError("this leaves no service")
    return left


def read_paths(document: PolicyDocument) -> tuple[Path, ...] | None:
    if "path" not in document:
        return None
    with at("path"):
        chosen = {choice(path, get_args(Path)) for path in listed(document["path"])}
        if len(chosen) == len(get_args(Path)):
            return None
        if "originated" in chosen and document.get("direction", "").strip().lower() == "inbound":
            raise ValueError("a packet that the device originated is never inbound")
    return tuple(path for path in get_args(Path) if path in chosen)


def on_paths(match: Match, paths: tuple[Path, ...]) -> Match:
    for path, field, chosen in (
        ("originated", "in_interface", match.in_interfaces),
        ("delivered", "out_interface", match.out_interfaces),
    ):
        if paths == (path,) and chosen and not chosen.has(""):
            raise invalid(f"it can match no packet: one that is {path} has no {field}", field)
    return match._replace(paths=paths)


def in_family(conditions: list[Match], family: Family) -> list[Match]:
    """`icmp` means nothing in IPv6, nor `icmpv6` in IPv4."""
    found = []
    for match in conditions:
        if match.protocols_except:
            own = services.in_family(tuple(Service(p, None) for p in match.protocols_except), family)
            found.append(match._replace(protocols_except=tuple(kind.protocol for kind in own) or None))
        elif not match.services or (kinds := services.in_family(match.services, family)) == match.services:
            found.append(match)
        elif kinds:
            found.append(match._replace(services=kinds))
    return found


def _without(match: Match, holes: Services) -> list[Match]:
    left = services.subtract(match.services or tuple(Service(hole.protocol, None) for hole in holes), holes)
    found = [match._replace(services=left)] if left else []
    if match.services is None:
        found.append(match._replace(protocols_except=tuple(hole.protocol for hole in holes)))
    return found


def _flags(rule: RuleDocument) -> int | None:
    if not rule.get("established", True):
        raise invalid("false could mean 'any' or 'not established'; leave it out for any", "established")
    flags = tcp_flags.ESTABLISHED if "established" in rule else None
    if "tcp_flags" in rule:
        with at("tcp_flags"):
            if not (flags := tcp_flags.parse(listed(rule["tcp_flags"])) & (flags or tcp_flags.ALL)):
                raise ValueError("no established packet has these flags")
    return flags


def _interfaces(rule: RuleDocument, field: str) -> Interfaces | None:
    fields, exceptions = cast(dict[str, str | list[str]], rule), f"{field}_except"
    if field not in fields and exceptions not in fields:
        return None
    with at(field):
        names = interfaces.parse_names(listed(fields.get(field, []))) or ["*"]
    with at(exceptions):
        found = interfaces.gather(names, interfaces.parse_names(listed(fields.get(exceptions, []))))
        if not found.names:
            raise ValueError("this leaves no interface")
    return found
