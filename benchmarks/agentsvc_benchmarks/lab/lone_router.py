"""The lab for those who cannot make namespaces: one emulated router on loopback, which filters nothing."""

import json
import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, Self

from agentsvc_benchmarks.lab import routers
from agentsvc_benchmarks.lab.topology import LabDevice


class LoneRouter:
    inventory: Path

    def __init__(self, device: LabDevice, reason: str) -> None:
        self.devices = (device,)
        self.shortfall = f"only the emulated router runs, on loopback, and no packets cross it: {reason}"
        self._stack = ExitStack()
        self._ready: dict[str, Any] = {}

    def entered(self, node: str = "service") -> AbstractContextManager[None]:
        return nullcontext()

    def describe(self) -> list[str]:
        return [f"Of the lab, {self.shortfall}", f"Its inventory is {self.inventory}"]

    def changes_for(self, device: LabDevice, transport: str) -> dict[str, Any]:
        port = self._ready.get(f"{transport}_port", self._ready["ssh_port"])
        return {"transport": transport, "port": port, "save": transport == "napalm"}

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            [device], certificate = self.devices, self._file("")
            starting = routers.starting(device, https_port=0, cert_file=str(certificate))
            self._ready = ready = self._stack.enter_context(starting)()
            known_hosts = self._file(f"[{ready['host']}]:{ready['ssh_port']} {ready['ssh_public_key']}\n")
            settings = {
                "platform": device.platform,
                "host": ready["host"],
                "groups": ["lab"],
                **routers.SETTINGS,
            }
            settings |= {"known_hosts": str(known_hosts), "certificate": str(certificate)}
            settings |= self.changes_for(device, device.transport)
            self.inventory = self._file(json.dumps({"devices": {device.name: settings}}, indent=2))
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _file(self, text: str) -> Path:
        """A file in memory, so that nothing can be left behind."""
        descriptor = os.memfd_create("agentsvc-lab")
        self._stack.callback(os.close, descriptor)
        os.write(descriptor, text.encode())
        return Path("/proc", str(os.getpid()), "fd", str(descriptor))
