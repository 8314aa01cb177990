"""The lab for one case, and agentsvc in it as a process of its own, with default settings."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from agentsvc_benchmarks.lab import Lab
from agentsvc_benchmarks.lab.topology import LabDevice
from agentsvc_drivers.device import Device
from agentsvc_drivers.inventory import read_inventory
from peers.trial import Trial, expect

AGENTSVC = str(Path(sys.executable).with_name("agentsvc"))
OURS, SECOND, THEIRS = "ours", "second", "theirs"  # no tool meets another's rules
WAIT = "?wait=180"


class Answer(NamedTuple):
    seconds: float
    body: dict[str, Any]

    @property
    def device(self) -> dict[str, Any]:
        return dict(self.body["deployment"]["devices"][0])

    def named(self, name: str) -> dict[str, float]:
        """As samples: the client's time, and the service's own account of it."""
        phases = (self.device["timing_ms"] or {}).items()
        return {name: self.seconds} | {f"{name}: {phase}": ms for phase, ms in phases if ms is not None}


def denying(name: str, addresses: Sequence[str], each: bool = False, target: str = OURS) -> dict[str, Any]:
    sources: Sequence[object] = addresses if each else [addresses]
    return {"name": name, "targets": [target], "rules": [{"action": "deny", "source": s} for s in sources]}


class Client:
    """One connection, which is open before the clock starts."""

    def __init__(self, service: "Service") -> None:
        self._connection, self._used = HTTPConnection(urlsplit(service.url).netloc, timeout=200), 0.0
        self._headers = {"Authorization": f"Bearer {service.token}", "Content-Type": "application/json"}

    def call(self, method: str, path: str, document: object = None) -> Answer:
        body = document if isinstance(document, bytes | None) else json.dumps(document).encode()
        if time.monotonic() > self._used + 2:  # the service closes an idle one
            self._connection.close()
            self._connection.connect()
        started = time.perf_counter()
        self._connection.request(method, path, body, self._headers)
        response = self._connection.getresponse()
        text = response.read()
        seconds, self._used = time.perf_counter() - started, time.monotonic()
        expect(response.status == 200, f"{method} {path} answered {response.status}: {text[:500].decode()}")
        return Answer(seconds, json.loads(text))

    def apply(self, policy: dict[str, Any] | bytes) -> Answer:
        answer = self.call("POST", f"/policies{WAIT}", policy)
        expect(answer.body["deployment"]["status"] == "enforced", "a policy was not enforced")
        return answer

    def withdraw(self, name: str) -> Answer:
        return self.call("DELETE", f"/policies/{name}{WAIT}")


class Service(NamedTuple):
    url: str
    token: str
    pid: int

    def peak_megabytes(self) -> float:
        """The most that it, and each process that it has running, has held in memory, summed."""
        pids, kilobytes = [self.pid], 0
        for pid in pids:
            process = Path("/proc", str(pid))
            kilobytes += sum(map(int, re.findall(r"VmHWM:\s+(\d+)", (process / "status").read_text())))
            pids += (
                int(child) for path in process.glob("task/*/children") for child in path.read_text().split()
            )
        return kilobytes * 1024 / 1e6


class Rig:
    def __init__(self, lab: Lab, folder: Path, stack: ExitStack) -> None:
        self.lab, self.folder, self.stack = lab, folder, stack
        self.settings: dict[str, dict[str, Any]] = json.loads(lab.inventory.read_text())["devices"]
        for settings in self.settings.values():
            del settings["probes"]
            for key in settings.keys() & {"ssh_key", "known_hosts", "certificate"}:
                settings[key] = str(lab.inventory.with_name(settings[key]))

    def device(self, name: str) -> Device:
        return read_inventory(self._inventory([name])).devices[name]

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """A process that ends with the rig."""
        process = self.stack.enter_context(subprocess.Popen(command, **options))
        self.stack.callback(process.kill)
        return process

    def serve(self, *names: str, options: Sequence[str] = ()) -> Service:
        """A new service for these devices, once it has connected to them."""
        inventory, token = self._inventory(names), secrets.token_hex()
        log = inventory.with_name("log")
        environment = {key: value for key, value in os.environ.items() if not key.startswith("AGENTSVC_")}
        process = self.start(
            [
                AGENTSVC,
                "serve",
                f"--inventory={inventory}",
                f"--state={inventory.parent}",
                "--port=0",
                "--json",
                *options,
            ],
            env=environment | {"AGENTSVC_ADMIN_TOKEN": token},
            stdout=subprocess.PIPE,
            stderr=self.stack.enter_context(log.open("w")),
        )
        assert process.stdout
        expect(started := process.stdout.readline(), f"the service did not start: {log.read_text()}")
        service = Service(json.loads(started)["url"], token, process.pid)
        client, deadline = Client(service), time.monotonic() + 20 + len(names) / 2
        while not all(each["reachable"] for each in client.call("GET", "/devices").body["devices"]):
            expect(time.monotonic() < deadline, f"the service did not connect: {log.read_text()[-2000:]}")
            time.sleep(0.02 + len(names) / 400)
        return service

    def _inventory(self, names: Sequence[str]) -> Path:
        path = Path(mkdtemp(dir=self.folder), "inventory.yaml")
        path.write_text(json.dumps({"devices": {name: self.settings[name] for name in names}}))
        return path


@contextmanager
def rig_for(trial: Trial, *names: str) -> Iterator[Rig]:
    """A lab with these devices. Until it ends, this thread is on its `service` host."""
    devices = [
        LabDevice(name, trial.platform, number, "ssh", "iosxe17" if trial.platform == "cisco_ios" else None)
        for number, name in enumerate(names, 1)
    ]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=trial.folder)))
        lab = stack.enter_context(Lab(devices))
        stack.enter_context(lab.entered())
        yield Rig(lab, folder, stack)
