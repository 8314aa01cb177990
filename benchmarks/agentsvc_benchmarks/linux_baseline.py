"""Stock netmiko as a baseline on Linux: one command for each rule, through `send_config_set`."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.transports import netmiko_login
from agentsvc_drivers.transports.stream import Traffic

LIST = "agentsvc_netmiko"


class _Commands(NamedTuple):
    create: list[str]
    deny: str
    permit: str
    bind: list[str]
    show: str
    remove: list[str]


_TABLE, _MANGLE = f"ip {LIST}", "iptables -t mangle"
_COMMANDS = {
    "linux_nftables": _Commands(
        [f"nft add table {_TABLE}", f"nft add chain {_TABLE} rules"],
        f"nft add rule {_TABLE} rules ip saddr {{}} drop",
        f"nft add rule {_TABLE} rules accept",
        [
            f"nft 'add chain {_TABLE} hook {{ type filter hook prerouting priority -150; }}'",
            f"nft add rule {_TABLE} hook jump rules",
        ],
        f"nft list table {_TABLE}",
        [f"nft delete table {_TABLE}"],
    ),
    "linux_iptables": _Commands(
        [f"{_MANGLE} -N {LIST}"],
        f"{_MANGLE} -A {LIST} -s {{}} -j DROP",
        f"{_MANGLE} -A {LIST} -j RETURN",
        [f"{_MANGLE} -A PREROUTING -j {LIST}"],
        f"{_MANGLE} -S {LIST}",
        [f"{_MANGLE} -D PREROUTING -j {LIST}", f"{_MANGLE} -F {LIST}", f"{_MANGLE} -X {LIST}"],
    ),
}


class Netmiko:
    """Its login is not timed, and neither is the read-back, which netmiko does not do by itself."""

    name = "netmiko"
    rounds = 1

    def __init__(self, device: Device, bind: bool) -> None:
        self._device, self._bind, self._commands = device, bind, _COMMANDS[device.platform]
        self._connection: Any = None
        self._hosts: Sequence[str] = ()

    async def prepare(self, hosts: Sequence[str]) -> None:
        self._connection = await netmiko_login.call(
            self._device, netmiko_login.connect, self._device, "linux"
        )
        if not re.search("No such file|No chain|incompatible", await self._send([self._commands.show])):
            raise Refused(f"cannot show that the list {LIST} is unused")
        self._hosts = hosts

    async def deploy(self) -> Traffic:
        commands, meter = self._commands, netmiko_login.meter(self._connection)
        lines = [*commands.create, *map(commands.deny.format, self._hosts), commands.permit]
        before = meter.read()
        await self._send(lines + (commands.bind if self._bind else []))
        return meter.read().since(before)

    async def verify(self) -> bool:
        listed = await self._send([self._commands.show])
        return re.findall(r"\b2[45]\d\.\d+\.\d+\.\d+", listed) == list(self._hosts)

    async def clear(self) -> None:
        if self._hosts:
            await self._send(self._commands.remove)
        if self._connection:
            await netmiko_login.call(self._device, self._connection.disconnect)

    async def _send(self, lines: list[str]) -> str:
        commands = [f"sudo -n {line}" if self._device.sudo else line for line in lines]
        send = partial(self._connection.send_config_set, commands, enter_config_mode=False, read_timeout=120)
        return str(await netmiko_login.call(self._device, send))
