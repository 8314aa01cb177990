import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from agentsvc.client import ApiError, Client
from agentsvc.retention import Retention
from agentsvc.server import Server
from agentsvc.service import Settings
from agentsvc.store.engines import locate
from agentsvc_benchmarks.lab import DEVICES, Lab
from agentsvc_benchmarks.lab.postgres import Postgres
from agentsvc_benchmarks.router.settings import CHANGEABLE
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.inventory import read_inventory
from tests.router.harness import session
from tests.wire import Wire

ROOT = Path(__file__).parent.parent
TOKEN = "test-token"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
WIPE = "nft flush ruleset; for _ in 1 2 3 4 5; do ipset destroy 2>/dev/null && break; sleep 0.1; done"
LINUX = [device for device in DEVICES if device.platform.startswith("linux")]
ROUTERS = [device for device in DEVICES if device.profile]


class Places(NamedTuple):
    folder: Path
    database: str | None = None
    is_shared: bool = False


def eventually(condition, seconds=60):
    """The first true value of `condition`. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def hosts(count, first=240):
    """Addresses of which no two are neighbours, so that each is an entry."""
    return [f"{first}.{n >> 15}.{n >> 7 & 255}.{n % 128 * 2}" for n in range(count)]


def refusal(call, *arguments, **options):
    """The status and detail of the problem document that the call must end in."""
    with pytest.raises(ApiError) as caught:
        call(*arguments, **options)
    return f"{caught.value.status} {caught.value}"


def cli(*arguments, **options):
    command = [sys.executable, "-m", "agentsvc", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the traffic and fault tests at full length")
    parser.addoption(
        "--store",
        choices=("sqlite", "postgresql", "shared"),
        default="sqlite",
        help="shared: on PostgreSQL, with another instance driving the devices",
    )


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def store_kind(request):
    return request.config.getoption("--store")


@pytest.fixture
def places(request, store_kind, tmp_path):
    """Where a site keeps its files and its store."""
    url = store_kind != "sqlite" and request.getfixturevalue("postgres").new_database()
    return Places(tmp_path, url or None, store_kind == "shared")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def set_forward(monkeypatch):
    """Sets the clock forward by some seconds, so that a test need not race a short ttl or deadline."""
    monkeypatch.setattr("agentsvc.catalog._LONGEST_WAIT_SECONDS", 0.05)

    def move(seconds):
        clock = time.time
        monkeypatch.setattr(time, "time", lambda: clock() + seconds)

    return move


@pytest.fixture
def no_refill(monkeypatch):
    """What an agent has spent of its rate never comes back, however slow the machine is."""
    monkeypatch.setattr("agentsvc.access.keyring.time", SimpleNamespace(monotonic=lambda: 0))


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    for name in [name for name in os.environ if name.startswith("AGENTSVC_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def root():
    if os.geteuid():
        pytest.skip("the lab needs root")


@pytest.fixture(scope="session")
def lab(root):
    with Lab() as lab:
        lab.wires = {device.name: Wire(lab, device) for device in lab.devices}
        yield lab
        for wire in lab.wires.values():
            wire.close()


class Site:
    """A service of its own for one test, on clean lab devices."""

    def __init__(self, lab, devices, places):
        self.lab, self.devices, (self.folder, self.database, self.is_shared) = lab, devices, places
        self.device = devices[0]
        self.name, self.wire = self.device.name, lab.wires[self.device.name]
        self.stack = ExitStack()
        self.api, self.retention = None, Retention()

    def inventory(self, protected=(), file="inventory.yaml", **settings):
        """The lab's inventory with `settings` on every device. It has no probes unless they are True."""
        everything = json.loads(self.lab.inventory.read_text())["devices"]
        devices = {}
        for device in self.devices:
            own = everything[device.name]
            merged = (
                own
                | {"probes": None}
                | settings
                | ({"probes": own["probes"]} if settings.get("probes") is True else {})
            )
            devices[device.name] = {key: value for key, value in merged.items() if value is not None}
        for name in ("key", "known_hosts", *(f"{d.name}.pem" for d in self.devices if d.profile)):
            if not (self.folder / name).exists():
                (self.folder / name).write_bytes(self.lab.inventory.with_name(name).read_bytes())
        path = self.folder / file
        path.write_text(json.dumps({"protected": list(protected), "devices": devices}))
        return path

    def start(self, wait=True, **settings):
        """Start the service, or restart it on the same store."""
        self.stop()
        self.service, self.url = self.serve("driver", self.inventory(**settings))
        if self.is_shared:  # the one that is asked trusts no host key, so it can drive nothing
            eventually(lambda: all(device.reconciler for device in self.service.devices.values()))
            (self.folder / "nobody").touch()
            barred = settings | {"known_hosts": "nobody", "transport": "ssh", "file": "barred.yaml"}
            _, self.url = self.serve("asked", self.inventory(**barred))
        self.api = Client(self.url, TOKEN, retries=0)
        if wait:
            eventually(lambda: all(device["reachable"] for device in self.api.get("/devices")["devices"]))
        return self

    @property
    def store(self):
        return locate(self.database) if self.database else self.folder / "store.db"

    def serve(self, name, inventory):
        settings = Settings(inventory, name, retention=self.retention)
        server = Server(read_inventory(inventory), self.store, TOKEN, Scope(), settings)
        return server.service, self.stack.enter_context(server.in_background())

    def stop(self):
        self.stack.close()

    def enforce(self, *rules, name="test", **fields):
        """Post a policy, and return the first device's result."""
        reply = (self.api or self.start().api).apply({"name": name, "rules": list(rules), **fields}, wait=60)
        assert reply["deployment"]["status"] == "enforced", reply
        return reply["deployment"]["devices"][0]

    def withdraw(self, name="test"):
        reply = self.api.withdraw(name)
        assert reply["deployment"]["status"] == "enforced", reply
        return reply["deployment"]["devices"][0]

    def token(self, name="ids", role="agent", **limits):
        new = {"name": name, "role": role} | ({"limits": limits} if limits else {})
        return self.api.call("POST", "/tokens", json=new)["token"]

    def client(self, name, role="agent", retries=0, **limits):
        """A client with a new token."""
        return Client(self.url, self.token(name, role, **limits), retries=retries)

    def events(self, kind):
        return self.api.get("/audit", kind=kind)["entries"]

    def status_of(self, reply):
        return self.api.get(f"/deployments/{reply['deployment']['id']}")["status"]

    def results_of(self, reply):
        return self.api.get(f"/deployments/{reply['deployment']['id']}")["devices"]

    def state(self):
        return self.api.get(f"/devices/{self.name}")

    def run(self, script, node=None):
        return self.lab.sandbox.run(node or self.name, script)

    def edit_set(self, verb, host):
        """As somebody else, add to or delete from the set of blocked hosts."""
        if self.device.platform == "linux_nftables":
            self.run(
                f"nft {verb} element ip agentsvc $(nft list sets ip | awk '/set /{{print $2}}') {{ {host} }}"
            )
        else:
            self.run(f"ipset {verb[:3]} $(ipset list -name | grep _4) {host}")

    @contextmanager
    def console(self, name=None):
        """Somebody else's login to the router, which no list can cut off."""
        with ExitStack() as stack:
            with self.lab.entered(name or self.name):
                console = stack.enter_context(session(SimpleNamespace(host="127.0.0.1", telnet_port=23)))
            yield console

    def ios(self, command):
        with self.console() as console:
            return console.run(command)

    def configure(self, *lines):
        with self.console() as console:
            console.configure(*lines)

    def misbehave(self, **settings):
        for name, value in settings.items():
            assert self.ios(f"emulator set {name} {value}") == ""

    def reset_router(self, name):
        with self.console(name) as console:
            for setting in set(CHANGEABLE) - {"cpu_interval_seconds"}:
                console.run(f"emulator set {setting}")
            console.run("configure confirm")
            lines = console.run("show running-config").splitlines()
            kept = r"interface |(?= ip access-group| ipv6 traffic-filter|ip(v6)? access-list )"
            undo = [
                line if line.startswith("interface") else f"no {line}"
                for line in lines
                if re.match(kept, line)
            ]
            console.configure(*undo, "archive", "path flash:archive")
            console.run("write memory")

    def cli(self, *arguments):
        return cli(*arguments, env=os.environ | {"AGENTSVC_URL": self.url, "AGENTSVC_TOKEN": TOKEN})


def open_site(lab, devices, places):
    site = Site(lab, devices, places)
    with lab.entered():
        try:
            yield site
        finally:
            site.stop()
            for device in devices:
                site.reset_router(device.name) if device.profile else lab.sandbox.run(device.name, WIPE)


@pytest.fixture(params=LINUX, ids=lambda device: device.platform)
def linux(request, lab, places):
    """Each Linux platform in turn."""
    yield from open_site(lab, [request.param], places)


@pytest.fixture(params=DEVICES, ids=lambda device: device.name)
def site(request, lab, places):
    """Each platform in turn."""
    yield from open_site(lab, [request.param], places)


@pytest.fixture(params=ROUTERS, ids=lambda device: device.profile)
def router(request, lab, places):
    """Each IOS profile in turn."""
    yield from open_site(lab, [request.param], places)


@pytest.fixture
def xe(lab, places):
    yield from open_site(lab, ROUTERS[1:], places)


@pytest.fixture
def nft(lab, places):
    """One device, for what does not depend on the platform."""
    yield from open_site(lab, LINUX[:1], places)


@pytest.fixture
def everything(lab, places):
    yield from open_site(lab, DEVICES, places)


@pytest.fixture
def fleet(lab, places):
    """Both Linux devices under one service."""
    yield from open_site(lab, LINUX, places)
