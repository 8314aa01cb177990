"""SSH, with host keys always checked."""

import asyncio
from contextlib import suppress
from typing import Any

import asyncssh

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.transports.host_keys import CONNECT_SECONDS, explained, known_hosts
from agentsvc_drivers.transports.stream import Traffic, tcp_traffic

# AES-GCM costs asyncssh about half of what its own first choice does. The rest of its list follows.
_CIPHERS = "^aes128-gcm@openssh.com,aes256-gcm@openssh.com"


class SshStream:
    def __init__(
        self, connection: asyncssh.SSHClientConnection, process: asyncssh.SSHClientProcess[bytes]
    ) -> None:
        self._connection, self._process = connection, process
        self._traffic = Traffic()

    @classmethod
    async def open(cls, login: Login, command: str) -> "SshStream":
        connection = await _connect(login)
        try:
            with explained(login):
                async with asyncio.timeout(CONNECT_SECONDS):
                    process = await connection.create_process(command, encoding=None, stderr=asyncssh.STDOUT)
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
        if connection := self._connection.get_extra_info("socket"):
            with suppress(OSError):
                self._traffic = tcp_traffic(connection)
        return self._traffic

    async def close(self) -> None:
        self._connection.abort()
        await self._connection.wait_closed()


async def _connect(login: Login) -> asyncssh.SSHClientConnection:
    options: dict[str, Any] = {"username": login.username} if login.username else {}
    if login.password or login.ssh_key:  # otherwise the user's own keys and agent are tried
        options |= {"client_keys": [login.ssh_key] if login.ssh_key else None, "agent_path": None}
    if login.password:
        options["password"] = options["passphrase"] = login.password.get_secret_value()
    with explained(login):
        return await asyncssh.connect(
            login.host or "",
            login.port or 22,
            config=[],
            known_hosts=asyncssh.import_known_hosts(known_hosts(login)),
            encryption_algs=_CIPHERS,
            compression_algs=["none"],
            connect_timeout=CONNECT_SECONDS,
            keepalive_interval=10,
            **options,
        )
