"""Building the lab: its logins, servers and inventory."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from agentsvc_benchmarks.lab import routers, topology
from agentsvc_benchmarks.lab.sandbox import PATH, LabError, Sandbox
from agentsvc_benchmarks.lab.topology import DEVICES, PROBE_HOST, LabDevice

PROGRAMS = {  # each with its Debian package
    "ip": "iproute2",
    "nft": "nftables",
    "iptables-restore": "iptables",
    "ipset": "ipset",
    "sshd": "openssh-server",
    "ssh-keygen": "openssh-client",
    "iperf3": "iperf3",
    "unshare": "util-linux",
}
_HOME = "/run/lab"
_PASSWORD_HASH = (
    "$6$lab$8Didkn.UcNG/jLg7V7QIVX8TXEUMaHiIjiDSTr0wAgIU0I3PLx3iJU9IWSsHB2a53VxKmQZAq1Hyy09qF/fXn1"  # "lab"
)
_FILES = {
    "passwd": (
        f"root:x:0:0::{_HOME}:/bin/bash\nlab:x:64999:65534::{_HOME}:/bin/bash\n"
        "sshd:x:64998:65534::/run/sshd:/usr/sbin/nologin\nnobody:x:65534:65534::/:/usr/sbin/nologin\n"
    ),
    "shadow": f"root:*:1::::::\nlab:{_PASSWORD_HASH}:1::::::\n",
    "sudoers": "Defaults !fqdn\nroot ALL=(ALL) ALL\nlab ALL=(root) NOPASSWD: ALL\n",
    "sshd_config": (
        f"HostKey {_HOME}/host_key\nAuthorizedKeysFile {_HOME}/key.pub\nStrictModes no\nPidFile none\n"
        "PrintMotd no\nPrintLastLog no\nMaxStartups 200\n"
    ),
    "www/index.html": "agentsvc lab\n",
    "inetd.py": (
        "import socket, subprocess, sys\n"
        "listener = socket.create_server(('', 23))\n"
        "while connection := listener.accept()[0]:\n"
        "    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)\n"
        "    subprocess.Popen(sys.argv[1:], stdin=connection, stdout=connection, stderr=connection)\n"
        "    connection.close()\n"
    ),
    "web.py": (
        "import http.server as web, socket, socketserver\n"
        "class Server(socketserver.ThreadingTCPServer):\n"
        "    address_family, request_queue_size = socket.AF_INET6, 1024\n"
        "Server(('::', 80), web.SimpleHTTPRequestHandler).serve_forever()\n"
    ),
}


class Lab:
    """Root and `lab` log in to the Linux devices with a key. `lab` also has the password `lab`, and sudo."""

    sandbox: Sandbox
    shortfall = None

    def __init__(
        self, devices: Sequence[LabDevice] = DEVICES, link_bits: int | None = None, label: str = ""
    ) -> None:
        """Only a lab with a label can be found by `lab exec`."""
        self.devices, self._link_bits, self._label = devices, link_bits, label
        self._stack = ExitStack()

    @property
    def inventory(self) -> Path:
        return self.sandbox.path(f"{_HOME}/inventory.yaml")

    def entered(self, node: str = "service") -> AbstractContextManager[None]:
        return self.sandbox.entered(node)

    def describe(self) -> list[str]:
        paths = (
            f"  outside {d.address('outside')} -- {d.name} ({d.platform}{', emulated' * bool(d.profile)})"
            f" -- inside {d.address('inside')}"
            for d in self.devices
        )
        return ["The lab's paths:", *paths, f"Its inventory is {self.inventory}"]

    def __enter__(self) -> Self:
        needs = ["root"] if os.geteuid() else []
        if missing := {package for name, package in PROGRAMS.items() if not shutil.which(name, path=PATH)}:
            needs.append(f"the packages {' '.join(sorted(missing))}")
        if needs:
            raise LabError(f"the full lab needs {' and '.join(needs)}")
        with ExitStack() as stack:
            self.sandbox = stack.enter_context(Sandbox.create(self._label))
            self._write_files()
            self.sandbox.run(None, "\n".join(topology.network_script(self.devices, self._link_bits)))
            waits = [stack.enter_context(self._starting_router(d)) for d in self.devices if d.profile]
            self._start_servers()
            for ready in waits:
                ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def changes_for(self, device: LabDevice, transport: str) -> dict[str, Any]:
        """What to change in the device's inventory entry, to reach it another way. None removes a key."""
        if device.profile:
            return {"transport": transport, "save": transport == "napalm"}
        if transport == "telnet":
            if not shutil.which("telnetd", path=PATH):
                raise LabError(
                    "the lab's Linux devices take Telnet only with telnetd, from inetutils-telnetd"
                )
            return {
                "transport": transport,
                "username": "lab",
                "password": "lab",
                "ssh_key": None,
                "sudo": True,
            }
        return {"transport": transport} | ({"host": None, "probes": None} if transport == "local" else {})

    def _starting_router(self, device: LabDevice) -> AbstractContextManager[Callable[[], object]]:
        return routers.starting(
            device,
            partial(self.sandbox.command, device.name),
            host="0.0.0.0",
            telnet_port=23,
            ssh_port=22,
            http_port=80,
            https_port=443,
            host_key=f"{_HOME}/host_key",
            cert_file=f"{_HOME}/{device.name}.pem",
            interfaces=routers.INTERFACES,
        )

    def _write_files(self) -> None:
        inventory = {"devices": {device.name: self._settings(device) for device in self.devices}}
        for name, text in (_FILES | {"inventory.yaml": json.dumps(inventory, indent=2)}).items():
            path = self.sandbox.path(f"{_HOME}/{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        self.sandbox.run(
            None,
            f"""cd {_HOME}; mkdir -m 755 /run/sshd; chmod -R a+rX .; chmod 440 sudoers
            for key in key host_key; do ssh-keygen -q -t ed25519 -N '' -C lab -f $key; done
            chmod 644 key.pub
            for host in {PROBE_HOST} {" ".join(d.management for d in self.devices)}; do
                echo "$host $(cat host_key.pub)"
            done >known_hosts
            for file in passwd shadow sudoers; do
                [ ! -e /etc/$file ] || mount --bind $file /etc/$file
            done""",
        )

    def _start_servers(self) -> None:
        for node in ("outside", *(device.name for device in self.devices if not device.profile)):
            self.sandbox.run(node, f"{shutil.which('sshd', path=PATH)} -f {_HOME}/sshd_config")
        quietly = "</dev/null >/dev/null 2>&1 &"
        python = os.path.realpath(sys.executable)
        self.sandbox.run(
            "inside",
            f"cd {_HOME}/www; setsid iperf3 --server {quietly} setsid '{python}' -I ../web.py {quietly}",
        )
        for device in self.devices:
            if not device.profile and (telnetd := shutil.which("telnetd", path=PATH)):
                self.sandbox.run(device.name, f"setsid '{python}' -I {_HOME}/inetd.py '{telnetd}' {quietly}")
        deadline = time.monotonic() + 10
        with self.entered("inside"):
            while not (is_listening(80) and is_listening(5201)):
                if time.monotonic() > deadline:
                    raise LabError("the lab's web and iperf3 servers did not start")
                time.sleep(0.01)

    @staticmethod
    def _settings(device: LabDevice) -> dict[str, Any]:
        login = {"username": "root", "ssh_key": "key", "known_hosts": "known_hosts"}
        router = routers.SETTINGS | {"known_hosts": "known_hosts", "certificate": f"{device.name}.pem"}
        return {
            "platform": device.platform,
            "transport": device.transport,
            "host": device.management,
            **(
                router
                if device.profile
                else login | {"interfaces": {"outside": ["outside"], "inside": ["inside"]}}
            ),
            "groups": ["lab"],
            "probes": {
                "target": device.address("inside"),
                "latency": {"port": 80},
                "throughput": {"port": 5201, "seconds": 1},
                "via": {"host": PROBE_HOST, **login},
            },
        }


def is_listening(port: int) -> bool:
    """Without connecting, which iperf3 would take for the start of a test."""
    tables = (Path("/proc/thread-self/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = "".join(tables).splitlines()
    return any(row.split()[1].endswith(f":{port:04X}") and row.split()[3] == "0A" for row in rows)
