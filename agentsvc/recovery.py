"""Start-up: load what is wanted, and take up the deployments that had not ended."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from agentsvc import analyst, history
from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, Probe, stored_report
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import stored_draft
from agentsvc.errors import ServiceError
from agentsvc.probing import NOT_ASKED
from agentsvc.reconciler import Reconciler
from agentsvc.reports import DeviceResult
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.records import DeploymentRow, Version
from agentsvc.wanted import Taken
from agentsvc_drivers.inventory import Inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.errors import InputError
from agentsvc_policies.model import Policy


class _Stored(NamedTuple):
    version: Version
    policy: Policy | None
    targets: list[str]
    unfinished: DeploymentRow | None
    earlier: dict[str, Taken]  # by device: what it keeps until it takes the unfinished version


async def resume(
    journal: Journal,
    catalog: Catalog,
    inventory: Inventory,
    devices: Mapping[str, Reconciler],
    dispatcher: Dispatcher,
) -> None:
    newest, overtaken = await journal.run(partial(_load, inventory))
    for name in await journal.run(Database.managed_devices):
        if name in devices:
            devices[name].vetoes.is_ours = True
    sizes = Counter[str]()  # what one sender still has waiting counts as one request
    for stored in newest:
        sizes[stored.version.owner] += stored.policy.size if stored.policy and stored.unfinished else 0
    for stored in newest:
        version, policy, targets = stored[:3]
        catalog.put(version.policy, Active(version, policy, tuple(targets)) if policy else None)
        if stored.unfinished:
            deployment = dispatcher.deployment(version, stored.unfinished.confirm_by)
            deployment.size = sizes[version.owner]
            _take_up(stored, deployment, devices)
        elif policy:
            for name in targets:
                devices[name].wanted.taken[policy.name] = Taken(policy, version.expires_at)
    for row in overtaken:
        if row.status in ("pending", "rolling_back"):
            refused = any(result.status == "failed" for result in stored_report(row).devices)
            status = "superseded" if row.status == "pending" else "failed" if refused else "rolled_back"
            journal.record(row.id, partial(row._replace, status=status))


def _load(inventory: Inventory, database: Database) -> tuple[list[_Stored], list[DeploymentRow]]:
    unfinished = {row.id: row for row in database.unfinished_deployments()}
    newest = []
    for version, body in database.newest_versions():
        policy, row = _policy(database, version, body), unfinished.pop(version.deployment, None)
        taken = history.taken_versions(database, version, inventory.devices) if row else {}
        policies = {each: _policy(database, each) for each in set(taken.values())}
        earlier = {
            name: Taken(held, each.expires_at)
            for name, each in taken.items()
            if (held := policies[each]) and name in inventory.select(held.targets)
        }
        targets = _targets(database, version, policy, inventory) if policy else []
        newest.append(_Stored(version, policy, targets, row, earlier))
    return newest, list(unfinished.values())


def _policy(database: Database, version: Version, body: bytes | None = None) -> Policy | None:
    policy = stored_draft(database, version, body).policy
    return policy and analyst.optimised(policy, analyst.START_UP_SECONDS)


def _targets(database: Database, version: Version, policy: Policy, inventory: Inventory) -> list[str]:
    """The inventory may have changed. To start without a policy that it no longer suits would open a hole."""
    targets = inventory.select(policy.targets)
    for name in targets:
        device = inventory.devices[name]
        try:
            PLATFORMS[device.platform].check_policy(policy, device)
        except InputError as error:
            raise ServiceError(
                f"the stored policy {policy.name} does not suit the device {name}: {error}"
            ) from None
    if unknown := [target for target in policy.targets or () if not inventory.select([target])]:
        for result in stored_report(database.deployments(id=version.deployment)[0]).devices:
            if result.device in inventory.devices and result.device not in targets:
                raise ServiceError(
                    f"{result.device} would lose the stored policy {policy.name}, whose target"
                    f" {unknown[0]} is not in the inventory; put that back, and change the policy first"
                )
    return targets


def _take_up(stored: _Stored, deployment: Deployment, devices: Mapping[str, Reconciler]) -> None:
    assert stored.unfinished
    version = stored.version
    deployment.guarded = bool(stored.policy and not stored.policy.is_block)
    deployment.logged = stored_report(stored.unfinished).status
    deployment.reason = stored.unfinished.reason  # a rollback that was decided on, and not yet stored
    recorded = {result.device: result for result in stored_report(stored.unfinished).devices}
    for name, device in devices.items():
        share = stored.policy if name in stored.targets else None
        if name in recorded and recorded[name].status == "enforced":
            deployment.results[name], taken = (
                recorded[name],
                Taken(share, version.expires_at) if share else None,
            )
        else:
            taken = stored.earlier.get(name)
            if share or taken or name in recorded:
                waived = name in recorded and recorded[name].not_measured.get("probes") == NOT_ASKED
                probe = Probe.AROUND if deployment.guarded and not waived else Probe.NONE
                device.submit(Job(deployment, DeviceResult(device=name), share, probe, reviewed=False))
        if taken:
            device.wanted.taken[version.policy] = taken
    deployment.updated()
