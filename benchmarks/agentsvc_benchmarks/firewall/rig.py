"""A firewall under test with the host that loads it, and the ways of putting rules on it."""

import asyncio
import re
import secrets
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from pydantic_core import to_json

from agentsvc_benchmarks.agents import Api
from agentsvc_benchmarks.deploy import random_hosts, software_of
from agentsvc_benchmarks.firewall.hosts import Host, ProbeHost, finish
from agentsvc_benchmarks.firewall.linear import linear_list
from agentsvc_benchmarks.firewall.runner import Arm
from agentsvc_benchmarks.report.model import Report
from agentsvc_drivers.device import Device, Probes
from agentsvc_drivers.errors import Refused, Unusable
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.errors import invalid

Services = Callable[[Device], AbstractContextManager[Api]]  # gives a service that manages the device

_PATIENCE_SECONDS = 600
_VERSION_OF = {  # httperf has no way to ask that does not also send a request
    "httperf": "dpkg-query -W httperf",
    "apache2": "apache2 -v",
    "vsftpd": "vsftpd -v 0>&1",
}


class Pair(NamedTuple):
    """An address outside, and the iperf3 server that it sends to."""

    source: str
    target: str
    port: int


class Rig(ABC):
    outside: Host
    target: str  # the IPv4 address behind the firewall
    pairs: list[Pair]
    advice = "install what is missing there"

    def __init__(self, name: str, device: Device, services: Services, report: Report) -> None:
        assert device.probes
        self.name, self.device, self.report, self._services = name, device, report, services
        self.probes: Probes = device.probes
        self.is_linux = device.platform.startswith("linux")
        report.setup["Firewall"] = f"{name}: {software_of(device)}"
        report.setup["Traffic"] = "IPv4 only. Throughput is TCP payload, as the receiver counts it"

    @abstractmethod
    def metered(self) -> AbstractContextManager[dict[str, float]]:
        """Percentages over the block: the firewall's `cpu`, and in the lab `user`, `kernel` and `hosts`."""

    def denied(self, count: int) -> list[str]:
        return random_hosts(count, seed=1)

    def check_list(self, arm: str, target: str) -> None:  # noqa: B027
        """Where that is possible, show that packets really meet the list."""

    def most_rules(self, wanted: int) -> int:
        """A router holds a list for each direction."""
        capacity = PLATFORMS[self.device.platform].capacity(self.device)
        return min(wanted, max(1, capacity * 2 // 5)) if capacity else wanted

    def need(self, *programs: str) -> None:
        """Stop before anything is changed unless the probe host has these, and note their versions."""
        if missing := [name for name in programs if not self.outside.run(f"command -v {name}")]:
            raise Unusable(f"the host that sends the load lacks {', '.join(missing)}; {self.advice}")
        said = {name: self.outside.run(_VERSION_OF.get(name, f"{name} --version")) for name in programs}
        found = {name: re.search(r"\d+\.\d[\w.-]*", text) for name, text in said.items()}
        self.report.setup["Tools"] = ", ".join(f"{n} {v[0] if v else '(unknown)'}" for n, v in found.items())

    @contextmanager
    def policy(self, name: str, document: bytes, device: Device | None = None) -> Iterator[dict[str, Any]]:
        """Enforce a policy through the service, and give the device's result."""
        with self._services(device or self.device) as api:
            stored = True
            try:
                deployment = api.apply(document, probe=False, wait=_PATIENCE_SECONDS)["deployment"]
                stored, [result] = deployment["status"] != "failed", deployment["devices"]
                if result["status"] != "enforced":
                    raise Refused(result["error"] or result["status"])
                yield result
            except Exception as error:
                if getattr(error, "status", None) == 422:
                    stored = False
                    raise Refused(str(error)) from None
                raise
            finally:
                if stored:
                    api.withdraw(name, probe=False, wait=60)

    def rules(self, *rules: dict[str, Any], device: Device | None = None) -> AbstractContextManager[object]:
        """With a time to live, in case a service that is not the benchmark's own outlasts it."""
        name = f"bench-firewall-{secrets.token_hex(4)}"
        document = {"name": name, "targets": self.name, "priority": 1000, "ttl": "1h", "rules": rules}
        return self.policy(name, to_json(document), device)

    def list_arm(
        self, name: str, count: int, *, linear: bool, placement: str | None = None, target: str | None = None
    ) -> Arm:
        """Rules that each deny one host, as a linear list or as agentsvc compiles them."""
        device = self.device.model_copy(update={"placement": placement or self.device.placement})
        hosts, address = self.denied(count), target or self.target

        @contextmanager
        def applied() -> Iterator[None]:
            rule = {"action": "deny", "source": hosts}
            with linear_list(device, hosts, address) if linear else self.rules(rule, device=device):
                self.check_list(name, address)
                yield

        return Arm(name, applied)


class OwnRig(Rig):
    """A device of the user's, loaded from its probe host."""

    def __init__(
        self,
        name: str,
        device: Device,
        services: Services,
        report: Report,
        stack: ExitStack,
        sources: Sequence[tuple[str, int]],
    ) -> None:
        super().__init__(name, device, services, report)
        self._loop = stack.enter_context(asyncio.Runner())
        self.outside = stack.enter_context(ProbeHost.open(self._loop, device.probe_host))
        self._cpu = finish(self._loop, PLATFORMS[device.platform].cpu(device))
        stack.callback(lambda: finish(self._loop, self._cpu.close()))
        lookup = f"getent ahostsv4 {shlex.quote(self.probes.target)}"
        said = self.outside.run(f'set -- $({lookup}); ip -4 route get "$1"')
        if not (route := re.match(r"([\d.]+) .*\bsrc ([\d.]+)", said)):
            raise Unusable(f"the probe host has no IPv4 route to {self.probes.target} through another host")
        self.target = route[1]
        first = [(route[2], self.probes.throughput.port)] if self.probes.throughput else []
        self.pairs = [Pair(source, self.target, port) for source, port in (*first, *sources)]
        if len({p.source for p in self.pairs} | {p.port for p in self.pairs}) < 2 * len(self.pairs):
            raise invalid("each needs an address and a port that no other sender has", "--source")
        where = device.probe_host.host if device.probe_host else "this machine"
        report.setup["Test bed"] = (
            f"Your device, between {where} and {self.target}. Its own rules stay in force, in the baseline"
            " too. Its CPU figure covers all its cores"
        )
        if self._cpu.lag:
            needed = self._cpu.lag + self._cpu.interval
            report.remarks.append(
                f"The device's CPU is read only in trials of at least {needed:g} s (--seconds)."
            )

    @contextmanager
    def metered(self) -> Iterator[dict[str, float]]:
        """A router's reading trails, so it counts only after a trial that is long enough to fill it."""
        load: dict[str, float] = {}
        before, start = finish(self._loop, self._cpu.read()), time.monotonic()
        yield load
        if time.monotonic() - start >= self._cpu.lag + self._cpu.interval:
            percent = finish(self._loop, self._cpu.read()).percent_since(before)
            load |= {} if percent is None else {"cpu": percent}
