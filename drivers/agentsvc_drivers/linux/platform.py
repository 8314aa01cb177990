"""Linux as a platform: a dialect, and the tools that load it."""

from typing import Any

from agentsvc_drivers.cpu import CpuSource, Ticks
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Facts, Platform, Scope
from agentsvc_drivers.errors import Unusable, one_line
from agentsvc_drivers.linux.driver import LinuxDriver
from agentsvc_drivers.linux.tools import Tools
from agentsvc_drivers.shell import Shell
from agentsvc_policies.errors import invalid
from agentsvc_policies.linux import keys
from agentsvc_policies.linux.compiler import check_placement, check_reach, compile_policy
from agentsvc_policies.linux.lines import Site
from agentsvc_policies.linux.steps import Dialect
from agentsvc_policies.model import Policy


class Linux(Platform):
    transports = ("ssh", "telnet", "local")
    check_seconds = 5.0
    most_entries_checked = 10_000

    def __init__(self, dialect: type[Dialect], tools: type[Tools[Any]]) -> None:
        self._dialect, self._tools = dialect, tools

    def check_device(self, device: Device) -> None:
        for index, name in enumerate(device.interfaces.outside):
            if len(name) > 15 or "/" in name or ":" in name:
                raise invalid(f"{name} is not the name of a Linux interface", "interfaces", "outside", index)

    def check_policy(self, policy: Policy, device: Device, facts: Facts | None = None) -> None:
        if policy.direction != "both" and not device.interfaces.outside:
            raise invalid(f"{policy.direction} needs interfaces.outside in the inventory", "direction")
        self._check_rules(policy, device)
        check_reach(policy, device.interfaces.outside)

    def compile(self, policy: Policy, device: Device) -> list[str]:
        self._check_rules(policy, device)
        site = Site(placement=device.placement, outside=device.interfaces.outside, exempt=False)
        return compile_policy(self._dialect, policy, site)

    def driver(self, device: Device, scope: Scope) -> LinuxDriver:
        site = Site(scope.name, device.placement if scope.bound else None, device.interfaces.outside)
        return LinuxDriver(device, site, self._dialect, self._tools)

    async def cpu(self, device: Device) -> CpuSource:
        return _ProcStat(await Shell.open(device))

    def _check_rules(self, policy: Policy, device: Device) -> None:
        self._dialect.check(policy)
        keys.check_size(policy, self._dialect)
        check_placement(policy, device.placement)


class _ProcStat:
    """All the CPUs of the device's kernel, which counts in ticks of 10 ms."""

    interval, lag = 0.1, 0.0

    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    async def read(self) -> Ticks:
        status, output = await self._shell.run('read -r row </proc/stat && echo "$row"')
        if status:
            raise Unusable(f"cannot read /proc/stat: {one_line(output)}")
        user, nice, system, idle, waiting, irq, softirq, stolen = map(int, output.split()[1:9])
        busy = user + nice + system + irq + softirq
        return Ticks(busy, busy + idle + waiting + stolen)

    async def close(self) -> None:
        await self._shell.close()
