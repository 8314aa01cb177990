"""Visits to a device with no service running: checking it, and taking everything of ours off it."""

from typing import Any, NamedTuple

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Driver, Scope
from agentsvc_drivers.errors import DeviceError, Refused
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.probes import Prober
from agentsvc_policies.parsing import check_document, parse_policy


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def _obstacle(driver: Driver[Any]) -> str | None:
    """Plan a block, which is never sent, to see whether anything would stand in its way."""
    trial = {"name": "trial", "rules": [{"action": "deny", "source": "240.0.0.1"}]}
    driver.put("trial", parse_policy(check_document(trial)))
    try:
        driver.plan()
    except Refused as error:
        return str(error)
    return None


async def release_device(device: Device, scope: Scope) -> None:
    driver = PLATFORMS[device.platform].driver(device, scope)
    try:
        await driver.connect()
        await driver.release()
    finally:
        await driver.close()


async def check_device(device: Device) -> list[Finding]:
    driver = PLATFORMS[device.platform].driver(device, Scope())
    try:
        await driver.connect()
        facts = await driver.facts()
        installed = await driver.read(thorough=True)
        obstacle = _obstacle(driver)
    except DeviceError as error:
        return [Finding("login", False, str(error))]
    finally:
        await driver.close()
    findings = [
        Finding("login", True, f"{device.transport}, {facts.software}"),
        Finding(
            "rules", True, "it holds rules of agentsvc" if installed else "it holds nothing of agentsvc yet"
        ),
    ]
    findings += (Finding("caution", True, caution) for caution in facts.cautions)
    if obstacle:
        findings.append(Finding("first change", False, obstacle))
    for name in (*device.interfaces.outside, *device.interfaces.inside):
        detail = (
            "found" if name in facts.interfaces else f"not among {', '.join(sorted(facts.interfaces)[:20])}"
        )
        findings.append(Finding(f"interface {name}", name in facts.interfaces, detail))
    if device.probes:
        reading = await Prober().measure(device)
        for wanted, figure in (
            (device.probes.latency, "latency_ms"),
            (device.probes.throughput, "throughput_mbps"),
        ):
            if wanted:
                value = getattr(reading, figure)
                findings.append(
                    Finding(figure, value is not None, reading.not_measured.get(figure, str(value)))
                )
    return findings
