"""Start-up: load what is wanted, and take up the deployments that had not ended."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, stored_report
from agentsvc.drafts import stored_draft, stored_policy
from agentsvc.errors import ServiceError
from agentsvc.reconciler import Reconciler
from agentsvc.reports import DeviceResult
from agentsvc.store.database import Database, DeploymentRow, Version
from agentsvc.store.journal import Journal
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy


class _Stored(NamedTuple):
    version: Version
    policy: Policy | None
    unfinished: DeploymentRow | None
    fallback: Policy | None  # what a device keeps if it refuses the unfinished version


async def resume(
    journal: Journal,
    catalog: Catalog,
    inventory: Inventory,
    devices: Mapping[str, Reconciler],
    on_update: Callable[[Deployment], None],
) -> None:
    newest, overtaken = await journal.read(_load)
    is_new = await journal.read(Database.is_empty)
    for device in devices.values():
        device.hands_off = (
            is_new  # a new store may be a mistyped --state; it must not wipe a working firewall
        )
    for stored in newest:
        version, policy = stored.version, stored.policy
        targets = _targets(policy, inventory)
        catalog.put(version.policy, Active(version, policy, tuple(targets)) if policy else None)
        if stored.unfinished:
            _take_up(stored, Deployment(version, on_update), targets, inventory, devices)
        elif policy:
            for name in targets:
                devices[name].wanted.policies[policy.name] = policy
    for row in overtaken:
        if row.status != "partial":
            journal.record(
                row.id, partial(row._replace, status="superseded" if row.status == "pending" else "failed")
            )


def _load(database: Database) -> tuple[list[_Stored], list[DeploymentRow]]:
    rows = (
        row
        for status in ("pending", "partial", "rolling_back")
        for row in database.deployments(status=status)
    )
    unfinished = {row.id: row for row in rows}
    newest = []
    for version, body in database.newest_versions():
        row = unfinished.pop(version.deployment, None)
        last = database.last_enforced(version.policy) if row else None
        fallback = stored_draft(database, last).policy if last else None
        newest.append(_Stored(version, stored_policy(body) if body else None, row, fallback))
    return newest, list(unfinished.values())


def _targets(policy: Policy | None, inventory: Inventory) -> list[str]:
    """The inventory may have changed. To start without a policy that it no longer suits would open a hole."""
    if policy is None:
        return []
    targets = inventory.select(policy.targets)
    for name in targets:
        device = inventory.devices[name]
        try:
            PLATFORMS[device.platform].check_policy(policy, device)
        except InputError as error:
            raise ServiceError(
                f"the stored policy {policy.name} does not suit the device {name}: {error}"
            ) from None
    return targets


def _take_up(
    stored: _Stored,
    deployment: Deployment,
    targets: list[str],
    inventory: Inventory,
    devices: Mapping[str, Reconciler],
) -> None:
    assert stored.unfinished
    recorded = {result.device: result for result in stored_report(stored.unfinished).devices}
    earlier = inventory.select(stored.fallback.targets) if stored.fallback else []
    for name, device in devices.items():
        share = stored.policy if name in targets else None
        if name in recorded and recorded[name].status == "enforced":
            deployment.results[name], held = recorded[name], share
        else:
            held = stored.fallback if name in earlier else None
            if share or held or name in recorded:
                device.submit(Job(deployment, DeviceResult(device=name), share, reviewed=False))
        if held:
            device.wanted.policies[held.name] = held
    deployment.updated()
