"""Stock netmiko as a baseline: one command for each rule, through `send_config_set`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import DeviceError, Refused, one_line
from agentsvc_drivers.transports.stream import Traffic, tcp_traffic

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

    def prepare(self, hosts: Sequence[str]) -> None:
        from netmiko import ConnectHandler

        device = self._device
        with _as_device_error():
            self._connection = ConnectHandler(
                device_type="linux",
                host=device.host,
                port=device.port or 22,
                username=device.username,
                password=device.password.get_secret_value() if device.password else None,
                use_keys=not device.password or bool(device.ssh_key),
                key_file=str(device.ssh_key) if device.ssh_key else None,
                ssh_strict=True,
                system_host_keys=device.known_hosts is None,
                alt_host_keys=device.known_hosts is not None,
                alt_key_file=str(device.known_hosts),
            )
            if not re.search("No such file|No chain|incompatible", self._send([self._commands.show])):
                raise Refused(f"cannot show that the list {LIST} is unused")
        self._hosts = hosts

    def deploy(self) -> Traffic:
        commands, socket = self._commands, self._connection.remote_conn.get_transport().sock
        lines = [*commands.create, *map(commands.deny.format, self._hosts), commands.permit]
        before = tcp_traffic(socket)
        self._send(lines + (commands.bind if self._bind else []))
        return tcp_traffic(socket).since(before)

    def verify(self) -> bool:
        return re.findall(r"\b2[45]\d\.\d+\.\d+\.\d+", self._send([self._commands.show])) == list(self._hosts)

    def clear(self) -> None:
        if self._hosts:
            self._send(self._commands.remove)
        if self._connection:
            self._connection.disconnect()
        self._connection, self._hosts = None, ()

    def _send(self, lines: list[str]) -> str:
        sudo = "sudo -n " if self._device.sudo else ""
        with _as_device_error():
            commands = [sudo + line for line in lines]
            return str(self._connection.send_config_set(commands, enter_config_mode=False, read_timeout=120))


@contextmanager
def _as_device_error() -> Iterator[None]:
    try:
        yield
    except DeviceError:
        raise
    except Exception as error:  # netmiko and paramiko have no common base for theirs
        raise DeviceError(f"netmiko: {one_line(str(error))}") from None
