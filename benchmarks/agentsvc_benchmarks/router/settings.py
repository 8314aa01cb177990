"""What a router is started with, and the ways in which it can be told to misbehave."""

import dataclasses
import json
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

USERNAME = PASSWORD = ENABLE_SECRET = "lab"


class StartError(Exception):
    """The settings cannot be put into effect."""


def _check_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


Pattern = Annotated[str, AfterValidator(_check_pattern)]
Port = Annotated[int, Field(ge=0, le=65535)]
Count = Annotated[int, Field(ge=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
KernelName = Annotated[str, Field(pattern=r"^[\w.-]{1,15}$")]


@dataclass(frozen=True, config=ConfigDict(extra="forbid"))
class Settings:
    """A port of 0 picks a free one, and None turns that server off. An empty pattern matches no line."""

    host: str = "127.0.0.1"
    telnet_port: Port | None = 0
    ssh_port: Port | None = 0
    http_port: Port | None = 0
    https_port: Port | None = None
    cert_file: str | None = None  # where to write the HTTPS certificate
    host_key: str | None = None  # a private key file; by default a fresh key
    legacy_ssh: bool = False  # offer only SHA-1 key exchange and ssh-rsa
    profile: Literal["ios15", "iosxe17"] = "ios15"
    hostname: Annotated[str, Field(pattern=r"^[\w.-]{1,63}$")] = "Router"
    # IOS name -> kernel name. With these, the router filters in the network namespace that it runs in.
    interfaces: dict[str, KernelName] = dataclasses.field(default_factory=dict)
    archive: bool = True  # whether `archive` starts configured
    extra_config: str = ""

    # `emulator set` can change the rest while the router runs.
    line_cost_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    minute_seconds: Seconds = 60  # the length of a minute of the revert timer
    cpu_interval_seconds: Seconds = 5
    commandset: bool | None = None  # by default, only on IOS-XE
    csrf: bool = True  # whether a commandset needs the token
    commandset_stops: bool = False  # whether a commandset ends at its first error
    http_requests: Count = 0  # the most on one connection; 0 is no limit
    http_body_bytes: Count = 16 << 20
    vty_lines: Count = 16
    start_enabled: bool = False  # a login lands at `#`
    refuse: Pattern = ""  # such lines are invalid input
    drop: Pattern = ""  # such lines are ignored without a word
    hang: Pattern = ""  # after such a line, its connection never answers again
    cut_after: Count = 0  # cut the connection that sends this many more configuration lines, once
    upload_bytes: Count = 0  # keep only this much of an upload, without a word; 0 is no limit
    tcam_entries: Count = 0  # room for all bound lists together; 0 is no limit
    banner: str = ""
    byte_writes: bool = False
    syslog_every: Count = 0  # put a syslog line in the middle of every Nth answer
    ignore_terminal: bool = False  # `terminal width` and `terminal length` do nothing

    @property
    def xe(self) -> bool:
        return self.profile == "iosxe17"

    def to_json(self) -> str:
        """The argument of `python -m agentsvc_benchmarks.router`."""
        return json.dumps(dataclasses.asdict(self))


_NAMES = [field.name for field in dataclasses.fields(Settings)]
CHANGEABLE = _NAMES[_NAMES.index("line_cost_ms") :]
