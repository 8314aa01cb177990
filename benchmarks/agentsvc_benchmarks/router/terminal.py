"""A vty line: login, echo, line editing and the pager. Telnet and SSH supply the bytes."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from agentsvc_benchmarks.router.commands import COMMANDS
from agentsvc_benchmarks.router.device import Connection, Device, syslog
from agentsvc_benchmarks.router.session import Hang, Hangup, Session
from agentsvc_benchmarks.router.settings import PASSWORD, USERNAME

_KEYS = re.compile(r"[^\x00-\x1f\x7f?]+|.", re.DOTALL)  # a run of ordinary text, or one special key
_LONGEST_LINE = 254
_SCROLL = 9  # columns freed each time that a long line moves left
_MORE = " --More-- "
_CONTROL_C, _CONTROL_U, _CONTROL_Z = "\x03", "\x15", "\x1a"
_NOISE = "%SYS-5-CONFIG_I: Configured from console by console"


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...


def on_the_wire(text: str) -> bytes:
    return text.replace("\n", "\r\n").encode("latin-1", "replace")


class Terminal:
    """Output is held until the input typed ahead runs out, so a burst of lines is answered in one write."""

    def __init__(
        self, device: Device, connection: Connection, read: Callable[[], Awaitable[bytes]], writer: Writer
    ) -> None:
        self._device, self._read, self._writer = device, read, writer
        self._session = Session(device, connection, COMMANDS, device.settings.start_enabled, self._ask)
        self._input, self._at = "", 0
        self._after_return = False
        self._output: list[str] = []
        self._room = 0  # columns for the line being typed; 0 is no limit
        self._shown = 0  # how many of them are used
        self._answers = 0
        connection.notify = lambda text: writer.write(on_the_wire(f"\n{text}"))

    async def serve(self, *, log_in: bool) -> None:
        """Return when the connection is to be closed."""
        with suppress(EOFError, OSError):
            try:
                banner = self._device.settings.banner
                self._output.append(f"\n{banner}\n" if banner else "\n")
                if not log_in or await self._log_in():
                    await self._converse()
            except Hangup:
                pass
            except Hang:
                await self._flush()
                while await self._read():
                    pass
            await self._flush()
        self._session.stop_configuring()

    async def _log_in(self) -> bool:
        self._output.append("\nUser Access Verification\n\n")
        for _ in range(3):
            while not (name := await self._ask("Username: ", False)):
                pass
            if (name, await self._ask("Password: ", True)) == (USERNAME, PASSWORD):
                self._output.append("\n")
                return True
            self._output.append("% Login invalid\n\n")
        return False

    async def _converse(self) -> None:
        session, line = self._session, ""
        while True:
            line, key = await self._read_line(session.prompt, line, helps=True)
            if key != _CONTROL_C:
                await self._page(self._disturbed((await session.run(line, asking=key == "?")).text))
            if key in (_CONTROL_C, _CONTROL_Z):
                session.stop_configuring()
            line = line if key == "?" else ""
            if self._device.settings.line_cost_ms and self._input[self._at :].strip():
                await self._flush()

    async def _ask(self, question: str, secret: bool) -> str:
        return (await self._read_line(question, secret=secret))[0]

    async def _read_line(
        self, prompt: str, line: str = "", *, secret: bool = False, helps: bool = False
    ) -> tuple[str, str]:
        """The line, and the key that ended it."""
        width = self._session.width
        self._room = width and max(width - len(prompt.rpartition("\n")[2]) - 1, 2 * _SCROLL)
        self._output.append(prompt)
        self._shown = 0
        self._echo(line, 0)
        while True:
            key = await self._key()
            if key in ("\r", _CONTROL_C, _CONTROL_Z) or (key == "?" and helps):
                self._output.append({"?": "?\n", _CONTROL_Z: "^Z\n"}.get(key, "\n"))
                return line, key
            if key in ("\b", "\x7f", _CONTROL_U):
                erased = len(line) if key == _CONTROL_U else min(1, len(line))
                line, erased = line[: len(line) - erased], min(erased, self._shown)
                self._shown -= erased
                self._output.append("\b \b" * erased)
            elif key >= " " or key == "\t":
                start, line = len(line), (line + key.replace("\t", " "))[:_LONGEST_LINE]
                if not secret:
                    self._echo(line, start)

    def _echo(self, line: str, start: int) -> None:
        """Show the line from `start`. At the right edge it is redrawn, moved left, behind a `$`."""
        room = self._room
        while room and self._shown + len(line) - start > room:
            edge = start + room - self._shown
            self._shown = room - _SCROLL
            visible = line[max(0, edge + 2 - self._shown) : edge + 1]
            self._output += [line[start:edge], "\b" * room, "$", visible, " " * _SCROLL, "\b" * _SCROLL]
            start = edge + 1
        self._output.append(line[start:])
        self._shown += len(line) - start

    async def _key(self, *, single: bool = False) -> str:
        """The next input. CR, LF, CR LF and CR NUL all come out as one CR."""
        while True:
            if not (match := _KEYS.match(self._input, self._at)):
                await self._flush()
                if not (data := await self._read()):
                    raise EOFError
                self._input, self._at = data.decode("latin-1"), 0
                continue
            key = match[0][0] if single else match[0]
            self._at += len(key)
            after_return, self._after_return = self._after_return, key == "\r"
            if key != "\0" and not (key == "\n" and after_return):
                return "\r" if key == "\n" else key

    def _disturbed(self, text: str) -> str:
        self._answers += 1
        every = self._device.settings.syslog_every
        if not every or self._answers % every:
            return text
        middle = len(text) // 2
        return f"{text[:middle]}\n{syslog(_NOISE)}\n{text[middle:]}"

    async def _page(self, text: str) -> None:
        page = self._session.length - 1
        if page < 1 or text.count("\n") <= page:
            self._output.append(text)
            return
        lines, start, end = text.splitlines(keepends=True), 0, page
        while True:
            self._output += lines[start:end]
            if end >= len(lines):
                return
            self._output.append(_MORE)
            key = await self._key(single=True)
            self._output.append("\b" * 9 + " " * 8 + "\b" * 9)
            if key not in " \r":
                return
            start, end = end, end + (page if key == " " else 1)

    async def _flush(self) -> None:
        await self._device.settle()
        data, self._output = on_the_wire("".join(self._output)), []
        size = 1 if self._device.settings.byte_writes else len(data) or 1
        for start in range(0, len(data), size):
            self._writer.write(data[start : start + size])
            await self._writer.drain()
            await asyncio.sleep(0)  # a long burst must not starve the other connections
