"""Starting a router, and a bare Telnet client that shows exactly what it sends."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentsvc_benchmarks.router import Settings

PROFILES = ["ios15", "iosxe17"]
RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "data" / "ios"
PROMPT = r"\n[\w.-]+(\([\w-]+\))?[>#]\Z"


def recording(name):
    if not RECORDINGS.is_dir():
        pytest.skip("the recordings in ../shared/data are absent")
    return (RECORDINGS / name).read_bytes().decode()


@contextmanager
def running(wrap=list, **settings):
    command = wrap([sys.executable, "-m", "agentsvc_benchmarks.router", Settings(**settings).to_json()])
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield SimpleNamespace(**json.loads(line))
        _, errors = process.communicate(timeout=10)
        assert (process.returncode, errors.decode()) == (0, "")


class Console:
    def __init__(self, router):
        self.socket = socket.create_connection((router.host, router.telnet_port), timeout=20)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def exchange(self, keys, until=PROMPT):
        self.socket.sendall(keys.encode())
        received = bytearray()
        while not re.search(until, received[-400:].decode("latin-1")):
            if not (data := self.socket.recv(1 << 20)):
                raise EOFError(received)
            received += data
        return received.decode("latin-1")

    def log_in(self):
        self.exchange("lab\rlab\renable\rlab\rterminal length 0\rterminal width 0\r", r"width 0\r\n\S+#")
        return self

    def run(self, line):
        """What the router prints between the echo and the next prompt."""
        return "".join(self.exchange(line + "\r").replace("\r\n", "\n").splitlines(keepends=True)[1:-1])

    def configure(self, *lines):
        """Type all the lines ahead, and expect no complaint."""
        said = self.exchange("\r".join(["configure terminal", *lines, "end", ""]), r"#end\r\n\S+#\Z")
        assert "%" not in said, said


def session(router):
    return Console(router).log_in()
