"""One user's dialogue with the router, whichever transport carries it."""

import dataclasses
import re
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from agentsvc_benchmarks.router.device import Connection, Device
from agentsvc_benchmarks.router.editor import Editor
from agentsvc_benchmarks.router.kernel import KernelError
from agentsvc_benchmarks.router.settings import USERNAME
from agentsvc_benchmarks.router.words import Grammar, Help, Invalid, Rejected, Words

Command = Callable[["Session", Words], Awaitable[str]]
Ask = Callable[[str, bool], Awaitable[str]]  # a question, and whether its answer is secret


class Hangup(Exception):
    """The connection is to end."""


class Hang(Exception):
    """The connection is to stay open and say nothing more."""


class Commands(NamedTuple):
    user: Grammar[Command]
    privileged: Grammar[Command]


class Reply(NamedTuple):
    text: str
    error: int = 0  # the code of a line that did not parse


async def _take_default(question: str, secret: bool) -> str:
    return ""


@dataclasses.dataclass
class Session:
    device: Device
    connection: Connection
    commands: Commands
    enabled: bool = True
    ask: Ask = _take_default
    editor: Editor | None = None
    width: int = 80
    length: int = 24
    is_filtering: bool = False  # the output of the command goes through `| include` or the like

    @property
    def prompt(self) -> str:
        hostname = self.device.config.hostname
        if self.editor:
            return f"{hostname[:20]}({self.editor.mode})#"
        return hostname + ("#" if self.enabled else ">")

    def start_configuring(self) -> None:
        self.editor = Editor(lambda: self.device.config)

    def stop_configuring(self) -> None:
        if self.editor:
            self.editor = None
            line = "http" if self.connection.vty is None else f"vty{self.connection.vty}"
            who = f"{USERNAME} on {line} ({self.connection.foreign[0]})"
            self.device.log(f"%SYS-5-CONFIG_I: Configured from console by {who}")

    async def run(self, line: str, asking: bool = False) -> Reply:
        """Run a line, or with `asking`, say what may follow it.

        Entries added to the end of a bound list may reach the kernel together, so a transport
        calls `Device.settle` before it sends any answer. Every other change is in force on return.
        """
        self.connection.last_used = time.monotonic()
        words, prompt = Words(line, asking), self.prompt
        try:
            if not words.peek() or (not asking and self._drops(line)):
                return Reply("")
            if self.editor and words.peek().lower() != "do":
                return Reply(await self._configure(self.editor, words, asking))
            words.at = int(self.editor is not None)
            return Reply(await self._execute(words))
        except Rejected as error:
            return Reply(error.text(prompt), error.code)
        except Help as offered:
            return Reply(str(offered))
        except KernelError as error:
            return Reply(f"%Error in the emulator: {error}\n", 1)

    def _drops(self, line: str) -> bool:
        """Misbehave as told. The emulator's own command is spared, or it could not undo that."""
        settings = self.device.settings
        if not (settings.hang or settings.refuse or settings.drop) or re.match(r"\s*(do )?emulator ", line):
            return False
        if settings.hang and re.search(settings.hang, line):
            raise Hang
        if settings.refuse and re.search(settings.refuse, line):
            raise Invalid(line, 0)
        return bool(settings.drop and re.search(settings.drop, line))

    async def _configure(self, editor: Editor, words: Words, asking: bool) -> str:
        device = self.device
        if device.settings.line_cost_ms:
            await device.pay_for_line()
        said = editor.run(words)
        if not editor.appended:
            await device.settle()
        if not editor.mode:
            self.stop_configuring()
        if (left := device.settings.cut_after) and not asking:
            device.settings = dataclasses.replace(device.settings, cut_after=left - 1)
            if left == 1:
                raise Hangup
        return said

    async def _execute(self, words: Words) -> str:
        if words.peek().startswith("!"):
            return ""
        try:
            command = (self.commands.privileged if self.enabled else self.commands.user).find(words)
        except Invalid:
            if len(words.line.split()) > 1:
                raise
            raise UnknownCommand(words.line, 0) from None
        await self.device.settle()
        return await command(self, words)


class UnknownCommand(Invalid):
    """A lone word is taken for a host to connect to."""

    def text(self, prompt: str) -> str:
        return "% Unknown command or computer name, or unable to find computer address\n"
