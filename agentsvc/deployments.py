"""One version of a policy on its way to its devices."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from agentsvc.reports import DeploymentReport, DeviceResult, Status
from agentsvc.store.records import DeploymentRow, Event, Version
from agentsvc_drivers.cpu import CpuLoad
from agentsvc_drivers.driver import Spent
from agentsvc_policies.model import Policy

SHORT = 200  # entries
_RESULTS = TypeAdapter(list[DeviceResult])


class Probe(Enum):
    NONE = auto()
    AROUND = auto()  # readings of its own, before and after
    SHARED = auto()  # the latest earlier reading, and one after the whole burst


class Undo(NamedTuple):
    """Deployments that are rolled back together. `restore` says whether they were still the newest."""

    deployments: list["Deployment"]
    restore: Callable[[], Awaitable[bool]]


class Deployment:
    def __init__(
        self,
        version: Version,
        on_update: Callable[["Deployment", bool], None],
        confirm_by: float | None,
        origin: str,
    ) -> None:
        self.version, self.confirm_by, self.origin = version, confirm_by, origin
        self.probe = Probe.NONE
        self.size = 0  # how many addresses and ranges came in its request
        self.owner_holds = 0  # entries in all, if its owner is an agent
        self.results: dict[str, DeviceResult] = {}
        self.awaited: set[str] = set()  # devices with news still to come that a reply should wait for
        self.may_roll_back = False  # if a device refuses it
        self.guarded = False  # it is rolled back if it breaks a guard
        self.tripped: set[str] = set()  # the devices whose guard it broke
        self.reason: str | None = None  # why it must be rolled back
        self.undo: Undo | None = None  # default: return to its policy's last good version
        self.is_new = True  # until its first update
        self.logged: Status = "pending"  # its status in the store
        self.counted: Status = "pending"  # and in the metrics
        self.outcome: Status | None = None  # set by a rollback; it overrides what the devices say
        self.settled = asyncio.Event()
        self._on_update = on_update

    @property
    def status(self) -> Status:
        found = {result.status for result in self.results.values()}
        ranked: tuple[Status, ...] = ("failed", "superseded", "pending")
        worst: Status = next((status for status in ranked if status in found), "enforced")
        return self.outcome or ("partial" if worst == "failed" else worst)

    def updated(self, is_news: bool = True) -> None:
        """Without `is_news`, the change came from the store."""
        self._on_update(self, is_news)
        self.is_new = False
        if not self.awaited and self.outcome != "rolling_back":
            self.settled.set()

    def report(self) -> DeploymentReport:
        version = self.version
        return DeploymentReport(
            id=version.deployment,
            status=self.status,
            policy=version.policy,
            version=version.number,
            created_at=version.created_at,  # type: ignore[arg-type]
            confirm_by=self.confirm_by,  # type: ignore[arg-type]
            reason=self.reason,
            devices=list(self.results.values()),
        )

    def row(self) -> DeploymentRow:
        version, devices = self.version, _RESULTS.dump_json(list(self.results.values()))
        return DeploymentRow(
            version.deployment,
            version.policy,
            version.number,
            version.created_at,
            self.status,
            devices,
            self.reason,
            progress=json.dumps([sorted(self.awaited), self.outcome]),
        )

    def event(self) -> Event:
        errors = {name: result.error for name, result in self.results.items() if result.error}
        detail = {
            "id": self.version.deployment,
            "status": self.status,
            "reason": self.reason,
            "errors": errors,
        }
        return Event("deployment", policy=self.version.policy, version=self.version.number, detail=detail)

    def merge(self, row: DeploymentRow, is_driven: Callable[[str], bool]) -> list[DeviceResult]:
        """Take in what another instance has stored, and give the results that were taken.

        What is known here, and not yet stored, is kept: a result or an outcome never goes back.
        """
        awaited, outcome = json.loads(row.progress or "[[], null]")
        was_over, is_over = (each not in (None, "rolling_back") for each in (self.outcome, outcome))
        self.logged, self.reason = row.status, self.reason or row.reason
        self.outcome = self.outcome if was_over else outcome or self.outcome
        taken = []
        for result in _RESULTS.validate_json(row.devices):
            name, known = result.device, self.results.get(result.device)
            if known and is_driven(name):
                known.status = result.status if is_over and result.status == "rolled_back" else known.status
            elif not known or known.status == "pending" or result.status != "pending":
                result.status = known.status if known and was_over else result.status
                self.results[name] = result
                self.awaited.add(name) if name in awaited else self.awaited.discard(name)
                self.tripped |= {name} if self.reason in result.notes else set()
                taken.append(result)
        if is_over:
            self.awaited.clear()
        return taken


def stored_report(row: DeploymentRow) -> DeploymentReport:
    return DeploymentReport.model_validate(row._asdict() | {"devices": _RESULTS.validate_json(row.devices)})


@dataclass(eq=False)
class Job:
    """A deployment's work on one device. With no policy, the device is to drop it."""

    deployment: Deployment
    result: DeviceResult
    policy: Policy | None
    probe: Probe = Probe.NONE
    accept_seconds: float = 0
    reviewed: bool = True  # the device's addresses were known when the policy was accepted
    is_checked: bool = True  # this instance has found that the device can hold it
    is_optimising: bool = False
    queued_at: float = field(default_factory=time.perf_counter)
    preparation: Literal["due", "done"] | None = None
    spent: list[Spent] = field(default_factory=list)
    load: CpuLoad | None = None  # while it was prepared
    changed: bool = False  # its push sent something
    held_back: bool = False  # until the probe before it has run
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def name(self) -> str:
        return self.deployment.version.policy

    @property
    def content(self) -> object:
        """Equal in jobs that ask for the same thing."""
        version = self.deployment.version
        return (version.digest, version.networks, version.strict) if self.policy else None

    @property
    def weight(self) -> int:
        return self.policy.weight if self.policy else 0

    @property
    def is_urgent(self) -> bool:
        """A short block, which may overtake longer work."""
        return bool(self.policy and self.policy.is_block and self.deployment.size <= SHORT)

    @property
    def is_on_trial(self) -> bool:
        """It has been pushed, and the guard has yet to judge it."""
        probes = self.result.probes
        is_due = bool(probes and probes.before and not probes.after) and self.deployment.probe is Probe.AROUND
        return is_due and self.result.status == "enforced" and not self.deployment.reason

    def renew(self) -> None:
        """Forget how far another reconciler got with it."""
        self.probe, self.preparation, self.held_back = self.deployment.probe, None, False
        self.ended = asyncio.Event()

    def end(self, status: Status, error: str | None = None) -> None:
        self.result.status, self.result.error = status, error
        self.ended.set()
        self.announce(last=not (self.probe is Probe.AROUND and status == "enforced"))

    def announce(self, last: bool) -> None:
        """Publish the result. With `last`, the reply need wait for this device no longer."""
        if last:
            self.deployment.awaited.discard(self.result.device)
        self.deployment.updated()
