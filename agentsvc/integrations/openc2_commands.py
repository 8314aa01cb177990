"""The commands of OpenC2's Stateless Packet Filtering profile (SLPF) 1.0, and what they mean as policies."""

import ipaddress
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from agentsvc_policies import documents
from agentsvc_policies.errors import InputError, Problem, invalid, quoted

_NETS = ["ipv4_net", "ipv6_net", "ipv4_connection", "ipv6_connection"]
PAIRS = {"allow": _NETS, "deny": _NETS, "query": ["features"], "delete": ["slpf:rule_number"]}
_CLOCK_SKEW_MS = 1000

T = TypeVar("T")
Action = Literal[
    "scan", "locate", "query", "deny", "contain", "allow", "start", "stop", "restart", "cancel", "set",
    "update", "redirect", "create", "delete", "detonate", "restore", "copy", "investigate", "remediate",
]  # fmt: skip
Choice = Annotated[dict[str, Any], Field(min_length=1, max_length=1)]
Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
Port = Annotated[int, Field(ge=0, le=65535)]
FEATURES = TypeAdapter(list[Literal["versions", "profiles", "pairs", "rate_limit"]])
NUMBER: TypeAdapter[int] = TypeAdapter(Count)


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class _Exact(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @field_validator("*", mode="before")
    @classmethod
    def _not_null(cls, value: Any) -> Any:
        """An absent field means any, so a null must not pass for one."""
        if value is None:
            raise ValueError("is null")
        return value


class _ProfileArguments(_Exact):
    drop_process: Literal["none", "reject", "false_ack"] | None = None
    persistent: bool | None = None
    direction: Literal["both", "ingress", "egress"] | None = None
    insert_rule: Count | None = None


class Arguments(_Exact):
    model_config = ConfigDict(extra="allow")  # another profile's are well formed, and not supported

    start_time: Count | None = None
    stop_time: Count | None = None
    duration: Count | None = None
    response_requested: Literal["none", "ack", "status", "complete"] = "complete"
    slpf: _ProfileArguments = _ProfileArguments()

    def seconds(self, now_ms: float) -> float | None:
        """How long from now the rule is to hold. It is 0 if its time has passed."""
        start, stop, duration = self.start_time, self.stop_time, self.duration
        if duration is not None and stop is None:
            stop = (round(now_ms) if start is None else start) + duration
        elif duration is not None and stop is not None:
            start = stop - duration
        if start is not None and start > now_ms + _CLOCK_SKEW_MS:
            raise Refusal(501, "Option not supported: a start time in the future")
        return None if stop is None else max(0, round(stop - now_ms)) / 1000


def _check_arguments(given: Arguments) -> Arguments:
    if not given.model_fields_set:
        raise ValueError("must not be empty")
    if None not in (given.start_time, given.stop_time, given.duration):
        raise ValueError("give at most two of start_time, stop_time and duration")
    if given.stop_time is not None and (given.start_time or 0) > given.stop_time:
        raise ValueError("stop_time is before start_time")
    if given.slpf.insert_rule is not None and given.response_requested != "complete":
        raise ValueError("insert_rule needs response_requested to be complete")
    return given


class Command(_Exact):
    action: Action
    target: Choice
    args: Annotated[Arguments, AfterValidator(_check_arguments)] = Arguments()
    actuator: Choice | None = None
    command_id: Annotated[str, Field(pattern=r"^\S{0,36}$")] | None = None


class Specifiers(_Exact):
    hostname: str | None = None
    named_group: str | None = None
    asset_id: str | None = None
    asset_tuple: Annotated[list[str], Field(max_length=10)] | None = None


class _Connection(_Exact):
    src_addr: str | None = None
    dst_addr: str | None = None
    src_port: Port | None = None
    dst_port: Port | None = None
    protocol: Literal["icmp", "tcp", "udp", "sctp"] | None = None


_COMMAND, _SPECIFIERS, _CONNECTION = TypeAdapter(Command), TypeAdapter(Specifiers), TypeAdapter(_Connection)


def checked(schema: TypeAdapter[T], data: Any, *path: str) -> T:
    """OpenC2's keys have one letter case, so `documents.validate` would be too kind."""
    try:
        return schema.validate_python(data)
    except ValidationError as failure:
        errors = failure.errors()[: documents.MAX_PROBLEMS]
        raise InputError(*(Problem(documents.cause(e), (*path, *e["loc"])) for e in errors)) from None


def read(data: Any) -> Command:
    return checked(_COMMAND, data)


def check_supported(command: Command) -> Specifiers:
    """Raises Refusal or InputError unless it is a command of this profile. Gives the devices it is for."""
    [target], args = command.target, command.args
    if command.action not in PAIRS:
        raise Refusal(501, f"Command not supported: {command.action}")
    if target not in PAIRS[command.action]:
        raise Refusal(501, f"Target type not supported: {quoted(target)}")
    others = sorted(args.model_fields_set - {"response_requested"})
    if command.action == "query" and (others or args.response_requested != "complete"):
        raise invalid("query features takes no argument but response_requested: complete", "args")
    if args.model_extra:
        raise Refusal(501, f"Option not supported: {quoted(next(iter(args.model_extra)))}")
    if command.action == "delete" and others:
        raise Refusal(501, f"Option not supported: {others[0]} on delete")
    if args.slpf.drop_process and command.action != "deny":
        raise invalid("is only for deny", "args", "slpf", "drop_process")
    if args.slpf.drop_process == "false_ack":
        raise Refusal(501, "Option not supported: drop_process false_ack")
    if args.slpf.persistent is False:
        raise Refusal(501, "Option not supported: persistent false; every rule survives a restart")
    [(profile, given)] = (command.actuator or {"slpf": {}}).items()
    if profile != "slpf":
        raise Refusal(501, f"Actuator not supported: {quoted(profile)}")
    specifiers = checked(_SPECIFIERS, given, "actuator", "slpf")
    if specifiers.asset_tuple:
        raise Refusal(501, "Option not supported: asset_tuple")
    return specifiers


def policy_of(command: Command) -> dict[str, Any]:
    """An allow or a deny as a policy, without its name, devices and time."""
    [(target, value)], options = command.target.items(), command.args.slpf
    denial = "reject" if options.drop_process == "reject" else "deny"
    action, is_ipv4 = "permit" if command.action == "allow" else denial, target.startswith("ipv4")
    if target.endswith("_net"):
        net = _net(value, is_ipv4, "target", target)
        matches: list[dict[str, Any]] = [{"source": net}, {"destination": net}]
    else:
        matches = [_match(checked(_CONNECTION, value, "target", target), is_ipv4, target)]
    return {
        "direction": {"ingress": "inbound", "egress": "outbound"}.get(options.direction or "", "both"),
        "rules": [{"action": action, **match} for match in matches],
    }


def _match(connection: _Connection, is_ipv4: bool, target: str) -> dict[str, Any]:
    if not connection.model_dump(exclude_none=True):
        raise invalid("must not be empty", "target", target)
    match: dict[str, Any] = {
        field: _net(value, is_ipv4, "target", target, key)
        for field, key in (("source", "src_addr"), ("destination", "dst_addr"))
        if (value := getattr(connection, key)) is not None
    } or {"source": "0.0.0.0/0" if is_ipv4 else "::/0"}
    protocol, port = connection.protocol, connection.dst_port
    if protocol == "icmp" and (port, connection.src_port) != (None, None):
        raise Refusal(501, "Option not supported: ports with icmp")
    if connection.src_port is not None:
        match["source_port"] = connection.src_port
    if port is not None:
        match["service"] = [f"{each}/{port}" for each in ([protocol] if protocol else ["tcp", "udp"])]
    elif protocol:
        match["service"] = "icmpv6" if protocol == "icmp" and not is_ipv4 else protocol
    return match


def _net(value: Any, is_ipv4: bool, *path: str) -> str:
    try:
        if isinstance(value, str) and re.fullmatch(r"[0-9A-Fa-f:.]+(/[0-9]+)?", value):
            return str((ipaddress.IPv4Network if is_ipv4 else ipaddress.IPv6Network)(value, strict=False))
    except ValueError:
        pass
    raise invalid(f"{quoted(str(value))} is not an IPv{4 if is_ipv4 else 6} address or prefix", *path)
