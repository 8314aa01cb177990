"""One device's driver, with what is known about the device: connecting, looking, and making it match."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from agentsvc.figures import Figures
from agentsvc.peers import Peers
from agentsvc.vetoes import Room, Vetoed, Vetoes
from agentsvc.wanted import Wanted
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Plan, Scope, Work
from agentsvc_drivers.errors import Drifted, Final, Refused, Unreachable, Unusable
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_drivers.threads import compute


class Link:
    def __init__(
        self,
        device: Device,
        wanted: Wanted,
        vetoes: Vetoes,
        peers: Peers,
        scope: Scope,
        on_drift: Callable[[str], None],
    ) -> None:
        """`on_drift` is told what was found, once it has been put right."""
        self._wanted, self._vetoes, self._on_drift = wanted, vetoes, on_drift
        self._peers = peers
        self._new_driver = partial(PLATFORMS[device.platform].driver, device, scope)
        self.driver = self._new_driver()
        self.is_retired = False  # another link, here or in another instance, may have the device
        self.in_doubt = True  # the device may differ from the driver's picture of it
        self.installed = False  # it holds rules of agentsvc
        self.entries: int | None = None
        self.depth = 0
        self.work: Work  # of the last push
        self.drift: str | None = None  # found, and not yet repaired
        self.predecessor: Sequence[str] | None = None  # the addresses of an instance that may be logged in

    async def connect(self) -> None:
        await self.driver.connect()
        self._check_is_driver()
        if self.predecessor is not None:
            await self.driver.end_logins(self.predecessor)
            self.predecessor = None
        await self.driver.take_charge()
        await self.survey(thorough=True)
        if self.installed and (typo := self._wanted.unknown_interface()):
            raise Unusable(f"{typo}; its rules are left as they are")

    async def close(self, start_afresh: bool = False) -> None:
        self.in_doubt = True
        await self.driver.close()
        if start_afresh:
            self.driver = self._new_driver()
            self._wanted.forget_staged()

    async def release(self) -> None:
        try:
            await self.driver.connect()
            await self.driver.release()
            self.installed, self.entries = False, 0
        finally:
            await self.close()

    async def survey(self, thorough: bool) -> None:
        facts, had_rules = await self.driver.facts(), self.installed
        if not self._wanted.is_staged_for(facts):
            await asyncio.to_thread(self._wanted.learn, self.driver, facts)
        self.installed, self.in_doubt = await self.driver.read(thorough), False
        if had_rules and not self.installed and self._wanted.taken:
            self.drift = "our rules were gone, as after a reboot"

    async def sync(self, figures: Figures, weight: int, room: Room) -> Plan:
        """Push and read back. A refusal counts only if it follows a fresh look at the device."""
        while True:
            if looked := self.in_doubt:
                with figures.phase("verify"):
                    await self.survey(thorough=True)
            try:
                with figures.phase("compile"):
                    plan: Plan = await compute(weight + looked * (self.entries or 0), self.driver.plan)
                await self._vetoes.approve(plan, room, self.entries or 0)
                self._check_is_driver()
                self.work = self.driver.work(plan)  # now, since pushing uses a plan up
                with figures.phase("push"):
                    await self.driver.push(plan)
                with figures.phase("verify"):
                    await self.driver.verify(plan)
            except Vetoed:
                raise
            except Refused as error:
                self.in_doubt = True
                self.drift = str(error) if isinstance(error, Drifted) else self.drift
                if looked or isinstance(error, Final):
                    raise
            else:
                self.entries, self.installed = plan.entries, self.installed or not plan.is_empty
                if drift := self.drift:
                    self.drift = None
                    self._on_drift(drift)
                return plan

    def _check_is_driver(self) -> None:
        """A process that has been frozen may get here before it notices that its lease has run out."""
        if self.is_retired or not self._peers.may_drive:
            raise Unreachable("this instance no longer drives it")
