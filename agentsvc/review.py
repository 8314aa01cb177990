"""What the devices make of a draft, before anything is stored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from agentsvc.analyst import Analyst, Comparison
from agentsvc.drafts import Draft
from agentsvc.errands import Errands, Share
from agentsvc.errors import Conflict, Outdated
from agentsvc.managed import ManagedDevice
from agentsvc.reports import DeploymentReport, DeviceResult, Reply, Verdicts
from agentsvc.wanted import NOTHING_LEFT
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.errors import InputError, invalid
from agentsvc_policies.model import Policy

RELOADED = "the inventory was reloaded meanwhile"
Devices = Mapping[str, ManagedDevice]


@dataclass
class Review:
    draft: Draft
    inventory: Inventory
    results: dict[str, DeviceResult] = field(default_factory=dict)  # by target device
    unreviewed: set[str] = field(default_factory=set)
    shadowed_by: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, draft: Draft, inventory: Inventory, devices: Devices) -> "Review":
        """Raises InputError if some target cannot hold the policy."""
        review, policy = cls(draft, inventory), draft.policy
        if policy is None:
            return review
        inventory.check_targets(policy.targets or ())
        anything_left = False
        for name in inventory.select(policy.targets):
            if not (device := devices.get(name)):
                raise Outdated(RELOADED)
            wanted = device.wanted
            try:
                carved, notes = wanted.review(policy)
            except InputError as error:
                raise InputError(
                    *(p._replace(cause=f"on {name}, {p.cause}") for p in error.problems)
                ) from None
            review.results[name] = DeviceResult(device=name, notes=notes)
            review.unreviewed |= set() if wanted.facts else {name}
            anything_left = anything_left or bool(carved.rules)
        if not anything_left:
            reasons = dict.fromkeys([*policy.notes, *(n for r in review.results.values() for n in r.notes)])
            raise invalid("; ".join([*reasons, NOTHING_LEFT]), "rules")
        return review

    @classmethod
    def waived(cls, draft: Draft, inventory: Inventory) -> "Review":
        """For a version that has been reviewed before."""
        targets = inventory.select(draft.policy.targets) if draft.policy else []
        return cls(draft, inventory, {name: DeviceResult(device=name) for name in targets})

    @property
    def remarks(self) -> dict[str, Any]:
        return {
            "notes": self.draft.policy.notes if self.draft.policy else (),
            "shadowed_by": self.shadowed_by,
        }

    def dropping(self, devices: Devices) -> list[str]:
        """The devices that hold an earlier version, or may, and are not to hold this one."""
        name = self.draft.name
        return [key for key, device in devices.items() if key not in self.results and device.knows(name)]

    async def preview(self, devices: Devices, errands: Errands, expires_at: float | None) -> Reply:
        shares = [Share(True, result) for result in self.results.values()]
        shares += (Share(False, DeviceResult(device=name)) for name in self.dropping(devices))
        report = DeploymentReport(
            id=None,
            status="planned",
            policy=self.draft.name,
            version=None,
            created_at=datetime.now(UTC),
            devices=await errands.preview(self.draft, shares),
        )
        return reply(report, expires_at, **self.remarks)


def check_suits(
    policy: Policy, inventory: Inventory, holders: Callable[[], Collection[str]], changed: Collection[str]
) -> None:
    """The inventory may have changed. To go on without a policy that it no longer suits would open a hole."""
    targets = inventory.select(policy.targets)
    for name in filter(changed.__contains__, targets):
        device = inventory.devices[name]
        try:
            PLATFORMS[device.platform].check_policy(policy, device)
        except InputError as error:
            raise Conflict(
                f"the stored policy {policy.name} does not suit the device {name}: {error}"
            ) from None
    if unknown := [target for target in policy.targets or () if not inventory.select([target])]:
        for name in holders():
            if name in inventory.devices and name not in targets:
                raise Conflict(
                    f"{name} would lose the stored policy {policy.name}, whose target"
                    f" {unknown[0]} is not in the inventory; put that back, and change the policy first"
                )


async def add_verdicts(
    analyst: Analyst, reviews: Sequence[Review], replies: Sequence[Reply], devices: Devices
) -> None:
    """Say in each device's result of a dry run which packets would change verdict."""
    pairs = zip(reviews, replies, strict=True)
    cases = [(review, result) for review, each in pairs for result in each.deployment.devices]
    held = {}
    for name in {result.device for _, result in cases}:
        wanted = devices[name].wanted
        old = [wanted.taken[r.draft.name].policy for r in reviews if r.draft.name in wanted.taken]
        changing = filter(None, (*old, *(review.draft.policy for review in reviews)))
        held[name] = wanted.as_held([rule.match for policy in changing for rule in policy.rules])

    def comparisons() -> list[Comparison]:
        lists, found = {name: list(policies) for name, policies in held.items()}, []
        for review, result in cases:
            draft, device = review.draft, result.device
            policy = draft.policy if device in review.results else None
            carved = policy and devices[device].wanted.carved(policy)
            body = draft.document.body if draft.document and not draft.networks else None
            found.append(Comparison(lists[device], draft.name, carved, body))
        return found

    answers = await analyst.verdicts(comparisons) if cases else []
    for place, (_, result) in enumerate(cases):
        answer = answers if isinstance(answers, str) else answers[place]
        if isinstance(answer, str):
            result.not_measured["verdicts"] = answer
        else:
            result.verdicts = Verdicts(**answer)


def reply(
    report: DeploymentReport, expires_at: float | None, notes: list[str], shadowed_by: list[str]
) -> Reply:
    return Reply(
        policy=report.policy,
        version=report.version,
        expires_at=datetime.fromtimestamp(expires_at, UTC) if expires_at else None,
        notes=list(dict.fromkeys([*notes, *(note for result in report.devices for note in result.notes)])),
        shadowed_by=shadowed_by,
        deployment=report,
    )
