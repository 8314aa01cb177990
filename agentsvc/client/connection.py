"""Requests to the service, and when it is safe to send one again."""

import random
import re
import time
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import requests

from agentsvc.client.shapes import Json
from agentsvc.errors import ServiceError

_GRACE_SECONDS = 120  # beyond `wait`: the service must also read, check and store a request
_LONGEST_PAUSE_SECONDS = 10


class ApiError(ServiceError):
    """The service turned a request down, and nothing was changed."""

    def __init__(self, problem: Json) -> None:
        super().__init__(problem["detail"])
        self.status: int = problem["status"]
        self.problem = problem


class Unreachable(ServiceError):
    """No answer came. A change may or may not have been made."""


class Connection:
    def __init__(
        self, url: str, token: str, ca_cert: Path | None, client_cert: Path | None, retries: int
    ) -> None:
        self._url, self._retries = url.rstrip("/"), retries
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {token.strip()}"
        self._session.cert = str(client_cert) if client_cert else None
        self._verify = str(ca_cert) if ca_cert else True
        self._session.trust_env = url.startswith("https:")  # never show the token to a proxy in clear

    def close(self) -> None:
        self._session.close()

    def send(
        self, method: str, path: str, query: Mapping[str, Any] | None, repeatable: bool, **more: Any
    ) -> requests.Response:
        """What the service was too busy for is sent again; what got no answer, only if it is `repeatable`."""
        more.setdefault("timeout", (10, float((query or {}).get("wait") or 30) + _GRACE_SECONDS))
        for attempt in count():
            pause, is_last = 0.1 * 2**attempt * random.uniform(1, 1.25), attempt >= self._retries
            try:
                response = self._once(method, path, query, more)
            except Unreachable:
                if is_last or not repeatable:
                    raise
            else:
                if response.headers.get("content-type") != "application/problem+json":
                    break
                if is_last or response.status_code not in (429, 503):
                    raise ApiError(self.read(response))
                asked = response.headers.get("retry-after", "")
                pause = max(pause, int(asked) if asked.isdecimal() else 0)
            time.sleep(min(pause, _LONGEST_PAUSE_SECONDS))
        return response

    def read(self, response: requests.Response) -> Any:
        try:
            return response.json()
        except requests.JSONDecodeError:
            raise ServiceError(self.foreign(response)) from None

    def foreign(self, response: requests.Response) -> str:
        return f"{self._url} answered {response.status_code}, and not as agentsvc does"

    def _once(self, method: str, path: str, query: Mapping[str, Any] | None, more: Json) -> requests.Response:
        try:
            response = self._session.request(
                method, self._url + path, params=query, verify=self._verify, **more
            )
        except requests.ReadTimeout:
            raise Unreachable(
                f"{self._url} did not answer in time; the change may still take effect"
            ) from None
        except requests.exceptions.SSLError as error:
            found = re.search(r"\[SSL[^\]]*\] ([^(]+)", str(error))
            cause = found[1].strip() if found else "the handshake failed"
            kind = Unreachable if "EOF" in cause else ServiceError
            raise kind(
                f"no TLS connection to {self._url}: {cause}; see --ca-cert and --client-cert"
            ) from None
        except requests.RequestException as error:
            cause = "is `agentsvc serve` running?" if "refused" in str(error) else type(error).__name__
            kind = ServiceError if isinstance(error, ValueError) else Unreachable  # such as a malformed URL
            raise kind(f"no answer from the service at {self._url}: {cause}") from None
        if response.status_code in (502, 503, 504) and "json" not in response.headers.get("content-type", ""):
            raise Unreachable(self.foreign(response))  # a proxy, with no service behind it
        return response
