"""How busy the lab's cores are.

The kernel's own figure will not do for the firewall. It may count as idle the time in which an idle core
filters packets, and it samples on a timer, with which httperf's bursts keep in step: half a core reads as 2%
or as 95%. So during a trial a loop of the lowest priority counts the time that is left over for it, as
netperf's loopers do. The kernel's samples only divide the rest into user and kernel time.
"""

import mmap
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

_LOWEST = ("setpriv", "--pdeathsig", "KILL", "chrt", "--idle", "0", "nice", "-n", "39")
_LOOPER = """
import contextlib, mmap, time
with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as group:
    group.write("19")
spare, last = memoryview(mmap.mmap(0, 8)).cast("q"), 0
while True:
    now = time.monotonic_ns()
    if now - last < 2000:  # or else something had the core in between
        spare[0] += now - last
    last = now
"""


class Meter:
    def __init__(self, firewall: int, hosts: Sequence[int], stack: ExitStack) -> None:
        self._firewall, self._hosts = firewall, hosts
        command = [*_LOWEST, "taskset", "--cpu-list", str(firewall), sys.executable, "-ISc", _LOOPER]
        with os.fdopen(os.memfd_create("spare"), "r+b") as shared:
            shared.truncate(8)
            self._spare_ns = memoryview(mmap.mmap(shared.fileno(), 8)).cast("q")
            self._looper = subprocess.Popen(command, stdin=shared, start_new_session=True)
        stack.enter_context(self._looper)
        stack.callback(self._looper.kill)
        deadline = time.monotonic() + 0.5  # it starts later only on a core that is really busy
        while not self._spare_ns[0] and time.monotonic() < deadline:
            time.sleep(0.005)

    @contextmanager
    def reading(self) -> Iterator[dict[str, float]]:
        """Percentages over the block: the firewall's `user`, `kernel` and `cpu`, and the `hosts`."""
        load: dict[str, float] = {}
        self._looper.send_signal(signal.SIGCONT)
        try:
            before, spare, start = _ticks(), self._spare_ns[0], time.monotonic_ns()
            yield load
            cpu = max(0, 100 * (1 - (self._spare_ns[0] - spare) / (time.monotonic_ns() - start)))
            after = _ticks()
        finally:
            self._looper.send_signal(signal.SIGSTOP)
        user, kernel = _shares(before[self._firewall], after[self._firewall])
        user = user and cpu * user / (user + kernel)
        hosts = max(sum(_shares(before[core], after[core])) for core in self._hosts)
        load |= {"user": user, "kernel": cpu - user, "cpu": cpu, "hosts": hosts}


def _ticks() -> dict[int, list[int]]:
    rows = map(str.split, Path("/proc/stat").read_text().splitlines()[1:])
    return {int(row[0][3:]): list(map(int, row[1:9])) for row in rows if row[0].startswith("cpu")}


def _shares(before: Sequence[int], after: Sequence[int]) -> tuple[float, float]:
    ticks = [b - a for a, b in zip(before, after, strict=True)]
    user, _looper, system, _idle, _waiting, irq, softirq, _stolen = ticks
    total = sum(ticks) or 1
    return 100 * user / total, 100 * (system + irq + softirq) / total
