"""Start-up: load what is wanted, and take up the deployments that had not ended."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from agentsvc import analyst, history
from agentsvc.catalog import Active, Catalog
from agentsvc.deployments import Deployment, Job, stored_report
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import stored_draft
from agentsvc.managed import ManagedDevice
from agentsvc.probing import NOT_ASKED
from agentsvc.reports import DeviceResult
from agentsvc.review import check_suits
from agentsvc.store.database import Database
from agentsvc.store.records import Batch, DeploymentRow, Terms, Version
from agentsvc.store.tables import deployments
from agentsvc.wanted import Taken
from agentsvc_drivers.inventory import Inventory
from agentsvc_policies.model import Policy


class _Stored(NamedTuple):
    version: Version
    policy: Policy | None
    targets: list[str]
    unfinished: DeploymentRow | None
    earlier: dict[str, Taken]  # by device: what it keeps until it takes the unfinished version


class Recovered(NamedTuple):
    newest: list[_Stored]
    overtaken: list[DeploymentRow]
    written_to: list[str]

    def resume(self, catalog: Catalog, devices: Mapping[str, ManagedDevice], dispatcher: Dispatcher) -> None:
        for name in devices.keys() & self.written_to:
            devices[name].vetoes.is_ours = True
        sizes = Counter[str]()  # what one sender still has waiting counts as one request
        for stored in self.newest:
            sizes[stored.version.owner] += stored.policy.size if stored.policy and stored.unfinished else 0
        for stored in self.newest:
            version, policy, targets, row, _ = stored
            catalog.put(version.policy, Active(version, policy, tuple(targets)) if policy else None)
            if row:
                is_block = policy is None or policy.is_block
                waived = any(r.not_measured.get("probes") == NOT_ASKED for r in stored_report(row).devices)
                terms = Terms(size=sizes[version.owner], guarded=not is_block)
                terms = Terms(**json.loads(row.terms)) if row.terms else terms
                terms.probe = False if is_block or waived else terms.probe
                deployment = dispatcher.deployment(version, row.confirm_by, terms, is_block)
                _take_up(stored, deployment, terms, devices)
                dispatcher.merge(row) if row.terms else deployment.updated()  # others may be at work on it
            elif policy:
                for name in targets:
                    devices[name].wanted.taken[policy.name] = Taken(policy, version.expires_at)

    def closing(self) -> Batch:
        """Ends the deployments that a later version has overtaken."""
        statements = []
        for row in self.overtaken:
            if row.status in ("pending", "rolling_back"):
                refused = any(result.status == "failed" for result in stored_report(row).devices)
                status = "superseded" if row.status == "pending" else "failed" if refused else "rolled_back"
                unchanged = deployments.update().filter_by(id=row.id, status=row.status)
                statements.append(unchanged.values(status=status))
        return Batch(statements=statements)


def recover(database: Database, inventory: Inventory) -> Recovered:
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
        if policy:
            check_suits(policy, inventory, partial(_holders, database, version), inventory.devices)
        targets = inventory.select(policy.targets) if policy else []
        newest.append(_Stored(version, policy, targets, row, earlier))
    return Recovered(newest, list(unfinished.values()), database.managed_devices())


def _policy(database: Database, version: Version, body: bytes | None = None) -> Policy | None:
    policy = stored_draft(database, version, body).policy
    return policy and analyst.optimised(policy, analyst.START_UP_SECONDS)


def _holders(database: Database, version: Version) -> list[str]:
    return [result.device for result in stored_report(database.deployments(id=version.deployment)[0]).devices]


def _take_up(
    stored: _Stored, deployment: Deployment, terms: Terms, devices: Mapping[str, ManagedDevice]
) -> None:
    version, policy, targets, row, earlier = stored
    assert row
    deployment.logged = deployment.counted = row.status
    deployment.reason = row.reason  # a rollback that was decided on, and not yet stored
    recorded = {result.device: result for result in stored_report(row).devices}
    concerned = {*targets, *recorded, *terms.holding, *terms.dropping, *(() if row.terms else earlier)}
    for name, device in devices.items():
        share, taken = policy if name in targets else None, earlier.get(name) if name in concerned else None
        if name in recorded and recorded[name].status == "enforced":
            deployment.results[name] = recorded[name]
            if (job := Job(deployment, recorded[name], share, deployment.probe)).is_on_trial:
                device.submit(job)
            taken = Taken(share, version.expires_at) if share else None
        elif name in concerned:
            device.submit(Job(deployment, DeviceResult(device=name), share, deployment.probe, reviewed=False))
        if taken:
            device.wanted.taken[version.policy] = taken
