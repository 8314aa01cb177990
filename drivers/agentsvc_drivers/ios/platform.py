"""Cisco IOS as a platform."""

import time
from functools import partial
from importlib import import_module

from agentsvc_drivers.cpu import CpuSource, Ticks
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Facts, Platform, Scope
from agentsvc_drivers.errors import Unusable, one_line
from agentsvc_drivers.ios.cli import Cli
from agentsvc_drivers.ios.driver import IosDriver
from agentsvc_policies import addresses
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import invalid
from agentsvc_policies.ios import compiler, output
from agentsvc_policies.model import Policy

_MOST_COMPILED = 4_000_000
_CLIS = {  # imported when first used, since some are slow to
    "ssh": ("cli", "Terminal"),
    "telnet": ("cli", "Terminal"),
    "http": ("http", "Http"),
    "https": ("http", "Http"),
    "netmiko": ("libraries", "Netmiko"),
    "napalm": ("libraries", "Napalm"),
}


async def log_in(device: Device) -> Cli:
    module, name = _CLIS[device.transport]
    kind: type[Cli] = getattr(import_module(f"agentsvc_drivers.ios.{module}"), name)
    return await kind.open(device)


class Ios(Platform):
    transports = tuple(_CLIS)
    own_settings = ("enable_password", "adopt", "save", "scp", "certificate", "window", "cpu_seconds")
    default_capacity = 5000  # a TCAM overflows in silence
    check_seconds = 45
    most_entries_checked = 1000

    def check_device(self, device: Device) -> None:
        if not device.interfaces.outside:
            raise invalid(
                "an access list is bound to interfaces, so interfaces.outside is required", "interfaces"
            )
        if device.placement == "egress" and not device.interfaces.inside:
            raise invalid("egress needs interfaces.inside as well", "placement")
        if device.transport == "napalm" and not device.save:
            raise invalid(
                "napalm saves the startup configuration with every change, so it needs `save: true`",
                "transport",
            )

    def check_policy(self, policy: Policy, device: Device, facts: Facts | None = None) -> None:
        compiler.check(policy)
        if (entries := compiler.count(policy)) > (capacity := self.capacity(device) or 0):
            hint = "" if policy.optimized else "; `optimize: true` may make it fit"
            raise invalid(f"it comes to {entries:,} entries, and the capacity is {capacity:,}{hint}", "rules")
        sides = device.interfaces
        if policy.direction == "outbound" and not sides.inside and len(sides.outside) > 1:
            raise invalid("with several outside interfaces, outbound needs interfaces.inside", "direction")
        if device.placement != "egress":
            return
        if policy.direction != "both" and len(sides.outside + sides.inside) > 2:
            raise invalid(
                "with egress and more than two interfaces, IOS cannot tell where a packet entered",
                "direction",
            )
        own = parse_addresses(facts.addresses if facts else ())
        for rule in policy.rules:
            destination = rule.match.destination
            if (
                destination
                and rule.action == "deny"
                and not addresses.subtract(rule.family, [destination], own.get(rule.family, ()))
            ):
                cause = "with egress, IOS cannot filter what is sent to the router itself"
                raise invalid(cause, "rules", rule.written.start, "destination")

    def compile(self, policy: Policy, device: Device) -> list[str]:
        compiler.check(policy)
        if (entries := compiler.count(policy)) > _MOST_COMPILED:
            raise invalid(f"it comes to {entries:,} entries, and the most is {_MOST_COMPILED:,}", "rules")
        note = [] if policy.direction == "both" else [f"! For {policy.direction} traffic only"]
        return note + compiler.compile_policy(policy, "agentsvc")

    def driver(self, device: Device, scope: Scope) -> IosDriver:
        return IosDriver(device, scope, self.capacity(device) or 0, partial(log_in, device))

    async def cpu(self, device: Device) -> CpuSource:
        return _ProcessesCpu(await log_in(device), device.cpu_seconds)


class _ProcessesCpu:
    """The router gives the load of its last whole interval, which is summed here as if it were a counter."""

    def __init__(self, cli: Cli, interval: float) -> None:
        self._cli, self.interval, self.lag = cli, interval, interval
        self._ticks = Ticks(0, time.monotonic())

    async def read(self) -> Ticks:
        text = await self._cli.run("show processes cpu | include CPU.utilization")
        if (percent := output.parse_cpu(text)) is None:
            raise Unusable(f"cannot read the router's CPU load from: {one_line(text, 100)}")
        now, (busy, then) = time.monotonic(), self._ticks
        self._ticks = Ticks(busy + (now - then) * percent / 100, now)
        return self._ticks

    async def close(self) -> None:
        await self._cli.close()
