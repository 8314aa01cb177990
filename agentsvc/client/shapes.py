"""The service's replies, as typed dictionaries. docs/api.md says what each field means."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]
Status = Literal[
    "enforced", "pending", "partial", "failed", "rolling_back", "rolled_back", "superseded", "planned"
]


class Options(TypedDict, total=False):
    wait: float
    dry_run: bool
    probe: bool | None
    confirm: float | None
    if_match: int
    idempotency_key: str


class Claim(TypedDict, total=False):
    tag: str
    destination: bool
    ttl: str | float | None
    targets: Sequence[str] | None


class Forecast(TypedDict):
    low: float
    median: float
    high: float


class Timing(TypedDict):
    accept: float
    queued: float
    compile: float
    connect: float
    push: float
    verify: float
    total: float


class DeviceResult(TypedDict):
    device: str
    status: Status
    error: str | None
    added: int
    removed: int
    entries: int | None
    capacity: int | None
    shared_with: int
    predicted_ms: Forecast | None
    timing_ms: Timing | None
    bytes: dict[str, int] | None
    cpu_percent: Json | None
    probes: Json | None
    expected: Json | None
    not_measured: dict[str, str]
    notes: list[str]
    commands: list[str] | None
    verdicts: Json | None


class Deployment(TypedDict):
    id: str | None
    status: Status
    policy: str
    version: int | None
    created_at: str
    confirm_by: str | None
    reason: str | None
    devices: list[DeviceResult]


class Reply(TypedDict):
    policy: str
    version: int | None
    expires_at: str | None
    notes: list[str]
    shadowed_by: list[str]
    deployment: Deployment


class Blocked(TypedDict):
    replies: list[Reply]


class Unblocked(Blocked):
    not_claimed: list[str]
    remaining: list[Json]


class Alert(TypedDict):
    address: str
    status: NotRequired[Literal["firing", "resolved"]]
    ttl: NotRequired[str | float]
    reason: NotRequired[str]


class Outcome(TypedDict):
    address: str | None
    result: Literal["blocked", "renewed", "repeated", "lifted", "kept", "not_blocked", "refused", "ignored"]
    alerts: int
    cause: str | None
    policy: str | None
    deployment: str | None
    status: Status | None
    notes: list[str]
    shadowed_by: list[str]


class Event(TypedDict):
    number: int
    at: str
    kind: str
    actor: str
    policy: str | None
    version: int | None
    device: str | None
    detail: Json
