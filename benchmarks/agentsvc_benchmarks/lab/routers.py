"""Starting the emulated router, and describing it to the inventory."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentsvc_benchmarks.lab.sandbox import LabError
from agentsvc_benchmarks.lab.topology import LabDevice
from agentsvc_benchmarks.router import Settings

INTERFACES = {"GigabitEthernet0/0": "outside", "GigabitEthernet0/1": "inside", "GigabitEthernet0/2": "mgmt"}
_CPU_SECONDS = 0.02  # a real router's 5 s would be longer than most deployments here

SETTINGS = {
    "username": "lab",
    "password": "lab",
    "enable_password": "lab",
    "interfaces": {"outside": ["GigabitEthernet0/0"], "inside": ["GigabitEthernet0/1"]},
    "capacity": 1_000_000,  # it has no TCAM
    "cpu_seconds": _CPU_SECONDS,
}


@contextmanager
def starting(
    device: LabDevice, wrap: Callable[[list[str]], list[str]] = list, **settings: Any
) -> Iterator[Callable[[], dict[str, Any]]]:
    """Start a router, and give a function that waits for its ports. It ends when its input closes."""
    assert device.profile
    own = Settings(
        profile=device.profile, hostname=device.name, cpu_interval_seconds=_CPU_SECONDS, **settings
    )
    command = wrap([sys.executable, "-m", "agentsvc_benchmarks.router", own.to_json()])
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as process:

        def ready() -> dict[str, Any]:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise LabError(f"the router {device.name} did not start")
            return dict(json.loads(line))

        yield ready
