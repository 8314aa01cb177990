"""The shape of a policy as it is written, in JSON or YAML."""

import re
from typing import Annotated, Required

from pydantic import AfterValidator, ConfigDict, Field, StrictInt, TypeAdapter, with_config
from typing_extensions import TypedDict

from agentsvc_policies.errors import quoted

MAX_RULES = 200_000
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@+-]{0,199}")


def _check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"{quoted(name)} must be up to 200 letters, digits and ._:@+-, not starting with a sign"
        )
    return name


Name = Annotated[str, AfterValidator(_check_name), Field(json_schema_extra={"pattern": f"^{_NAME.pattern}$"})]
Texts = Annotated[str | Annotated[list[str], Field(min_length=1)], Field(union_mode="left_to_right")]
Ports = str | StrictInt | Annotated[list[str | StrictInt], Field(min_length=1)]


@with_config(ConfigDict(extra="forbid", use_attribute_docstrings=True))
class RuleDocument(TypedDict, total=False):
    """One rule. An absent match field means any."""

    action: Required[str]
    """permit, deny, reject or limit."""
    source: Texts
    """Addresses, prefixes, ranges, address/netmask pairs, network names or `any`."""
    source_except: Texts
    destination: Texts
    destination_except: Texts
    service: Texts
    """Like tcp/22, udp/1000-2000, icmp/8, icmp/3/4, gre, or a service name."""
    service_except: Texts
    source_port: Ports
    established: bool
    """TCP with ACK or RST set."""
    tcp_flags: Texts
    """Like `+syn -ack`. With a list, a packet must pass one of the tests."""
    in_interface: Texts
    """Linux interfaces by which a packet entered, like eth0 or tun*."""
    in_interface_except: Texts
    out_interface: Texts
    """Linux interfaces by which it leaves. Needs the placement egress."""
    out_interface_except: Texts
    state: Texts
    """Connection tracking: new, established, related, invalid or untracked."""
    rate: str
    """With action limit: what each source may send, like 10Mbps."""
    log: bool
    comment: str


@with_config(ConfigDict(extra="forbid", use_attribute_docstrings=True))
class PolicyDocument(TypedDict, total=False):
    """A named list of rules, and where and for how long it holds."""

    name: Name
    """Sending a name again makes a new version. Generated when absent."""
    targets: Texts
    """Devices or groups. Default: every device."""
    priority: Annotated[int, Field(ge=0, le=1000)]
    """Higher is matched first. Default: 100."""
    direction: str
    """both (default), inbound or outbound."""
    path: Texts
    """Linux: only packets that are delivered to the device, forwarded, or originated by it. Default: all."""
    ttl: str | Annotated[float, Field(strict=True)]
    """Seconds, or a duration like 15m. Default: no expiry."""
    protect: bool
    """False lets a block cover protected addresses."""
    optimize: bool
    """Deploy the fewest rules found that are proved to give the same verdicts."""
    description: str
    networks: dict[Name, Texts]
    services: dict[Name, Texts]
    rules: Required[Annotated[list[RuleDocument], Field(min_length=1, max_length=MAX_RULES)]]


POLICY_SCHEMA = TypeAdapter(PolicyDocument)


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
