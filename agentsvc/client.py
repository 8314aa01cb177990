"""A synchronous client of the HTTP API."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from agentsvc.errors import ServiceError

_GRACE_SECONDS = 120  # beyond `wait`: the service must also read, check and store a request

Json = dict[str, Any]


class ApiError(ServiceError):
    """The service turned a request down, and nothing was changed."""

    def __init__(self, problem: Json) -> None:
        super().__init__(problem["detail"])
        self.status: int = problem["status"]
        self.problem = problem


class Client:
    """Changes return the service's reply whatever their status. `options` are the API's query parameters."""

    def __init__(
        self, url: str, token: str, ca_cert: Path | None = None, client_cert: Path | None = None
    ) -> None:
        self._url = url.rstrip("/")
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {token}"
        self._session.cert = str(client_cert) if client_cert else None
        self._verify = str(ca_cert) if ca_cert else True
        self._session.trust_env = url.startswith("https:")  # never show the token to a proxy in clear

    def apply(self, policy: bytes | Json, /, **options: Any) -> Json:
        body = {"data": policy} if isinstance(policy, bytes) else {"json": policy}
        return self.call("POST", "/policies", options, **body)

    def withdraw(self, name: str, /, **options: Any) -> Json:
        return self.call("DELETE", f"/policies/{quote(name, safe='')}", options)

    def roll_back(self, name: str, **options: Any) -> Json:
        return self.call("POST", f"/policies/{quote(name, safe='')}/rollback", options)

    def block(self, addresses: Sequence[str], claim: Json | None = None, **options: Any) -> Json:
        return self.call("POST", "/blocks", options, json={"addresses": list(addresses), **(claim or {})})

    def unblock(self, addresses: Sequence[str], **options: Any) -> Json:
        return self.call("DELETE", "/blocks", {"addresses": list(addresses), **options})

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
        timeout = (10, float((query or {}).get("wait") or 30) + _GRACE_SECONDS)
        try:
            response = self._session.request(
                method, self._url + path, params=query, timeout=timeout, verify=self._verify, **body
            )
            reply: Json = response.json()
        except requests.JSONDecodeError:
            raise ServiceError(
                f"{self._url} answered {response.status_code}, and not as agentsvc does"
            ) from None
        except requests.ReadTimeout:
            raise ServiceError(
                f"{self._url} did not answer in time; the change may still take effect"
            ) from None
        except requests.exceptions.SSLError as error:
            found = re.search(r"\[SSL[^\]]*\] ([^(]+)", str(error))
            cause = found[1].strip() if found else "the handshake failed"
            raise ServiceError(
                f"no TLS connection to {self._url}: {cause}; see --ca-cert and --client-cert"
            ) from None
        except requests.RequestException as error:
            cause = "is `agentsvc serve` running?" if "refused" in str(error) else type(error).__name__
            raise ServiceError(f"no answer from the service at {self._url}: {cause}") from None
        if response.headers.get("content-type") == "application/problem+json":
            raise ApiError(reply)
        return reply
