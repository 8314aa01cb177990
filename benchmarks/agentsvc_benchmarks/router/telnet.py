"""The Telnet server."""

import asyncio
from functools import partial
from typing import Any

from telnetlib3.server_base import BaseServer
from telnetlib3.telopt import DO, ECHO, NAWS, SGA, TTYPE, WILL

from agentsvc_benchmarks.router.device import Connection, Device
from agentsvc_benchmarks.router.terminal import Terminal


class _Protocol(BaseServer):
    """Makes the four offers that IOS makes, and starts without waiting for the answers."""

    def begin_negotiation(self) -> None:
        if self.writer:
            for verb, option in ((WILL, ECHO), (WILL, SGA), (DO, TTYPE), (DO, NAWS)):
                self.writer.iac(verb, option)
        super().begin_negotiation()

    def check_negotiation(self, final: bool = False) -> bool:
        return True


async def listen(device: Device, port: int) -> asyncio.Server:
    protocol = partial(_Protocol, shell=partial(_serve, device), encoding=False, never_send_ga=True)
    return await asyncio.get_running_loop().create_server(protocol, device.settings.host, port)


async def _serve(device: Device, reader: Any, writer: Any) -> None:
    if not (transport := writer.transport) or transport.is_closing():
        return
    connection = Connection.over(transport)
    try:
        if device.connect(connection, vty=True):
            await Terminal(device, connection, partial(reader.read, 16384), writer).serve(log_in=True)
    finally:
        device.disconnect(connection)
        writer.close()
