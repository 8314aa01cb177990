"""What the IOS driver needs from a transport, and how a terminal provides it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from agentsvc_drivers.device import Device
from agentsvc_drivers.dialogue import Dialogue
from agentsvc_drivers.errors import Refused, Unreachable, one_line
from agentsvc_drivers.transports import open_stream
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.ios.planner import Block

TIMER_MINUTES = 2  # a router interrupts the terminal with a warning when one minute is left
ARM_TIMER = f"configure terminal revert timer {TIMER_MINUTES}"
SLOW_COMMAND_SECONDS = 40  # formatting a long list, or writing the configuration, may take this much longer
_ERROR = re.compile(r"^\s*(% ?(?![A-Z\d_-]+-\d-)\w.*|Command authorization failed.*)", re.MULTILINE)


class Cli(ABC):
    has_armed = False  # the revert timer that is running, if any, is ours

    @classmethod
    @abstractmethod
    async def open(cls, device: Device) -> Self:
        """Log in with full privilege."""

    @abstractmethod
    async def run(self, command: str) -> str:
        """The output of an exec command, error or not."""

    @abstractmethod
    async def configure(self, blocks: Sequence[Block]) -> None:
        """Raise Refused, naming the line, if any line prints something. Later lines may have run."""

    @abstractmethod
    def traffic(self) -> Traffic | None:
        """None if the transport cannot count it."""

    @abstractmethod
    async def close(self) -> None: ...

    async def show(self, command: str, is_log: bool = False) -> str:
        """Output that is not an error. An error is never taken for an empty list."""
        output = await (self._read_log if is_log else self.run)(command)
        if error := error_in(output):
            raise refusal(command, error)
        return output

    async def configure_timed(self, blocks: Sequence[Block]) -> None:
        """Arm the router's revert timer, and configure."""
        await self._arm()
        self.has_armed = True
        if not await self.timer_is_pending():
            raise Refused("the router did not arm its revert timer")
        await self.configure(blocks)

    async def undo(self, blocks: Sequence[Block]) -> None:
        """Configure while our own revert timer is running."""
        await self.configure(blocks)

    async def confirm(self) -> None:
        await self.show("configure confirm")

    async def timer_is_pending(self) -> bool:
        output = await self.run("show archive config rollback timer")
        return bool(output.strip()) and not error_in(output) and "not enabled" not in output

    async def _read_log(self, command: str) -> str:
        return await self.run(command)

    async def _arm(self) -> None:
        await self.show(ARM_TIMER)


class Terminal(Cli):
    """Telnet or SSH."""

    def __init__(self, dialogue: Dialogue, window: int) -> None:
        self._dialogue, self._window = dialogue, window

    @classmethod
    async def open(cls, device: Device) -> Self:
        stream = await open_stream(device)
        try:
            dialogue = Dialogue(stream, device, "\r" if device.transport == "telnet" else "\n")
            await dialogue.log_in(authenticated=device.transport == "ssh")
            await dialogue.learn_prompt()
            await dialogue.enable(device.enable_password)
            await dialogue.ask("terminal length 0")
            await dialogue.ask("terminal width 511")
        except BaseException:
            await stream.close()
            raise
        return cls(dialogue, device.window)

    async def run(self, command: str) -> str:
        return await self._dialogue.ask(command, patience=SLOW_COMMAND_SECONDS)

    async def configure(self, blocks: Sequence[Block]) -> None:
        """A block's lines wait for its header, or else they could land in the list or interface before it."""
        await self._enter("configure terminal")
        try:
            for block in blocks:
                for lines in ([block.header], [*block.lines, "exit"]) if block.header else (block.lines,):
                    for line, output in zip(
                        lines, await self._dialogue.type(lines, self._window), strict=False
                    ):
                        if output:
                            raise refusal(line, output)
        except Refused:
            await self._leave()
            raise
        await self._leave()

    def traffic(self) -> Traffic:
        return self._dialogue.stream.traffic()

    async def close(self) -> None:
        await self._dialogue.stream.close()

    async def _read_log(self, command: str) -> str:
        return await self._dialogue.ask(command, patience=SLOW_COMMAND_SECONDS, quiet=False)

    async def _arm(self) -> None:
        await self._enter(ARM_TIMER)
        await self._leave()

    async def _enter(self, command: str) -> None:
        output = await self.run(command)
        if "(" not in self._dialogue.prompt:
            raise (
                Unreachable(f"the router is busy: {one_line(output)}")
                if "locked" in output
                else refusal(command, output)
            )

    async def _leave(self) -> None:
        if "(" in self._dialogue.prompt:
            await self.run("end")


def error_in(output: str, anywhere: bool = False) -> str | None:
    found = _ERROR.search(output if anywhere else output[:2000])
    return found[1] if found else None


def refusal(line: str, output: str) -> Refused:
    return Refused(f"the router refused `{one_line(line, 200)}`: {one_line(output.strip().lstrip('^'), 200)}")
