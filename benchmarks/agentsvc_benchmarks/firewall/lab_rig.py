"""One path of the lab as a test bed, with a core for the firewall alone.

A packet that crosses a virtual link is normally filtered on its sender's core, so that a slow firewall would
look like a slow sender. Steering each node's packets to its own cores (RPS) keeps the two apart.
"""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from agentsvc_benchmarks.deploy import random_hosts
from agentsvc_benchmarks.firewall.cores import Meter
from agentsvc_benchmarks.firewall.hosts import Node
from agentsvc_benchmarks.firewall.rig import Pair, Rig, Services
from agentsvc_benchmarks.lab import DEVICES, Lab
from agentsvc_benchmarks.lab.lab import is_listening
from agentsvc_benchmarks.lab.sandbox import LabError
from agentsvc_benchmarks.lab.topology import Side, shaper
from agentsvc_benchmarks.report.model import Report
from agentsvc_drivers.errors import one_line
from agentsvc_drivers.inventory import read_inventory

PLATFORMS = {device.platform: device for device in DEVICES if not device.profile}
BAD_HOST, INTRUDER = 66, 77  # further addresses of the outside host
_DISTURBED_PERCENT = 30
_HOSTS = (2, 3, 4, 5)
_SIDES: tuple[Side, ...] = ("outside", "inside")


class LabRig(Rig):
    advice = "`scripts/run bench-firewall` installs what is missing"
    outside: Node

    def __init__(self, platform: str, services: Services, report: Report, stack: ExitStack) -> None:
        self.path, self._stack, self._checked = PLATFORMS[platform], stack, set[str]()
        cores = sorted(os.sched_getaffinity(0))
        self._core, self._host_cores = cores[-1], cores[:-1] or cores
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, self._host_cores)  # the lab's processes inherit it
        if (niceness := os.nice(0)) > 0:  # or else the meter would take the servers for its looper
            os.nice(-niceness)
        self._lab = lab = stack.enter_context(Lab([self.path]))
        stack.enter_context(lab.entered())
        super().__init__(
            self.path.name, read_inventory(lab.inventory).devices[self.path.name], services, report
        )
        self.outside, self.inside, self.firewall = (Node(lab.sandbox, n) for n in (*_SIDES, self.name))
        self.target, self.port = self.path.address("inside"), f"path{self.path.number}"
        self.pairs = [
            Pair(self.address("outside", host), self.address("inside", host), 5199 + host) for host in _HOSTS
        ]
        self.file("").mkdir()
        self._link_bits: int | None = None
        self._ports = [*((side, self.port) for side in _SIDES), *((self.name, side) for side in _SIDES)]
        for node, port in self._ports:
            mask = _mask([self._core] if node == self.name else self._host_cores)
            lab.sandbox.run(node, f"echo {mask} >/sys/class/net/{port}/queues/rx-0/rps_cpus")
        for side, hosts in zip(_SIDES, ((*_HOSTS[1:], BAD_HOST, INTRUDER), _HOSTS[1:]), strict=True):
            adding = (f"ip address add {self.address(side, host)}/24 dev {self.port}" for host in hosts)
            lab.sandbox.run(side, "\n".join(adding))
        report.setup["Test bed"] = (
            "Network namespaces on this machine: outside host, firewall, inside host, joined by veth with MTU"
            f" 1,500 and offloads on, and no NAT. The firewall has core {self._core}, which its CPU figure"
            f" covers, and the hosts have core {', '.join(map(str, self._host_cores))}"
        )
        report.setup["TCP"] = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().strip()
        self._meter = Meter(self._core, self._host_cores, stack)
        with self.metered() as idle:
            time.sleep(0.2)
        if max(idle["cpu"], idle["hosts"]) > _DISTURBED_PERCENT:
            report.remarks.append(
                "Other programs were busy on this machine, and will have marred the figures."
            )
        if len(cores) == 1:
            report.remarks.append("With one core, the firewall's load cannot be told from the generator's.")

    def address(self, side: Side, host: int) -> str:
        return self.path.address(side, host=host)

    def file(self, name: str) -> Path:
        """Where this process reaches a file that the nodes have in their `folder`."""
        return self._lab.sandbox.path(f"{Node.folder}/{name}")

    def shape(self, bits: int | None) -> None:
        """Both of the firewall's links, in both directions."""
        if bits != self._link_bits:
            verb, queue = ("replace", shaper(bits)) if bits else ("delete", "")
            lines = (f"tc -n {node} qdisc {verb} dev {port} root {queue}" for node, port in self._ports)
            self._lab.sandbox.run(None, "\n".join(lines))
            self._link_bits = bits

    def denied(self, count: int) -> list[str]:
        return [*random_hosts(count - 1, seed=1), self.address("outside", BAD_HOST)]

    def check_list(self, arm: str, target: str) -> None:
        if arm not in self._checked:
            self._checked.add(arm)
            other, listed = (
                " 1 received"
                in self.outside.run(f"ping -c 1 -W {wait} -I {self.address('outside', host)} {target}")
                for host, wait in ((_HOSTS[0], 2), (BAD_HOST, 0.1))
            )
            self.report.check(
                f"The last rule drops its host, and another passes ({arm})", other and not listed
            )

    def metered(self) -> AbstractContextManager[dict[str, float]]:
        return self._meter.reading()

    def await_idle(self, program: str) -> None:
        """Let a server work off what an overload has left it, for five seconds at most."""
        before = None
        for _ in range(125):
            spent = [text.split()[13:15] for text in self._process_files(program, "stat")]
            if spent == before:
                break
            before = spent
            time.sleep(0.04)

    def memory_of(self, program: str) -> float:
        """In MB, with shared pages counted once."""
        sizes = re.findall(r"\nPss: +(\d+)", "".join(self._process_files(program, "smaps_rollup")))
        return sum(map(int, sizes)) * 1024 / 1e6

    def _process_files(self, program: str, name: str) -> Iterator[str]:
        for process in self._lab.sandbox.path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (process / "comm").read_text().strip() == program:
                    yield (process / name).read_text()

    @contextmanager
    def serving(self, node: Node, port: int, *command: str) -> Iterator[None]:
        """Run a server inside the lab, until the block ends."""
        pinned = ["taskset", "--cpu-list", str(self._core)] if node is self.firewall else []
        log = self.file(f"{node.name}-{port}.log")
        with log.open("w") as output:
            server = subprocess.Popen(
                self._lab.sandbox.command(node.name, [*pinned, "env", f"TMPDIR={Node.folder}", *command]),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            if not self._await_port(node, port, server):
                raise LabError(f"{command[0]} did not start in the lab: {one_line(log.read_text())}")
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()
            self._await_port(node, port, None)

    def keep(self, server: AbstractContextManager[None]) -> None:
        """For as long as the lab lasts."""
        self._stack.enter_context(server)

    def _await_port(self, node: Node, port: int, server: subprocess.Popen[bytes] | None) -> bool:
        """Wait until the server listens, or with no server until the port is free."""
        deadline = time.monotonic() + 20
        with self._lab.entered(node.name):
            while is_listening(port) != bool(server):
                if time.monotonic() > deadline or (server and server.poll() is not None):
                    return False
                time.sleep(0.005)
        return True


def _mask(cores: Sequence[int]) -> str:
    """As the kernel writes a set of cores: hexadecimal, in groups of 32 bits."""
    bits = sum(1 << core for core in cores)
    return ",".join(f"{bits >> shift & 0xFFFFFFFF:x}" for shift in range(max(cores) // 32 * 32, -1, -32))
