"""Telnet."""

import asyncio
import socket
from contextlib import suppress
from typing import Any

import telnetlib3

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.transports.stream import CONNECT_SECONDS, Traffic, reaching, take_up


class TelnetStream:
    def __init__(self, reader: Any, writer: Any) -> None:
        self._reader, self._writer = reader, writer
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._meter = take_up(connection)

    @classmethod
    async def open(cls, login: Login) -> "TelnetStream":
        """Options are negotiated while the login goes on, so nothing waits for them."""
        with reaching(login):
            async with asyncio.timeout(CONNECT_SECONDS):
                ends = await telnetlib3.open_connection(
                    login.host,
                    login.login_port,
                    encoding=False,
                    term="dumb",
                    cols=511,
                    connect_maxwait=0,
                    compression=False,
                    send_environ=("TERM",),
                    limit=1 << 20,
                )
        return cls(*ends)

    async def write(self, data: bytes) -> None:
        try:
            self._writer.write(data)
            await self._writer.drain()
        except OSError:
            raise Unreachable("the Telnet connection was lost") from None

    async def read(self) -> bytes:
        with suppress(OSError):
            if data := await self._reader.read(1 << 20):
                return bytes(data)
        raise Unreachable("the Telnet connection was lost")

    def traffic(self) -> Traffic:
        return self._meter.read()

    async def close(self) -> None:
        if transport := self._writer.transport:
            transport.abort()
        self._writer.close()
