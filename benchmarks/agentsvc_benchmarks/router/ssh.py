"""The SSH server: a shell, one command, or an upload by SCP. Each takes a connection of its own."""

import asyncio
import re
from contextlib import suppress
from functools import partial
from typing import Any

import asyncssh

from agentsvc_benchmarks.router.commands import COMMANDS
from agentsvc_benchmarks.router.device import Connection, Device
from agentsvc_benchmarks.router.files import flash_name, free_bytes
from agentsvc_benchmarks.router.session import Hang, Hangup, Session
from agentsvc_benchmarks.router.settings import PASSWORD, USERNAME, Settings, StartError
from agentsvc_benchmarks.router.terminal import Terminal, on_the_wire

_Reader = asyncssh.SSHReader[bytes]
_Writer = asyncssh.SSHWriter[bytes]


def host_key(settings: Settings) -> asyncssh.SSHKey:
    if not settings.host_key:
        return asyncssh.generate_private_key("ssh-rsa" if settings.legacy_ssh else "ssh-ed25519")
    try:
        key = asyncssh.read_private_key(settings.host_key)
    except asyncssh.KeyImportError as error:
        raise StartError(f"{settings.host_key}: {error}") from None
    if settings.legacy_ssh and key.get_algorithm() != "ssh-rsa":
        raise StartError(f"{settings.host_key}: legacy SSH needs an RSA key")
    return key


async def listen(device: Device, port: int, key: asyncssh.SSHKey) -> asyncssh.SSHAcceptor:
    offers: dict[str, Any] = {}
    if device.settings.legacy_ssh:
        offers["server_host_key_algs"] = ["ssh-rsa"]
        offers["kex_algs"] = ["diffie-hellman-group14-sha1"]
    return await asyncssh.listen(
        device.settings.host,
        port,
        server_factory=partial(_Server, device),
        server_host_keys=[key],
        server_version="Cisco-1.25",
        config=None,
        encoding=None,
        line_editor=False,
        agent_forwarding=False,
        gss_host=None,
        compression_algs=["none"],
        **offers,
    )


class _Server(asyncssh.SSHServer):
    def __init__(self, device: Device) -> None:
        self._device = device
        self._used = False

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._ssh, self._connection = conn, Connection.over(conn)
        if not self._device.connect(self._connection, vty=True):
            asyncio.get_running_loop().call_soon(conn.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._device.disconnect(self._connection)

    def password_auth_supported(self) -> bool:
        return True

    def validate_password(self, username: str, password: str) -> bool:
        return (username, password) == (USERNAME, PASSWORD)

    def session_requested(self) -> Any:
        used, self._used = self._used, True
        return False if used else self._serve

    async def _serve(self, reader: _Reader, writer: _Writer, _: _Writer) -> None:
        channel = reader.channel
        assert isinstance(channel, asyncssh.SSHServerChannel)
        command = channel.get_command()
        with suppress(OSError, EOFError, Hangup):
            if command is None:
                await Terminal(self._device, self._connection, partial(_read, reader), writer).serve(
                    log_in=False
                )
            elif command.startswith("scp "):
                await self._receive(command, reader, writer)
            else:
                await self._execute(command, reader, writer)
        channel.exit(0)  # even after a refused command
        await channel.wait_closed()
        if command is None:
            self._ssh.close()

    async def _execute(self, command: str, reader: _Reader, writer: _Writer) -> None:
        try:
            reply = await Session(self._device, self._connection, COMMANDS).run(command)
        except Hang:
            await reader.channel.wait_closed()
            return
        await self._device.settle()
        text = f'Line has invalid autocommand "{command}"' if reply.error else reply.text
        writer.write(on_the_wire(f"\n{text}"))

    async def _receive(self, command: str, reader: _Reader, writer: _Writer) -> None:
        """Take files into flash. The server of asyncssh would need a real directory for them."""
        flash = self._device.flash
        try:
            *flags, path = command.split()
            if "-t" not in flags or "ip scp server enable" not in self._device.config.switches:
                raise ValueError("Administratively disabled.")
            target = flash_name(path.strip("'\""))
            writer.write(b"\0")
            while header := (await reader.readline()).decode("latin-1"):
                if match := re.fullmatch(r"C\d+ (\d+) (\S+)\n", header):
                    if (size := int(match[1])) > free_bytes(flash):
                        raise ValueError("Not enough space on device")
                    writer.write(b"\0")
                    text = (await reader.readexactly(size + 1))[:-1].decode("latin-1")
                    flash[target or match[2]] = text[: self._device.settings.upload_bytes or None]
                elif not header.startswith("T"):
                    raise ValueError("Only plain files can be copied")
                writer.write(b"\0")
        except ValueError as error:
            writer.write(f"\x02{error}\n".encode())


async def _read(reader: _Reader) -> bytes:
    while True:
        try:
            return await reader.read(16384)
        except (asyncssh.TerminalSizeChanged, asyncssh.BreakReceived, asyncssh.SignalReceived):
            continue
        except asyncssh.Error:
            return b""
