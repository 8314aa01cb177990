"""What the stored deployments of a policy say about the versions that devices took."""

from collections.abc import Collection, Iterator

from agentsvc.deployments import stored_report
from agentsvc.reports import Status
from agentsvc.store.database import Database, Version


def taken_versions(database: Database, newest: Version, devices: Collection[str]) -> dict[str, Version]:
    """For each of these devices, the last version before `newest` that it took, if any."""
    taken: dict[str, Version] = {}
    for version, status, results in _earlier(database, newest):
        taken = {name: version for name in devices if results.get(name) == "enforced"} | taken
        if status == "enforced" or len(taken) == len(devices):  # a device that it left out held nothing
            break
    return taken


def last_good(database: Database, failed: Version, refusing: Collection[str]) -> Version | None:
    """The version to return to: none refused it, and those that refuse now took it if they were asked."""
    for version, _, results in _earlier(database, failed):
        accepted = "failed" not in results.values() and all(
            results.get(n) in (None, "enforced") for n in refusing
        )
        if accepted or version.digest is None:
            return version
    return None


def _earlier(database: Database, version: Version) -> Iterator[tuple[Version, Status, dict[str, Status]]]:
    while page := database.versions(version.policy, version.number, 20):
        for version in page:
            report = stored_report(database.deployments(id=version.deployment)[0])
            yield version, report.status, {result.device: result.status for result in report.devices}
