"""What the service tells its users. These models are the API's replies."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentsvc_drivers.cpu import CpuLoad
from agentsvc_policies.model import Action, Direction

Status = Literal[
    "enforced", "pending", "partial", "failed", "rolling_back", "rolled_back", "superseded", "planned"
]


class Report(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Timing(Report):
    accept: float
    """Reading the request and syncing it to disk."""
    queued: float
    compile: float
    connect: float
    push: float
    """With the read-back, where the two travel together: on IOS, and for a short edit on Linux."""
    verify: float
    total: float
    """From the request to the read-back, without probes."""


class Bytes(Report):
    """TCP payload on the device's connection, read-back included."""

    sent: int
    received: int
    packets: int
    """Both ways. 0 on the local transport."""


class ProbeReading(Report):
    latency_ms: float | None
    throughput_mbps: float | None
    taken_at: datetime
    age_seconds: float | None = None
    """How old it was when the change began, if it was not taken for that change."""
    not_measured: dict[str, str] = Field(default_factory=dict)


class ProbePair(Report):
    before: ProbeReading | None = None
    after: ProbeReading | None = None


class Prediction(Report):
    """Of `timing_ms.total`, less any queueing or connecting. Nine in ten fall from low to high."""

    low: float
    median: float
    high: float


class Effect(Report):
    before: float
    after: float


class Expected(Report):
    """For traffic that the change does not itself match."""

    latency_ms: Effect | None
    throughput_mbps: Effect | None


class RuleName(Report):
    policy: str
    rule: int | None
    """The index in the policy's `rules`, where that is known."""


class VerdictChange(Report):
    """Packets that one old rule and one new rule treat differently."""

    before: str
    """An action, `unmatched`, a rate limit or `unlimited`."""
    after: str
    direction: Direction
    packets: dict[str, str]
    """An outline of their `source`, `destination` and `service`."""
    example: dict[str, Any]
    """One of them, as the body of a trace."""
    rule_before: RuleName | None
    rule_after: RuleName | None


class Verdicts(Report):
    equivalent: bool
    changes: list[VerdictChange]
    complete: bool
    """False if more packets have the same changes of verdict."""


class DeviceResult(Report):
    device: str
    status: Status = "pending"
    error: str | None = None
    added: int = 0
    removed: int = 0
    entries: int | None = None
    """How many the device holds afterwards."""
    capacity: int | None = None
    shared_with: int = 0
    """How many other changes went in the same push. The figures are those of the whole push."""
    predicted_ms: Prediction | None = None
    timing_ms: Timing | None = None
    bytes: Bytes | None = None
    cpu_percent: CpuLoad | None = None
    probes: ProbePair | None = None
    expected: Expected | None = None
    """In a dry run, what earlier probes suggest."""
    not_measured: dict[str, str] = Field(
        default_factory=lambda: {"predicted_ms": "the change has not been planned"}
    )
    """Why each null figure is null."""
    notes: list[str] = Field(default_factory=list)
    commands: list[str] | None = None
    """In a dry run, what would be sent."""
    verdicts: Verdicts | None = None
    """In a dry run, which packets would get another verdict."""


class DeploymentReport(Report):
    id: str | None
    """Null in a dry run."""
    status: Status
    policy: str
    version: int | None
    created_at: datetime
    confirm_by: datetime | None = None
    """It is rolled back at this time, unless it is confirmed. Null once it has been."""
    reason: str | None = None
    """Why it was rolled back."""
    devices: list[DeviceResult]


class Reply(Report):
    policy: str
    version: int | None
    """Null in a dry run."""
    expires_at: datetime | None
    notes: list[str]
    shadowed_by: list[str]
    """Policies above this block that permit part of what it denies."""
    deployment: DeploymentReport


class VersionReport(Report):
    version: int
    owner: str
    created_at: datetime
    expires_at: datetime | None
    withdrawn: bool
    deployment: str


class PolicySummary(Report):
    name: str
    version: int
    owner: str
    created_at: datetime
    expires_at: datetime | None
    deployment: str
    priority: int
    direction: Direction
    is_block: bool
    devices: list[str]


class PolicyReport(PolicySummary):
    document: dict[str, Any]
    """The policy as it was sent."""


class DeviceReport(Report):
    name: str
    platform: str
    transport: str
    groups: list[str]
    instance: str | None = None
    """The one that drives it, where several share the store."""
    reachable: bool = False
    paused: bool = False
    """It is paused or released, and `error` says until when."""
    error: str | None
    software: str | None = None
    policies: int
    pending: int
    """Changes that have not reached it yet."""
    refused: list[str] = Field(default_factory=list)
    """Policies whose latest version it would not take."""
    entries: int | None = None
    capacity: int | None
    drift_repaired_at: datetime | None = None
    """When its rules were last found changed by somebody else, and put right."""
    cpu_percent: float | None = None
    probes: ProbeReading | None = None


class RuleReport(Report):
    policy: str
    """Its name, `(blocks-PRIORITY)` for the sets that blocks share, or `(exempt)`."""
    rule: str
    packets: int
    bytes: int | None
    """IOS counts only packets."""


class TraceStep(Report):
    policy: str
    owner: str | None
    rule: int | None
    """The index in the policy's `rules`."""
    action: Action


class TraceReport(Report):
    decided_by: TraceStep | None
    """Null if no rule matches, and the packet is treated as it was before."""
    limited_by: list[TraceStep]
