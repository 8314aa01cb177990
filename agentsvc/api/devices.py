"""/devices"""

import asyncio
import json
import math
from typing import Annotated

from fastapi import APIRouter, Query

from agentsvc.api import problems
from agentsvc.api.common import NoOptions, Strict
from agentsvc.api.gate import Operator, Reader
from agentsvc.drafts import stored_networks
from agentsvc.errors import Conflict
from agentsvc.reports import DeviceReport, ProbeReading, Report, RuleReport, TraceReport, TraceStep
from agentsvc.service import Service
from agentsvc_drivers.threads import compute
from agentsvc_policies import composition
from agentsvc_policies.composition import Packet
from agentsvc_policies.errors import at, invalid
from agentsvc_policies.model import Policy, Rule
from agentsvc_policies.packets import PacketDocument, written_index
from agentsvc_policies.units import parse_seconds

router = APIRouter(prefix="/devices", tags=["devices"])
_MISSING = problems.described(404)


class DeviceList(Report):
    devices: list[DeviceReport]


class RuleList(Report):
    rules: list[RuleReport]


class PauseOptions(Strict):
    duration: str = "1h"
    """Seconds, or like 15m or 4h."""


@router.get("")
async def list_devices(call: Reader) -> DeviceList:
    return DeviceList(devices=[device.report() for device in call.service.devices.values()])


@router.get("/{name}", responses=_MISSING)
async def get_device(call: Reader, name: str) -> DeviceReport:
    return call.service.device(name).report()


@router.get("/{name}/rules", responses=_MISSING | problems.described(502))
async def list_rules(call: Reader, name: str) -> RuleList:
    """Our rules as the device lists them now, with their hit counts."""
    found = await call.service.errands.hits(call.service.device(name))
    return RuleList(rules=[RuleReport(**hits._asdict()) for hits in found])


@router.post("/{name}/probe", responses=_MISSING | problems.described(502))
async def probe_device(call: Operator, name: str, _: NoOptions) -> ProbeReading:
    """Run the inventory's probes for this device now."""
    device = call.service.device(name)
    if not device.wanted.device.probes:
        raise invalid(f"the inventory has no probes for {name}")
    return await call.service.errands.probe(device)


@router.post("/{name}/pause", responses=_MISSING)
async def pause_device(call: Operator, name: str, options: Annotated[PauseOptions, Query()]) -> DeviceReport:
    """Log out, and neither change nor repair the device for a while. It keeps its rules."""
    device = call.service.device(name)
    with at("duration"):
        seconds = parse_seconds(options.duration)
    await call.service.pauses.pause(device, seconds, call.sender.name)
    return device.report()


@router.post("/{name}/resume", responses=_MISSING)
async def resume_device(call: Operator, name: str, _: NoOptions) -> DeviceReport:
    """End a pause or a release. The device is made to match the store again."""
    await call.service.pauses.resume(call.service.device(name), call.sender.name)
    return call.service.device(name).report()


@router.post("/{name}/release", responses=_MISSING | problems.described(502))
async def release_device(call: Operator, name: str, _: NoOptions) -> DeviceReport:
    """Take everything of agentsvc off the device, and leave it alone until it is resumed."""
    await call.service.pauses.release(call.service.device(name), call.sender.name)
    return call.service.device(name).report()


@router.post("/{name}/trace", responses=_MISSING | problems.described(409))
async def trace_packet(call: Reader, name: str, document: PacketDocument) -> TraceReport:
    """Which rule decides a packet. Loopback, neighbour discovery and DHCP pass before any rule."""
    if call.service.device(name).paused_until == math.inf:
        raise Conflict(f"{name} has been released, and holds no rules of agentsvc")
    wanted, packet = call.service.device(name).wanted, document.packet()
    policies = wanted.as_held([composition.as_match(packet)])
    met = await compute(
        len(wanted.taken), lambda: composition.trace([composition.LOOPBACK, *policies], packet)
    )
    steps = [await _step(call.service, policy, rule, packet) for policy, rule in met]
    limits = [step for step in steps if step.action == "limit"]
    return TraceReport(decided_by=steps[-1] if steps != limits else None, limited_by=limits)


async def _step(service: Service, policy: Policy, rule: Rule, packet: Packet) -> TraceStep:
    active = service.catalog.active.get(policy.name)
    index = rule.written.start if active else None
    if active and (
        len(rule.written) > 1 or policy.optimized
    ):  # find it among the written rules that were joined
        stored = await service.journal.run(lambda store: store.document(active.version.digest or ""))
        lists = await service.journal.run(lambda store: stored_networks(store, active.version))
        shared = {name: each.addresses for name, each in lists.items()}
        index = await asyncio.to_thread(
            lambda: written_index(json.loads(stored.body), (policy, rule), packet, shared)
        )
    return TraceStep(
        policy=policy.name, owner=active and active.version.owner, rule=index, action=rule.action
    )
