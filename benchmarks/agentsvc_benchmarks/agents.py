"""The ways of deploying a list of denied hosts that `bench-deploy` times."""

import secrets
from collections.abc import Sequence
from typing import Any, Protocol

from pydantic_core import to_json

from agentsvc_drivers.errors import Refused
from agentsvc_drivers.transports.stream import Traffic


class Agent(Protocol):
    name: str
    rounds: int

    def prepare(self, hosts: Sequence[str]) -> None:
        """Log in and write the input. Not timed."""

    def deploy(self) -> Traffic:
        """Timed. Raises DeviceError if the device refuses."""

    def verify(self) -> bool: ...

    def clear(self) -> None:
        """Take the list away again. Not timed, and also called after a failure."""


class Api(Protocol):
    """The service, as its client offers it."""

    def apply(self, policy: bytes, /, **options: Any) -> dict[str, Any]: ...

    def withdraw(self, name: str, /, **options: Any) -> dict[str, Any]: ...

    def probe(self, device: str, /) -> dict[str, Any]: ...


class Agentsvc:
    """From the POST to the `enforced` reply: parsed, synced to disk, deployed and read back."""

    name = "agentsvc"

    def __init__(self, api: Api, device: str, rounds: int, shared: bool) -> None:
        """On a `shared` service there is no final permit, which would override the policies below it."""
        self._api, self._device, self.rounds, self._shared = api, device, rounds, shared
        self._policy = f"bench-deploy-{secrets.token_hex(4)}"
        self._body = b""
        self._posted = self._enforced = False

    def prepare(self, hosts: Sequence[str]) -> None:
        rules = [{"action": "deny", "source": host} for host in hosts]
        rules += [] if self._shared else [{"action": "permit", "source": "any"}]
        self._body = to_json({"name": self._policy, "targets": self._device, "ttl": "1h", "rules": rules})

    def deploy(self) -> Traffic:
        self._posted = True
        [result] = self._api.apply(self._body, probe=False, wait=3600)["deployment"]["devices"]
        self._enforced = result["status"] == "enforced"
        self._posted = result["status"] != "failed"  # or else it has been rolled back
        if not self._enforced:
            raise Refused(result["error"] or result["status"])
        return Traffic(**result["bytes"])

    def verify(self) -> bool:
        return self._enforced

    def clear(self) -> None:
        if self._posted:
            self._posted = False
            self._api.withdraw(self._policy, probe=False, wait=600 if self._enforced else 5)
