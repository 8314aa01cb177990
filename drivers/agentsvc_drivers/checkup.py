"""Trying everything that the service needs from a device, without changing it."""

from typing import NamedTuple

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.errors import DeviceError
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.probes import Prober


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


async def check_device(device: Device) -> list[Finding]:
    driver = PLATFORMS[device.platform].driver(device, Scope())
    try:
        await driver.connect()
        facts = await driver.facts()
        installed = await driver.read(thorough=True)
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
