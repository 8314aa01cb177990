"""Which devices this instance could drive, and from which addresses."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from agentsvc.managed import ManagedDevice
from agentsvc.tasks import Tasks
from agentsvc.turnstile import Turnstile
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Facts, Scope
from agentsvc_drivers.errors import DeviceError, LoginRefused
from agentsvc_drivers.own_connection import route_to
from agentsvc_drivers.platforms import PLATFORMS

_GIVE_UP_SECONDS = 5  # without a connection for this long, it lets another instance try
_LONGEST_BACKOFF_SECONDS = 30
_LOGIN_BACKOFF_SECONDS = 600  # failed logins can get an account locked


class Reach:
    """An instance logs in once to each device that it stands by for. That changes nothing there."""

    def __init__(self, scope: Scope, turnstile: Turnstile) -> None:
        self._scope, self._turnstile = scope, turnstile
        self._settings: dict[str, Device] = {}
        self._trials: dict[str, asyncio.Future[None]] = {}
        self._tasks = Tasks()
        self._fine_at: dict[str, float] = {}
        self.addresses: dict[str, list[str]] = {}
        self.able: set[str] = set()

    def update(self, devices: Mapping[str, ManagedDevice]) -> None:
        for name in [
            n for n, known in self._settings.items() if n not in devices or devices[n].wanted.device != known
        ]:
            self._stop(name)
            self.able.discard(name)
            del self._settings[name]
        self.addresses = {name: self.addresses.get(name, []) for name in devices}
        now = time.monotonic()
        for name, device in devices.items():
            self._settings[name], reconciler = device.wanted.device, device.reconciler
            if reconciler or device.is_paused:
                self._stop(name)
            elif name not in self.able and name not in self._trials:
                self._trials[name] = self._tasks.spawn(self._try(name))
            if reconciler and reconciler.is_connected and device.wanted.facts:
                self._succeeded(name, device.wanted.facts)
            if not (reconciler and reconciler.has_tried) or reconciler.is_connected or device.is_paused:
                self._fine_at[name] = now
            elif now > self._fine_at.setdefault(name, now) + _GIVE_UP_SECONDS:
                self.able.discard(name)

    async def close(self) -> None:
        await self._tasks.close()

    async def _try(self, name: str) -> None:
        """The address comes first: under a default deny, the login works only once that is exempt."""
        device, backoff = self._settings[name], 0.5
        if not self.addresses[name] or device.service_address:
            with suppress(DeviceError):
                self.addresses[name] = [(await route_to(device))[0]]
        while True:
            driver = PLATFORMS[device.platform].driver(device, self._scope)
            try:
                async with self._turnstile.turn():
                    await driver.connect()
                    return self._succeeded(name, await driver.facts())
            except DeviceError as error:
                backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
                delay = _LOGIN_BACKOFF_SECONDS if isinstance(error, LoginRefused) else backoff
            finally:
                await driver.close()
            await asyncio.sleep(delay)

    def _succeeded(self, name: str, facts: Facts) -> None:
        self.able.add(name)
        self.addresses[name] = list(facts.connection.clients if facts.connection else ())

    def _stop(self, name: str) -> None:
        if trial := self._trials.pop(name, None):
            trial.cancel()
