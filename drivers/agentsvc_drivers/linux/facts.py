"""What a Linux device says about itself."""

import re

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Facts
from agentsvc_drivers.errors import Unusable, one_line
from agentsvc_drivers.own_connection import own_connection
from agentsvc_drivers.shell import Shell
from agentsvc_policies.composition import Connection


async def read_facts(shell: Shell, device: Device, software: str, earlier: Facts | None) -> Facts:
    status, output = await shell.run('echo "$SSH_CONNECTION" && ip -oneline link && ip -oneline address')
    if status:
        raise Unusable(
            f"`ip` fails on the device ({one_line(output, 120)}); it comes in the package iproute2"
        )
    connection = None
    if device.uses_telnet:
        connection = await _telnet_connection(shell, device, earlier.connection if earlier else None)
    elif device.transport == "ssh":
        if len(ends := [end.partition("%")[0] for end in output.partition("\n")[0].split()]) != 4:
            raise Unusable("the device does not set SSH_CONNECTION, so our own connection cannot be exempted")
        connection = Connection((ends[0],), (ends[2],), int(ends[3]))
    addresses = re.findall(r"^\d+: \S+ +inet6? (?!fe80:)([\da-f.:]+)", output, re.MULTILINE)
    interfaces = re.findall(r"^\d+: ([^\s:@]+)(?:@\S+)?: <", output, re.MULTILINE)
    return Facts(tuple(sorted(set(addresses))), frozenset(interfaces), connection, software)


async def _telnet_connection(shell: Shell, device: Device, earlier: Connection | None) -> Connection:
    _, output = await shell.run("ss --no-header --tcp --numeric state established")
    end = r"\[?(?:::ffff:)?([\da-f.:]+?)\]?(?:%\S+)?:(\d+)"
    listed = [(local, int(port), peer) for local, port, peer, _ in re.findall(rf"\s{end} +{end}\s", output)]
    return await own_connection(device, listed, earlier)
