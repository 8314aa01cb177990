"""What goes into the store, and what comes out."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sqlalchemy import Executable

from agentsvc.errors import Forbidden, Stale
from agentsvc.reports import Status as Status
from agentsvc_policies.errors import quoted

SELF = "agentsvc"  # the actor of expiries, automatic rollbacks and repairs

ChangeKind = Literal["apply", "withdraw", "expire", "rollback", "redeploy"]
EventKind = Literal[
    ChangeKind,
    "deployment",
    "confirm",
    "network",
    "token",
    "revoke",
    "denied",
    "pause",
    "resume",
    "release",
    "device",
    "drift",
    "guard",
    "instance",
    "inventory",
]


class Document(NamedTuple):
    digest: str
    body: bytes


class Version(NamedTuple):
    policy: str
    number: int
    owner: str
    created_at: float
    expires_at: float | None
    digest: str | None
    deployment: str
    networks: str | None = None  # JSON: the digest of each shared network that it was read with
    strict: bool = False  # an agent sent it, so protection covers every rule


@dataclass(slots=True)
class Terms:
    """How a version is to be deployed. The instance that stores it decides, so that all agree."""

    origin: str = ""  # that instance
    holding: list[str] = field(default_factory=list)  # the devices that are to hold it
    dropping: list[str] = field(default_factory=list)
    unreviewed: list[str] = field(default_factory=list)  # those whose own addresses were not known
    probe: bool | None = None
    size: int = 0  # how many addresses and ranges came in its request
    guarded: bool = False
    accepted: float = 0  # seconds from its request until it was stored


class Change(NamedTuple):
    """A request for the next version of a policy. With no document, it is a withdrawal."""

    kind: ChangeKind
    actor: str
    policy: str
    owner: str
    document: Document | None = None
    expires_at: float | None = None
    only_after: int | None = None  # leave it out unless this version is still the newest
    networks: str | None = None
    strict: bool = False
    confirm_by: float | None = None
    terms: Terms | None = None


class Condition(NamedTuple):
    """What must be true of a policy for a sender to change it."""

    owner: str | None = None
    if_match: Collection[str] | None = None  # version numbers, or `*` for any
    if_none_match: Collection[str] = ()

    def check(self, name: str, version: int | None, owner: str | None = None) -> None:
        """`version` is None if there is no such thing now."""
        if self.owner and owner not in (None, self.owner):
            raise Forbidden(f"{quoted(name)} belongs to {owner}, and an agent may change only its own")
        tags = set() if version is None else {"*", str(version)}
        if (self.if_match is not None and tags.isdisjoint(self.if_match)) or tags & {*self.if_none_match}:
            now = "does not exist" if version is None else f"is at version {version}"
            raise Stale(f"{quoted(name)} {now}, which If-Match or If-None-Match rules out")


class Key(NamedTuple):
    """An Idempotency-Key, and a digest of the request that it came with."""

    actor: str
    key: str
    fingerprint: str


class Repeated(Exception):
    """The key has been used. `replies` has the remarks of each change, with its `deployment`."""

    def __init__(self, fingerprint: str, replies: list[dict[str, Any]]) -> None:
        self.fingerprint, self.replies = fingerprint, replies


@dataclass(slots=True)
class Event:
    """A row of the log."""

    kind: EventKind
    actor: str = SELF
    policy: str | None = None
    version: int | None = None
    device: str | None = None
    detail: Mapping[str, Any] | None = None
    at: float = field(default_factory=time.time)


class Batch(NamedTuple):
    """Writes that are made together or not at all."""

    changes: Sequence[Change] = ()
    condition: Condition = Condition()
    key: Key | None = None
    remarks: Sequence[Mapping[str, Any]] = ()  # one for each change, kept with the key
    documents: Sequence[Document] = ()
    statements: Sequence[Executable] = ()
    events: Sequence[Event] = ()


class DeploymentRow(NamedTuple):
    id: str
    policy: str
    version: int
    created_at: float
    status: Status
    devices: bytes
    reason: str | None = None
    confirm_by: float | None = None
    terms: str | None = None
    progress: str | None = None
    revision: int | None = None
