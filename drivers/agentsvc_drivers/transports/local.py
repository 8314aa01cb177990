"""A shell on the machine that the service runs on."""

import asyncio
import os
import signal
from contextlib import suppress
from subprocess import PIPE, STDOUT

from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.transports.stream import Traffic


class LocalStream:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self._sent = self._received = 0

    @classmethod
    async def open(cls) -> "LocalStream":
        environment = {"PATH": os.environ.get("PATH", os.defpath)}
        return cls(
            await asyncio.create_subprocess_exec(
                "/bin/sh", stdin=PIPE, stdout=PIPE, stderr=STDOUT, env=environment, start_new_session=True
            )
        )

    async def write(self, data: bytes) -> None:
        try:
            self._input.write(data)
            await self._input.drain()
        except (OSError, RuntimeError):
            raise Unreachable("the local shell ended") from None
        self._sent += len(data)

    async def read(self) -> bytes:
        if not (data := await self._output.read(1 << 20)):
            raise Unreachable("the local shell ended")
        self._received += len(data)
        return data

    def traffic(self) -> Traffic:
        return Traffic(self._sent, self._received)

    async def close(self) -> None:
        """End of input lets a running command finish, so that no tool is left with half a batch."""
        self._input.close()
        try:
            async with asyncio.timeout(2):
                await self._process.wait()
        except TimeoutError:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
