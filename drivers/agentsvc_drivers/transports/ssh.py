"""SSH, with host keys always checked."""

import asyncio
import socket
from contextlib import suppress
from tempfile import NamedTemporaryFile
from typing import Any

import asyncssh

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.transports.host_keys import algorithms, explained, known_hosts
from agentsvc_drivers.transports.stream import CONNECT_SECONDS, SILENCE_SECONDS, TcpMeter, Traffic, take_up

_SLOWEST_UPLOAD = 8000  # bytes a second; routers have been seen to take 16,000
_TERMINAL: dict[str, Any] = {"term_type": "vt100", "term_size": (511, 24)}


class SshStream:
    def __init__(
        self, connection: asyncssh.SSHClientConnection, process: asyncssh.SSHClientProcess[bytes]
    ) -> None:
        self._connection, self._process = connection, process
        self._meter = take_up(connection.get_extra_info("socket"))

    @classmethod
    async def open(cls, login: Login, command: str | None) -> "SshStream":
        connection = await _connect(login)
        asyncio.get_running_loop().call_soon(_acknowledge_at_once, connection.get_extra_info("socket"))
        try:
            with explained(login):
                async with asyncio.timeout(CONNECT_SECONDS):
                    process = await connection.create_process(
                        command, encoding=None, stderr=asyncssh.STDOUT, **({} if command else _TERMINAL)
                    )
        except BaseException:
            connection.abort()
            raise
        return cls(connection, process)

    async def write(self, data: bytes) -> None:
        try:
            self._process.stdin.write(data)
            await self._process.stdin.drain()
        except (OSError, asyncssh.Error):
            raise Unreachable("the SSH connection was lost") from None

    async def read(self) -> bytes:
        with suppress(OSError, asyncssh.Error):
            if data := await self._process.stdout.read(1 << 20):
                return data
        raise Unreachable("the SSH connection was lost")

    def traffic(self) -> Traffic:
        return self._meter.read()

    async def close(self) -> None:
        self._connection.abort()
        await self._connection.wait_closed()


async def upload(login: Login, data: bytes, path: str) -> Traffic:
    """Write a file by SCP, on a connection of its own."""
    connection = await _connect(login)
    meter = TcpMeter(connection.get_extra_info("socket"))
    try:
        with explained(login), NamedTemporaryFile() as file:
            file.write(data)
            file.flush()
            async with asyncio.timeout(SILENCE_SECONDS + len(data) / _SLOWEST_UPLOAD):
                await asyncssh.scp(file.name, (connection, path))
        return meter.read()
    finally:
        connection.close()
        await connection.wait_closed()


def _acknowledge_at_once(connection: socket.socket) -> None:
    """Just after asking for a channel. sshd holds its answer until its last packet is acknowledged: 40 ms."""
    with suppress(OSError, ValueError):  # the connection has closed
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


async def _connect(login: Login) -> asyncssh.SSHClientConnection:
    options: dict[str, Any] = {"username": login.username} if login.username else {}
    if login.password or login.ssh_key:  # otherwise the user's own keys and agent are tried
        options |= {"client_keys": [login.ssh_key] if login.ssh_key else None, "agent_path": None}
    if login.password:
        options["password"] = options["passphrase"] = login.password.get_secret_value()
    with explained(login):
        # Not its `connect_timeout`, whose `wait_for` can swallow a cancellation on Python 3.11.
        async with asyncio.timeout(CONNECT_SECONDS):
            return await asyncssh.connect(
                login.host or "",
                login.login_port,
                config=[],
                known_hosts=asyncssh.import_known_hosts(known_hosts(login)),
                compression_algs=["none"],
                **algorithms(login),
                **options,
            )
