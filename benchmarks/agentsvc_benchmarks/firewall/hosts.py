"""The hosts that send the load: nodes of the lab, or the inventory's probe host."""

import asyncio
import base64
import gzip
import shlex
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from agentsvc_benchmarks.lab.sandbox import PATH, Sandbox
from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import DeviceError, Unusable, one_line
from agentsvc_drivers.shell import Shell

T = TypeVar("T")
_KILL = "bash -c 'kill -TERM -- -$0'"


def finish(loop: asyncio.Runner, work: Coroutine[Any, Any, T]) -> T:
    """Unlike the runner's own `run`, this leaves no task behind when a signal's handler raises."""
    task = loop.get_loop().create_task(work)
    try:
        return loop.get_loop().run_until_complete(task)
    finally:
        task.cancel()


class Host(ABC):
    folder: str  # for scratch files
    as_root = ""  # what to put before a command that needs raw sockets

    @abstractmethod
    def _bash(self, script: str, seconds: float) -> str: ...

    def run(self, script: str, seconds: float = 10) -> str:
        """All that a bash script prints. Each tool in it has its own time limit; `seconds` is their sum."""
        return self._bash(f"{{ {script}\n}} </dev/null 2>&1", seconds)

    def put(self, name: str, data: bytes) -> str:
        path = shlex.quote(f"{self.folder}/{name}")
        text = base64.encodebytes(gzip.compress(data, 6)).decode()
        if said := self.run(f"base64 -d <<'END.' | gzip -d >{path}\n{text}END."):
            raise Unusable(f"cannot write {path} on the probe host: {one_line(said)}")
        return path


class Node(Host):
    folder = "/run/lab/bench"

    def __init__(self, sandbox: Sandbox, name: str) -> None:
        self._sandbox, self.name = sandbox, name

    def _bash(self, script: str, seconds: float) -> str:
        clean = ["env", "-i", "LC_ALL=C", f"PATH={PATH}"]  # with no proxy or other setting of the user's
        command = self._sandbox.command(self.name, [*clean, "timeout", f"{seconds + 30}", "bash"])
        done = subprocess.run(
            command, input=script, capture_output=True, text=True, errors="replace", start_new_session=True
        )
        return done.stdout + done.stderr


class ProbeHost(Host):
    def __init__(self, loop: asyncio.Runner, shell: Shell, login: Login | None) -> None:
        self._loop, self._shell, self._login = loop, shell, login
        scratch = """d=$(mktemp -d) && trap 'rm -rf "$d"' EXIT && trap exit HUP PIPE TERM && echo "$d" """
        status, output = finish(loop, shell.run(scratch))
        if status:
            raise Unusable(f"cannot make a folder on the probe host: {one_line(output)}")
        self.folder = output.strip()
        self.as_root = "" if self.run("id -u").strip() == "0" else "sudo -n "

    @classmethod
    @contextmanager
    def open(cls, loop: asyncio.Runner, login: Login | None) -> Iterator["ProbeHost"]:
        shell = finish(loop, Shell.open(login))
        try:
            yield cls(loop, shell, login)
        finally:
            finish(loop, shell.close())

    def _bash(self, script: str, seconds: float) -> str:
        """The script is a process group of its own, so that an interruption can end its load."""
        group = shlex.quote(f"{self.folder}/group")
        job = f"set -m; {script} & set +m; echo $! >{group}; wait $!; rm -f {group}"
        try:
            return finish(self._loop, self._shell.run("bash", [job], patience=seconds)).output
        except KeyboardInterrupt:
            with suppress(DeviceError):
                finish(self._loop, self._end(group))
            raise

    async def _end(self, group: str) -> None:
        shell = await Shell.open(self._login)  # the first one is waiting for the script
        try:
            await shell.run(f"g=$(cat {group}) && {{ {self.as_root}{_KILL} $g || {_KILL} $g; }}")
        finally:
            await shell.close()
