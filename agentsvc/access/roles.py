"""Senders, and what an agent is limited to."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from agentsvc.store.records import SELF
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import InputError
from agentsvc_policies.schema import Name
from agentsvc_policies.units import parse_seconds

Role = Literal["viewer", "agent", "operator", "admin"]


def _check_addresses(addresses: list[str]) -> list[str]:
    try:
        parse_addresses(addresses)
    except InputError as error:
        raise ValueError(error.problems[0].cause) from None
    return addresses


def _check_unreserved(name: str) -> str:
    if name.lower() in (ADMIN.name, SELF):
        raise ValueError(f"the name {name} is reserved")
    return name


_Seconds = Annotated[
    float, BeforeValidator(parse_seconds), WithJsonSchema({"type": ["string", "number"]}, "validation")
]
TokenName = Annotated[
    str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._@+-]{0,63}$"), AfterValidator(_check_unreserved)
]


class Limits(BaseModel):
    """They keep one bad detector from taking the network down."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    targets: Annotated[list[Name], Field(min_length=1, max_length=1000)] | None = None
    """The devices and groups that it may change. Default: all."""
    destinations: Annotated[list[str], Field(max_length=1000), AfterValidator(_check_addresses)] = []
    """The destinations that it may block with no source."""
    default_ttl: _Seconds = 3600
    max_ttl: _Seconds = 86400
    max_entries: Annotated[int, Field(ge=1, le=10_000_000)] = 10_000
    ipv4_space: Annotated[int, Field(ge=0, le=32)] = 12
    """In all, its blocks may name as many sources as a prefix of this length holds."""
    ipv6_space: Annotated[int, Field(ge=0, le=128)] = 36
    rate: Annotated[float, Field(ge=0.1, le=1_000_000)] = 200
    """Requests a second. It may use ten seconds' worth at once."""


class Sender(NamedTuple):
    name: str
    role: Role
    limits: Limits | None = None  # of an agent


ADMIN = Sender("admin", "admin")
SERVICE = Sender(SELF, "admin")
