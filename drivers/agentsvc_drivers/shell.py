"""A persistent POSIX shell at the far end of a stream.

The shell runs a command only once it has parsed all of it, here-documents included, so a connection
that is cut in mid-command runs nothing: no tool ever reads a batch that was cut short.
"""

import asyncio
import secrets
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentsvc_drivers.device import Login
from agentsvc_drivers.dialogue import Dialogue
from agentsvc_drivers.errors import Unreachable, Unusable, one_line
from agentsvc_drivers.transports import open_stream
from agentsvc_drivers.transports.local import LocalStream
from agentsvc_drivers.transports.stream import SILENCE_SECONDS, Stream

TAGGED = "agentsvc-login"
_CHUNK = 1 << 16
_RESTART_AFTER_BYTES = 8 << 20  # `nft -i` keeps every line that it has read


class Result(NamedTuple):
    status: int
    output: str


class Shell:
    """One command at a time."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._marker = secrets.token_hex(6)

    @classmethod
    async def open(cls, login: Login | None) -> "Shell":
        """A shell over SSH or Telnet, or on this machine if there is no login."""
        stream = (
            await open_stream(login, f"exec {_sh(login, '$PPID')}")
            if login and login.host
            else await LocalStream.open()
        )
        shell = cls(stream)
        try:
            if login and login.uses_telnet:
                await shell._leave_terminal(login)
            await shell.run("export LC_ALL=C PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin")
        except BaseException as error:
            await stream.close()
            if isinstance(error, Unreachable) and not isinstance(error, Unusable):
                raise Unusable(f"the login gave no working shell: {error}") from None
            raise
        return shell

    async def _leave_terminal(self, login: Login) -> None:
        """Log in, and start a shell that sees only pipes: no echo, line limit, or hang-up in mid-batch."""
        await Dialogue(self.stream, login, "\r").log_in(authenticated=False)
        start = f'stty raw -echo && echo {self._marker}"" && cat | setsid {_sh(login, "$$")} 2>&1 | cat'
        await self.exchange(f"exec sh -c '{start}'\r", lambda data: f"{self._marker}\n".encode() in data)

    async def run(self, command: str, lines: Sequence[str] | None = None, patience: float = 0) -> Result:
        """Run `command` with `lines` as its input. It may be silent `patience` seconds longer than usual."""
        marker = self._marker
        if lines is not None:
            command = "\n".join([f"{command} <<'{marker}'", *lines, marker])
        end = f" {marker}\n".encode()
        request = f'{{ {command}\n}} </dev/null 2>&1;echo " $? {marker}"\n'
        reply = await self.exchange(request, lambda data: data.endswith(end), patience)
        output, status, _ = reply.rsplit(" ", 2)
        return Result(int(status), output)

    async def exchange(self, request: str, complete: Callable[[bytearray], bool], patience: float = 0) -> str:
        data, reply = request.encode(), bytearray()
        seconds, loop = SILENCE_SECONDS + patience, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(seconds) as limit:
                for start in range(0, len(data), _CHUNK):
                    await self.stream.write(data[start : start + _CHUNK])
                    if start:
                        limit.reschedule(loop.time() + seconds)
                reply += await self.stream.read()
                while not complete(reply):
                    limit.reschedule(loop.time() + seconds)
                    reply += await self.stream.read()
        except TimeoutError:
            raise Unreachable(f"the device made no progress for {seconds:.0f} s") from None
        except Unreachable as error:
            said = f" after: {one_line(reply[-300:].decode(errors='replace'))}" if reply else ""
            raise Unreachable(f"{error}{said}") from None
        return reply.decode(errors="replace")

    async def close(self) -> None:
        await self.stream.close()


def _sh(login: Login, login_process: str) -> str:
    return f"sh -s {TAGGED} {login.tag} {login_process}" if login.tag else "sh"


class Coprocess:
    """A tool that stays running behind a shell, so that a small change starts no process.

    The tool prints no prompt that we could rely on, so each line is followed by a harmless `question`,
    and the `answer` to that ends the line's output.
    """

    def __init__(self, shell: Shell, command: str, question: str, answer: str) -> None:
        self._shell, self._command, self._question, self._answer = shell, command, question, answer
        self._asked = _RESTART_AFTER_BYTES

    async def ask(self, lines: Sequence[str]) -> list[str]:
        """The output of each line. A line that fails does not stop the next."""
        if not lines:
            return []
        if self._asked >= _RESTART_AFTER_BYTES:
            await self._start()
        request = f"printf '%s\\n{self._question}\\n' {shlex.join(lines)} >&3\n"
        self._asked += len(request)
        answer, seen, searched = self._answer.encode(), 0, 0

        def complete(data: bytearray) -> bool:
            nonlocal seen, searched
            whole_lines = data.rfind(b"\n") + 1
            seen, searched = seen + data.count(answer, searched, whole_lines), whole_lines
            return seen == len(lines)

        outputs: list[str] = []
        rows: list[str] = []
        for row in (await self._shell.exchange(request, complete)).splitlines(keepends=True):
            if self._answer in row:
                outputs.append("".join(rows))
                rows = []
            else:
                rows.append(row)
        return outputs

    async def _start(self) -> None:
        """If the tool dies it takes the shell with it, so that nobody waits for its answer."""
        result = await self._shell.run(
            f'd=$(mktemp -d) && mkfifo "$d/in" && {{ ({self._command} <"$d/in" 2>&1 || kill $$) 3>&- &'
            ' exec 3>"$d/in"; rm -r "$d"; }'
        )
        if result.status:
            raise Unusable(f"cannot make a pipe on the device: {one_line(result.output)}")
        self._asked = 0
