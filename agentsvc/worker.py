"""A process for work that may be slow, or have to be killed. It stays for the next job, which saves 0.3 s."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from agentsvc_policies.errors import TooComplex

_GRACE = 2.0  # to start the process, and to let it stop by itself
_MOST_WORK_SECONDS = 2.0  # after this much it is replaced, which gives its memory back

T = TypeVar("T")


class Worker:
    """One job at a time. The methods block."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._worked = 0.0

    def run(self, job: Callable[[float], T], seconds: float) -> T:
        """`job` is told how long it has."""
        started, result = time.monotonic(), None
        try:
            if not self._running or self._running[0].poll() is not None:
                self.close()
                self._running = _start()
            self._running[1].send((job, seconds))
            if not self._running[1].poll(seconds + _GRACE):
                raise TooComplex(f"it takes more than {seconds:g} s")
            result = self._running[1].recv()
        except (EOFError, OSError) as error:
            raise TooComplex(f"its process failed: {str(error) or 'it ended early'}") from None
        finally:
            self._worked += time.monotonic() - started
            if result is None or self._worked > _MOST_WORK_SECONDS:
                self.close()
        if isinstance(result, TooComplex):
            raise result
        answer: T = result
        return answer

    def close(self) -> None:
        running, self._running, self._worked = self._running, None, 0.0
        if running:
            running[0].kill()
            running[0].wait()


def _start() -> tuple["subprocess.Popen[bytes]", Connection]:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"]
        return subprocess.Popen(command, stdin=theirs.fileno(), process_group=0), Connection(ours.detach())


def serve() -> None:
    """The other process. It ends with the service."""
    import agentsvc_policies.analysis.optimiser
    import agentsvc_policies.analysis.reports  # noqa: F401

    os.nice(10)
    service = Connection(0)
    with suppress(EOFError, OSError):
        while True:
            job, seconds = service.recv()
            try:
                result = job(seconds)
            except TooComplex as error:
                result = error
            service.send(result)
