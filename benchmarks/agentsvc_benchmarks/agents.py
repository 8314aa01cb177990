"""The ways of deploying a list of denied hosts that `bench-deploy` times."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import Any, Protocol

from pydantic_core import to_json

from agentsvc_benchmarks import linux_baseline, router_baselines
from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.transports.stream import Traffic


class Agent(Protocol):
    name: str
    rounds: int

    async def prepare(self, hosts: Sequence[str]) -> None:
        """Log in and write the input. Not timed."""

    async def deploy(self) -> Traffic | None:
        """Timed. Raises DeviceError if the device refuses."""

    async def verify(self) -> bool: ...

    async def clear(self) -> None:
        """Take the list away again. Not timed, and also called after a failure."""


def baseline(device: Device, bind: bool) -> Agent | None:
    """The other agent that uses this device's transport, if there is one."""
    if device.platform == "cisco_ios":
        kind = router_baselines.BY_TRANSPORT.get(device.transport)
        return kind(device, bind) if kind else None
    return linux_baseline.Netmiko(device, bind) if device.transport == "ssh" else None


class Api(Protocol):
    """The service, as its client offers it."""

    def apply(self, policy: bytes, /, *, probe: bool, wait: float = ...) -> Any: ...

    def withdraw(self, name: str, /, *, probe: bool, wait: float) -> Any: ...

    def get(self, path: str, /) -> dict[str, Any]: ...


class Agentsvc:
    """From the POST to the `enforced` reply: parsed, synced to disk, deployed and read back."""

    name = "agentsvc"

    def __init__(self, api: Api, device: str, rounds: int, shared: bool) -> None:
        """On a `shared` service there is no final permit, which would override the policies below it."""
        self._api, self._device, self.rounds, self._shared = api, device, rounds, shared
        self._policy = f"bench-deploy-{secrets.token_hex(4)}"
        self._body = b""
        self._posted = self._enforced = False

    async def prepare(self, hosts: Sequence[str]) -> None:
        rules = [{"action": "deny", "source": host} for host in hosts]
        rules += [] if self._shared else [{"action": "permit", "source": "any"}]
        self._body = to_json({"name": self._policy, "targets": self._device, "ttl": "1h", "rules": rules})

    async def deploy(self) -> Traffic | None:
        self._posted = True
        reply = await asyncio.to_thread(self._api.apply, self._body, probe=False)
        [result] = reply["deployment"]["devices"]
        while result["status"] == "pending" and not result["error"]:  # a slow device, not a lost one
            await asyncio.sleep(0.1)
            [result] = (await asyncio.to_thread(self._api.get, f"/deployments/{reply['deployment']['id']}"))[
                "devices"
            ]
        self._enforced = result["status"] == "enforced"
        self._posted = reply["deployment"]["status"] != "failed"  # or else it has been rolled back
        if not self._enforced:
            raise Refused(result["error"] or result["status"])
        return Traffic(**result["bytes"]) if result["bytes"] else None

    async def verify(self) -> bool:
        return self._enforced

    async def clear(self) -> None:
        if self._posted:
            self._posted = False
            await asyncio.to_thread(
                self._api.withdraw, self._policy, probe=False, wait=600 if self._enforced else 5
            )
