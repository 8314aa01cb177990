"""A device as the inventory describes it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    model_validator,
)

from agentsvc_policies import addresses
from agentsvc_policies.address_text import parse_host
from agentsvc_policies.errors import quoted
from agentsvc_policies.schema import Name


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _check_host(host: str) -> str:
    host = host.strip()
    if is_address(host):
        parse_host(host)
    elif not re.fullmatch(r"\w[\w.-]{0,252}", host, re.ASCII):
        raise ValueError(f"{quoted(host)} is neither an IP address nor a host name")
    return host


def _check_address(address: str) -> str:
    return addresses.text(*parse_host(address))


def _check_interface(name: str) -> str:
    if not re.fullmatch(r"\w[\w./:-]{0,63}", name, re.ASCII):
        raise ValueError(f"{quoted(name)} is not an interface name")
    return name


def _beside_inventory(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "")) / path.expanduser()


def is_address(host: str) -> bool:
    """Whether `host` is written as an IP address, not as a name."""
    return ":" in host or host.replace(".", "").isdecimal()


Folded = BeforeValidator(_folded)
OneOrMore = BeforeValidator(_listed)
Host = Annotated[str, AfterValidator(_check_host)]
Port = Annotated[int, Field(ge=1, le=65535)]
File = Annotated[Path, AfterValidator(_beside_inventory)]
Interfaces = Annotated[tuple[Annotated[str, AfterValidator(_check_interface)], ...], OneOrMore]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class Login(Settings):
    host: Host | None = None
    port: Port | None = None
    username: str | None = None
    password: SecretStr | None = None
    ssh_key: File | None = None
    known_hosts: File | None = None
    legacy_ssh: bool = False
    _tag: str = ""

    @property
    def tag(self) -> str:
        """By which another instance can tell this one's logins, and end them."""
        return self._tag

    def tagged(self, tag: str) -> Self:
        copy = self.model_copy()
        copy._tag = tag
        return copy

    @property
    def usual_port(self) -> int:
        return 22

    @property
    def login_port(self) -> int:
        return self.port or self.usual_port

    @property
    def uses_telnet(self) -> bool:
        return self.usual_port == 23

    @property
    def where(self) -> str:
        return f"{self.host} port {self.login_port}"


class ProbeHost(Login):
    host: Host


class Latency(Settings):
    port: Port | None = None


class Throughput(Settings):
    port: Port = 5201
    seconds: Annotated[int, Field(ge=1, le=60)] = 1


class Guard(Settings):
    """With neither figure, it trips only when a probe that worked stops working."""

    max_latency_increase_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    min_throughput_ratio: Annotated[float, Field(gt=0, le=1)] | None = None


class Probes(Settings):
    target: Host
    latency: Latency | None = None
    throughput: Throughput | None = None
    via: ProbeHost | None = None
    guard: Guard | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_means_wanted(cls, data: Any) -> Any:
        """`latency:` with nothing after it asks for the defaults, and a bare target for latency."""
        if not isinstance(data, dict):
            return data
        named = {key: data[key] or {} for key in ("latency", "throughput") if key in data}
        named = named or ({"latency": {}} if data.keys() <= {"target", "via", "guard"} else {})
        return data | named | ({"guard": data["guard"] or {}} if data.get("guard", 1) is None else {})

    @model_validator(mode="after")
    def _guard_has_its_probes(self) -> Self:
        if self.guard and self.guard.max_latency_increase_ms is not None and not self.latency:
            raise ValueError("guard.max_latency_increase_ms needs the latency probe")
        if self.guard and self.guard.min_throughput_ratio and not self.throughput:
            raise ValueError("guard.min_throughput_ratio needs the throughput probe")
        return self


class Sides(Settings):
    outside: Interfaces = ()
    inside: Interfaces = ()

    @model_validator(mode="after")
    def _apart(self) -> Self:
        if both := set(self.outside) & set(self.inside):
            raise ValueError(f"{min(both)} cannot be both outside and inside")
        return self


class Device(Login):
    platform: Annotated[str, Folded]
    transport: Annotated[str, Folded] = "ssh"
    sudo: bool = False
    groups: Annotated[tuple[Name, ...], OneOrMore] = ()
    interfaces: Sides = Sides()
    placement: Annotated[Literal["ingress", "egress"], Folded] = "ingress"
    capacity: Annotated[int, Field(ge=1)] | None = None
    probes: Probes | None = None
    service_address: Annotated[str, AfterValidator(_check_address)] | None = None
    enable_password: SecretStr | None = None
    certificate: File | None = None
    adopt: bool = False
    save: bool = False
    scp: bool = True
    window: Annotated[int, Field(ge=1, le=1000)] = 32
    cpu_seconds: Annotated[float, Field(ge=0.01, le=60)] = 5

    @property
    def usual_port(self) -> int:
        return {"telnet": 23, "http": 80, "https": 443}.get(self.transport, 22)

    @property
    def probe_host(self) -> Login | None:
        """Where probes run, if not on the service's host. It shares the device's `known_hosts` by default."""
        via = self.probes and self.probes.via
        return via.model_copy(update={"known_hosts": via.known_hosts or self.known_hosts}) if via else None
