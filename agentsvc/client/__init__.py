"""A synchronous, typed client of the HTTP API."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, cast
from urllib.parse import quote

from agentsvc.client.connection import ApiError, Connection, Unreachable
from agentsvc.client.events import Events
from agentsvc.client.shapes import (
    Alert,
    Blocked,
    Claim,
    Deployment,
    Json,
    Options,
    Outcome,
    Reply,
    Unblocked,
)
from agentsvc.errors import ServiceError

__all__ = ["ApiError", "Client", "ServiceError", "Unreachable"]


class _BlockOptions(Claim, Options, total=False):
    pass


class Client:
    """Changes return the service's reply whatever their status, and raise ApiError if they are turned down.

    Each has an Idempotency-Key of its own, so that it is made once however often it has to be sent.
    """

    def __init__(
        self,
        url: str,
        token: str,
        ca_cert: Path | None = None,
        client_cert: Path | None = None,
        retries: int = 5,
    ) -> None:
        self._connection = Connection(url, token, ca_cert, client_cert, retries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    def apply(self, policy: bytes | str | Mapping[str, Any], /, **options: Unpack[Options]) -> Reply:
        """Store and deploy a policy: a mapping, or YAML or JSON text."""
        policy = policy.encode() if isinstance(policy, str) else policy
        body = {"data": policy} if isinstance(policy, bytes) else {"json": dict(policy)}
        return cast(Reply, self._change("POST", "/policies", options, **body))

    def plan(self, policy: bytes | str | Mapping[str, Any], /) -> Reply:
        """What `apply` would send to each device, and at what cost. Nothing is changed."""
        return self.apply(policy, dry_run=True)

    def withdraw(self, name: str, /, **options: Unpack[Options]) -> Reply:
        return cast(Reply, self._change("DELETE", f"/policies/{quote(name, safe='')}", options))

    def roll_back(self, name: str, version: int | None = None, **options: Unpack[Options]) -> Reply:
        path = f"/policies/{quote(name, safe='')}/rollback"
        return cast(Reply, self._change("POST", path, {"version": version, **options}))

    def block(
        self, addresses: str | Sequence[str], claim: Json | None = None, **options: Unpack[_BlockOptions]
    ) -> Blocked:
        """Deny addresses, prefixes or ranges: all of them, or none if one is refused."""
        query: Json = dict(options)
        fields = {key: query.pop(key) for key in Claim.__annotations__ if key in query}
        body = {"addresses": _listed(addresses), **(claim or {}), **fields}
        return cast(Blocked, self._change("POST", "/blocks", query, json=body))

    def unblock(
        self,
        addresses: str | Sequence[str],
        tag: str = "default",
        destination: bool = False,
        **options: Unpack[Options],
    ) -> Unblocked:
        """Lift this token's own blocks."""
        query = {"addresses": _listed(addresses), "tag": tag, "destination": destination, **options}
        return cast(Unblocked, self._change("DELETE", "/blocks", query))

    def alert(
        self,
        alerts: Sequence[Alert],
        *,
        tag: str | None = None,
        targets: Sequence[str] | None = None,
        destination: bool = False,
        complete: bool = False,
        wait: float | None = None,
    ) -> list[Outcome]:
        """For a detector that repeats itself: a repeat costs nothing, and each address is refused alone."""
        body = {"alerts": list(alerts), "destination": destination, "complete": complete}
        return self._alerts("/alerts", {"tag": tag, "targets": targets, "wait": wait}, json=body)

    def forward_suricata(self, records: bytes, /, **options: Any) -> list[Outcome]:
        return self._alerts("/alerts/suricata", options, data=records)

    def wait(self, change: Reply | str, timeout: float = 30) -> Deployment:
        """A reply's deployment, or the one with this id, once it has ended. Raises TimeoutError."""
        if not isinstance(change, str) and not change["deployment"]["id"]:  # a dry run
            return change["deployment"]
        id = change if isinstance(change, str) else str(change["deployment"]["id"])
        deadline, pause = time.monotonic() + timeout, 0.005
        while True:
            deployment = cast(Deployment, self.get(f"/deployments/{quote(id, safe='')}"))
            if deployment["status"] not in ("pending", "rolling_back"):
                return deployment
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"{deployment['policy']} is still {deployment['status']}")
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.25)

    def events(
        self, after: int | None = None, kinds: str | Sequence[str] = (), patience: float = math.inf
    ) -> Events:
        """The log from now, or after that number. A lost connection is tried again for `patience` seconds."""
        return Events(self._connection, after, _listed(kinds), patience)

    def probe(self, device: str) -> Json:
        return self.act_on(device, "probe")

    def act_on(self, device: str, action: str, **options: Any) -> Json:
        """Probe, pause, resume or release a device."""
        return self.call("POST", f"/devices/{quote(device, safe='')}/{action}", options)

    def confirm(self, deployment: str) -> Json:
        return self.call("POST", f"/deployments/{quote(deployment, safe='')}/confirm")

    def put_network(self, name: str, addresses: Sequence[str], **options: Any) -> Json:
        return self.call(
            "PUT", f"/networks/{quote(name, safe='')}", options, json={"addresses": list(addresses)}
        )

    def revoke(self, token: str, withdraw: bool = False) -> Json:
        return self.call("DELETE", f"/tokens/{quote(token, safe='')}", {"withdraw": withdraw})

    def get(self, path: str, **query: Any) -> Json:
        return self.call("GET", path, query)

    def call(self, method: str, path: str, query: Mapping[str, Any] | None = None, **body: Any) -> Json:
        """Any call. If no answer comes, it is sent again only if it is a GET or has an Idempotency-Key."""
        repeatable = method == "GET" or "Idempotency-Key" in (body.get("headers") or ())
        return cast(
            Json, self._connection.read(self._connection.send(method, path, query, repeatable, **body))
        )

    def _change(self, method: str, path: str, options: Mapping[str, Any], **body: Any) -> Json:
        query = dict(options)
        headers = {"Idempotency-Key": query.pop("idempotency_key", None) or os.urandom(16).hex()}
        if "if_match" in query:
            headers["If-Match"] = f'"{query.pop("if_match")}"'
        return self.call(method, path, query, headers=headers, **body)

    def _alerts(self, path: str, query: Json, **body: Any) -> list[Outcome]:
        response = self._connection.send("POST", path, query, repeatable=True, **body)
        return cast(list[Outcome], self._connection.read(response)["outcomes"])


def _listed(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)
