"""A CrowdSec bouncer: it follows the decisions of CrowdSec's local API."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import requests
from pydantic import BaseModel, BeforeValidator, ValidationError

from agentsvc.blocks import plain_address
from agentsvc.client import Client
from agentsvc.client.connection import open_session
from agentsvc.client.shapes import Alert, Outcome
from agentsvc.errors import Forbidden, ServiceError
from agentsvc_policies.errors import InputError
from agentsvc_policies.units import MAX_SECONDS

_RESYNC_SECONDS = 3600
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
_PART = r"(\d{1,20}(?:\.\d{1,20})?)(ms|us|\u00b5s|\u03bcs|ns|h|m|s)"


def go_seconds(text: object) -> float:
    """A duration as Go prints it: `3h59m55.756s`, or `-2m0s`."""
    if not (isinstance(text, str) and re.fullmatch(f"-?(?:{_PART})+", text)):
        raise ValueError("is not a duration like 3h59m55s")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    return -seconds if text.startswith("-") else seconds


class _Decision(BaseModel):
    scope: str
    type: str
    value: str
    duration: Annotated[float, BeforeValidator(go_seconds)]
    simulated: bool | None = None


class _Stream(BaseModel):
    new: list[object] | None
    deleted: list[object] | None


class Bouncer:
    def __init__(
        self,
        client: Client,
        url: str,
        key: str,
        tag: str = "crowdsec",
        targets: Sequence[str] | None = None,
        origins: Sequence[str] = (),
        ca_cert: Path | None = None,
    ) -> None:
        self._client, self._tag, self._targets = client, tag, targets
        self._url, self._origins = url.rstrip("/"), ",".join(origins) or None
        self._session, self._verify = open_session(url, "X-Api-Key", key), str(ca_cert) if ca_cert else True
        self._session.headers["User-Agent"] = "agentsvc-bouncer/1"
        self._bans: dict[str, dict[tuple[str, str], float]] = {}  # when each ban of an address ends
        self._resync_at = 0.0

    def poll(self, wait: float = 0) -> list[Outcome]:
        """CrowdSec sends each change once, so after any failure the next poll asks for everything."""
        now, resync_at, self._resync_at = time.time(), self._resync_at, 0
        everything = now > resync_at
        stream, faults, changed = self._fetch(everything), list[Outcome](), dict[str, None]()
        if everything:
            self._bans = {}
        for items, is_new in ((stream.deleted, False), (stream.new, True)):
            for item in items or ():
                try:
                    decision = _Decision.model_validate(item)
                except ValidationError as error:
                    faults.append(_unreadable(error))
                    continue
                if address := self._note(decision, is_new, now):
                    changed[address] = None
        alerts = [self._alert(address, now) for address in changed]
        if complete := everything and not faults:
            alerts = [alert for alert in alerts if alert["status"] == "firing"]
        outcomes = []
        if alerts or complete:
            outcomes = self._client.alert(
                alerts, tag=self._tag, targets=self._targets, complete=complete, wait=wait
            )
        self._resync_at = now + _RESYNC_SECONDS if everything else resync_at
        return faults + outcomes

    def _note(self, decision: _Decision, is_new: bool, now: float) -> str | None:
        """The address that the decision is about, if it is a ban of one."""
        scope = decision.scope.lower()
        if decision.type.lower() != "ban" or scope not in ("ip", "range") or decision.simulated:
            return None
        address = decision.value
        with suppress(InputError):  # the service will refuse it, and log why
            address = plain_address(address)
        bans, key = self._bans.setdefault(address, {}), (scope, decision.value)
        if is_new:
            bans[key] = max(bans.get(key, 0), now + decision.duration)
        else:
            bans.pop(key, None)
        return address

    def _alert(self, address: str, now: float) -> Alert:
        if (ttl := round(max(self._bans[address].values(), default=0) - now, 3)) > 0:
            return {"address": address, "status": "firing", "ttl": min(ttl, MAX_SECONDS)}
        del self._bans[address]
        return {"address": address, "status": "resolved"}

    def _fetch(self, everything: bool) -> _Stream:
        query = {"startup": str(everything).lower(), "scopes": "ip,range", "origins": self._origins}
        try:
            response = self._session.get(
                f"{self._url}/v1/decisions/stream",
                params=query,
                timeout=(10, 120),
                verify=self._verify,
                allow_redirects=False,  # the key would go along
            )
        except requests.RequestException as error:
            raise ServiceError(f"no answer from CrowdSec at {self._url}: {type(error).__name__}") from None
        if response.status_code in (401, 403):
            raise Forbidden(f"CrowdSec at {self._url} refused the key; make one with `cscli bouncers add`")
        try:
            if response.status_code == 200:
                return _Stream.model_validate_json(response.content)
        except ValidationError:
            pass
        raise ServiceError(f"{self._url} answered {response.status_code}, and not with CrowdSec's decisions")


def _unreadable(error: ValidationError) -> Outcome:
    first = error.errors()[0]
    return {
        "address": None,
        "result": "refused",
        "alerts": 1,
        "cause": f"a decision cannot be read: {'.'.join(map(str, first['loc']))}: {first['msg']}",
        "policy": None,
        "deployment": None,
        "status": None,
        "notes": [],
        "shadowed_by": [],
    }
