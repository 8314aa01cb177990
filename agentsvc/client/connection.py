"""Requests to the service, and when it is safe to send one again."""

import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import requests

from agentsvc.client.shapes import Json
from agentsvc.errors import ServiceError

_GRACE_SECONDS = 120  # beyond `wait`: the service must also read, check and store a request
_LONGEST_PAUSE_SECONDS = 10
BUSY = (429, 503)


class ApiError(ServiceError):
    """The service turned a request down. Below status 500, nothing was changed."""

    def __init__(self, problem: Json) -> None:
        super().__init__(problem["detail"])
        self.status: int = problem["status"]
        self.problem = problem


class Unreachable(ServiceError):
    """No answer came. A change may or may not have been made."""


def open_session(url: str, header: str, secret: str) -> requests.Session:
    """It sends this secret and no other. Errors may quote the URL, and never quote the secret."""
    if not re.match(r"https?://[^/@]+(/|$)", url):
        raise ServiceError("the URL must start with http:// or https://, and hold no user or password")
    if not (secret.isascii() and secret.isprintable()):
        raise ServiceError("the token or key must be one line of ASCII")
    session = requests.Session()
    session.headers[header] = secret
    session.auth = lambda request: request  # or else a login from ~/.netrc would replace the token
    session.trust_env = url.startswith("https:")  # never show the secret to a proxy in clear
    return session


class Connection:
    def __init__(
        self, url: str, token: str, ca_cert: Path | None, client_cert: Path | None, retries: int
    ) -> None:
        self._url, self._retries = url.rstrip("/"), retries
        self._session = open_session(url, "Authorization", f"Bearer {token.strip()}")
        self._session.cert = str(client_cert) if client_cert else None
        self._verify = str(ca_cert) if ca_cert else True

    def close(self) -> None:
        self._session.close()

    def send(
        self, method: str, path: str, query: Mapping[str, Any] | None, repeatable: bool, **more: Any
    ) -> requests.Response:
        """What the service was too busy for is sent again; what got no answer, only if it is `repeatable`."""
        more.setdefault("timeout", (10, float((query or {}).get("wait") or 30) + _GRACE_SECONDS))
        lost: Unreachable | None = None
        for attempt in count():
            pause, is_last = 0.1 * 2**attempt * random.uniform(1, 1.25), attempt >= self._retries
            try:
                response = self._once(method, path, query, more)
            except Unreachable as error:
                if is_last or not repeatable:
                    raise
                lost = error
            else:
                if response.headers.get("content-type") != "application/problem+json":
                    break
                if is_last or response.status_code not in BUSY:
                    refusal = ApiError(self.read(response))
                    if lost and method != "GET" and refusal.status in (401, *BUSY):  # it never got to its key
                        raise Unreachable(f"an earlier try may have been made, and now: {refusal}") from lost
                    raise refusal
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
                method, self._url + path, params=query, verify=self._verify, allow_redirects=False, **more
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
        if response.status_code >= 300 and not _is_ours(
            response
        ):  # a proxy's, which must not pass for a reply
            raise (Unreachable if response.status_code in (502, 503, 504) else ServiceError)(
                self.foreign(response)
            )
        return response


def _is_ours(response: requests.Response) -> bool:
    """Whether it is a problem document, a reply about a deployment, or an OpenC2 response."""
    with suppress(requests.JSONDecodeError):
        found = set(body) if isinstance(body := response.json(), dict) else set()
        is_openc2 = response.headers.get("content-type", "").startswith("application/openc2")
        return is_openc2 or found >= {"status", "detail", "errors"} or bool(found & {"deployment", "replies"})
    return False
