"""netmiko and napalm as transports, for sites whose logins and change process rest on them.

They get the same plans and the same read-back as the others. They block, so they run in threads.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import DeviceError, Refused, Unreachable, one_line
from agentsvc_drivers.ios.cli import ARM_TIMER, SLOW_COMMAND_SECONDS, TIMER_MINUTES, Cli, error_in, refusal
from agentsvc_drivers.transports import netmiko_login
from agentsvc_drivers.transports.stream import SILENCE_SECONDS, TcpMeter, Traffic
from agentsvc_policies.ios.planner import Block

_SECONDS = SILENCE_SECONDS + SLOW_COMMAND_SECONDS
_LINES_A_CALL = 50  # netmiko rescans all of a call's output after each line


class Netmiko(Cli):
    def __init__(self, device: Device) -> None:
        self._device, self._call = device, partial(netmiko_login.call, device)
        self._connection: Any = None
        self._meter: TcpMeter | None = None

    @classmethod
    async def open(cls, device: Device) -> Self:
        opened = cls(device)
        await opened._call(opened._connect)
        return opened

    def _connect(self) -> None:
        self._connection = netmiko_login.connect(self._device, "cisco_ios")
        self._meter = netmiko_login.meter(self._connection)

    async def run(self, command: str) -> str:
        def send() -> str:
            if command == "write memory":
                return str(self._connection.save_config())
            prompt = (
                re.escape(self._connection.base_prompt) + r"[^\s>#]*#\s*$"
            )  # or it asks for the prompt first
            if command.startswith("clear line"):
                self._connection.send_command(command, expect_string=rf"\[confirm\]|{prompt}")
                return str(self._connection.send_command("", expect_string=prompt, cmd_verify=False))
            return str(
                self._connection.send_command(command, expect_string=prompt, read_timeout=10 * _SECONDS)
            )

        return str(await self._call(send))

    async def configure(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            for start in range(0, len(block.lines), _LINES_A_CALL):
                await self._call(self._send, block.header, block.lines[start : start + _LINES_A_CALL])
        await self._call(self._connection.exit_config_mode)

    def _send(self, header: str | None, lines: Sequence[str]) -> None:
        for part in ([header], [*lines, "exit"]) if header else (lines,):
            output = self._connection.send_config_set(part, exit_config_mode=False, read_timeout=_SECONDS)
            if error := error_in(output, anywhere=True):
                self._connection.exit_config_mode()
                before = output[: output.index(error)]
                raise refusal(max(part, key=lambda line: before.rfind(f"{line}\n")), error)

    async def _arm(self) -> None:
        await self.show(ARM_TIMER)
        await self._call(self._connection.exit_config_mode)

    def traffic(self) -> Traffic | None:
        return self._meter.read() if self._meter else None

    async def close(self) -> None:
        with suppress(DeviceError):
            await self._call(self._connection.disconnect)


class Napalm(Netmiko):
    """Each change is uploaded by SCP, on a connection whose bytes we cannot count, merged, and saved."""

    def _connect(self) -> None:
        from napalm.ios import IOSDriver

        options = netmiko_login.options(self._device)
        login = [options.pop(key) or "" for key in ("host", "username", "password")]
        self._napalm = IOSDriver(*login, timeout=_SECONDS, optional_args=options)
        self._napalm.open()
        self._connection = self._napalm.device

    async def configure(self, blocks: Sequence[Block]) -> None:
        await self._call(self._commit, blocks, None)

    async def configure_timed(self, blocks: Sequence[Block]) -> None:
        await self._call(self._commit, blocks, TIMER_MINUTES * 60)

    async def undo(self, blocks: Sequence[Block]) -> None:
        """napalm commits nothing while a timer is running, so this goes through its netmiko connection."""
        await super().configure(blocks)

    def _commit(self, blocks: Sequence[Block], revert_in: int | None) -> None:
        from napalm.base.exceptions import NapalmException

        napalm: Any = self._napalm
        if napalm.has_pending_commit():
            raise Unreachable("napalm commits nothing while a revert timer is running; waiting for it to end")
        self.has_armed = revert_in is not None
        try:
            napalm.load_merge_candidate(
                config="\n".join([*(line for b in blocks for line in b.script()), "end", ""])
            )
            napalm.commit_config(revert_in=revert_in)
        except NapalmException as error:
            raise Refused(f"napalm: {one_line(str(error).replace('^', ''))}") from None

    async def close(self) -> None:
        with suppress(DeviceError):
            await self._call(self._napalm.close)
