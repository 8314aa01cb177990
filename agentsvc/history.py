"""What the stored deployments of a policy say about its earlier versions."""

from collections.abc import Collection, Iterator

from agentsvc.deployments import stored_report
from agentsvc.errors import NotFound
from agentsvc.reports import DeploymentReport, Status
from agentsvc.store.database import Database
from agentsvc.store.records import Version
from agentsvc_policies.errors import quoted


def earlier_version(database: Database, name: str, number: int | None) -> Version:
    """The given version, or else the last that differs from the newest and was not rolled back."""
    found = database.versions(name, None if number is None else number + 1, 1)
    if found and number is None:
        newest = found[0]
        for version, report, _ in _earlier(database, newest):
            if version.digest not in (newest.digest, None) and report.reason is None:
                return version
    elif found and found[0].number == number:
        return found[0]
    raise NotFound(f"{quoted(name)} has no {'earlier version' if number is None else f'version {number}'}")


def taken_versions(database: Database, newest: Version, devices: Collection[str]) -> dict[str, Version]:
    """For each of these devices, the last version before `newest` that it took, if any."""
    taken: dict[str, Version] = {}
    for version, report, results in _earlier(database, newest):
        taken = {name: version for name in devices if results.get(name) == "enforced"} | taken
        if report.status == "enforced" or len(taken) == len(
            devices
        ):  # a device that it left out held nothing
            break
    return taken


def last_good(database: Database, failed: Version, tripped: Collection[str]) -> Version | None:
    """The version to return to: the last that was neither rolled back nor left unconfirmed.

    After a guard has tripped, one that never reached those devices is passed over, since no probe has met it.
    """
    for version, report, results in _earlier(database, failed):
        is_untried = version.digest and any(
            results.get(name) in ("pending", "superseded") for name in tripped
        )
        if not (is_untried or report.reason or report.confirm_by):
            return version
    return None


def _earlier(
    database: Database, version: Version
) -> Iterator[tuple[Version, DeploymentReport, dict[str, Status]]]:
    while page := database.versions(version.policy, version.number, 20):
        for version in page:
            report = stored_report(database.deployments(id=version.deployment)[0])
            yield version, report, {result.device: result.status for result in report.devices}
