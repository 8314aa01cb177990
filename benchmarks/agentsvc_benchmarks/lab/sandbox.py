"""Network namespaces that have no link to this machine's network, and that cannot be left behind.

One keeper process holds a private mount, PID and network namespace. Every node, file and server of
the lab lives inside those. The keeper ends when the pipe from its maker closes, however that comes
about, and the kernel then ends everything else.
"""

import ctypes
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agentsvc_drivers.errors import Unusable, one_line

_KEEPER = "agentsvc-lab"
_HOLD = "mount -t tmpfs -o mode=755 lab /run && echo ready && cat >/dev/null"
_CLONE_NEWNET = 0x40000000
PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/local/sbin:/usr/sbin:/sbin"


class LabError(Unusable):
    pass


class Sandbox:
    def __init__(self, pid: int) -> None:
        self._process = Path("/proc", str(pid))

    @classmethod
    @contextmanager
    def create(cls, label: str) -> Iterator["Sandbox"]:
        arguments = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "sh", "-c", _HOLD]
        with subprocess.Popen(
            [*arguments, _KEEPER, label],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as keeper:
            assert keeper.stdout
            if (said := keeper.stdout.readline()) != "ready\n":
                raise LabError(f"the lab needs to make network namespaces, and cannot: {one_line(said)}")
            yield cls(keeper.pid)

    @classmethod
    def find(cls, label: str, or_only: bool) -> "Sandbox":
        """The running lab with this label, or if allowed the only one."""
        labs = {}
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                words = (process / "cmdline").read_text(errors="replace").split("\0")
                if (
                    words[0] == "unshare"
                    and words[-3:-2] == [_KEEPER]
                    and words[-2]
                    and process.stat().st_uid == 0
                ):
                    labs[words[-2]] = int(process.name)
        if not labs:
            raise LabError("no lab is running; start one with `agentsvc serve --lab`")
        if label not in labs and (len(labs) > 1 or not or_only):
            raise LabError(f"no lab has its state in {label}; choose with --state: {', '.join(labs)}")
        if os.geteuid():
            raise LabError("entering the lab needs root")
        return cls(labs.get(label) or min(labs.values()))

    def path(self, inside: str) -> Path:
        """Where a file of the lab can be reached from outside it."""
        return self._process / "root" / inside.lstrip("/")

    def command(self, node: str | None, arguments: Sequence[str]) -> list[str]:
        """The command line that runs `arguments` on a node, or in the bare sandbox."""
        nodes = sorted(path.name for path in self.path("/run/netns").glob("*"))
        if node is not None and node not in nodes:
            raise LabError(f"the lab has no node {node!r}; it has {', '.join(nodes)}")
        spaces = {"pid": "pid_for_children", "mount": "mnt", "net": "net"}
        enter = ["nsenter", *(f"--{kind}={self._process / 'ns' / name}" for kind, name in spaces.items())]
        here = ["env", f"--chdir={Path.cwd()}", f"PATH={PATH}"]
        return [*enter, *here, *(["ip", "netns", "exec", node] if node else []), *arguments]

    def run(self, node: str | None, script: str) -> str:
        """Run a shell script, stop at its first failure, and return its output."""
        done = subprocess.run(self.command(node, ["sh", "-e"]), input=script, capture_output=True, text=True)
        if done.returncode:
            raise LabError(f"a command failed in the lab: {one_line(done.stderr)}")
        return done.stdout

    @contextmanager
    def entered(self, node: str) -> Iterator[None]:
        """Move this thread into a node's network. Threads, processes and sockets that it makes stay there."""
        with Path("/proc/thread-self/ns/net").open() as home, self.path(f"/run/netns/{node}").open() as away:
            _join(away.fileno())
            try:
                yield
            finally:
                _join(home.fileno())


def _join(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):  # os.setns needs Python 3.12
        raise LabError(f"cannot enter the lab's network: {os.strerror(ctypes.get_errno())}")
