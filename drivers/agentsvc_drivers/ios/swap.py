"""Changing which lists are bound, under the router's revert timer."""

import time
from collections.abc import Awaitable, Callable, Mapping

from agentsvc_drivers.errors import DeviceError, Refused, Unreachable
from agentsvc_drivers.ios import router
from agentsvc_drivers.ios.cli import TIMER_MINUTES, Cli
from agentsvc_drivers.ios.hardware import HardwareWatch
from agentsvc_drivers.lockouts import Lockouts, Suspects
from agentsvc_policies.ios import output, planner
from agentsvc_policies.ios.output import Slot
from agentsvc_policies.model import Policy

_TIMER_SECONDS = TIMER_MINUTES * 60
_REVERT_SECONDS = _TIMER_SECONDS + 20  # by then, a timer that we armed has run out and done its work


async def bindings_of(cli: Cli, slots: Mapping[Slot, object]) -> dict[Slot, str]:
    found = await router.interfaces(cli, dict.fromkeys(slot.interface for slot in slots))
    return output.parse_bindings("\n".join(found.values()))


async def expect_bindings(cli: Cli, wanted: Mapping[Slot, str | None]) -> None:
    found = await bindings_of(cli, wanted)
    for slot, name in wanted.items():
        if found.get(slot) != name:
            where = f"{slot.interface} has {found.get(slot) or 'no list'} bound {slot.way}"
            raise Refused(f"read-back failed: {where}, and should have {name or 'none'}")


class Swapper:
    def __init__(self, log_in: Callable[[], Awaitable[Cli]], hardware: HardwareWatch) -> None:
        self._log_in, self._hardware = log_in, hardware
        self._pending_since: float | None = None
        self._untried: dict[str, Policy] = {}  # what could lock us out: all that is new, but blocks
        self._cut_off: tuple[float, Suspects] | None = None  # when the swap began that lost the connection
        self._lockouts = Lockouts()

    def put(self, name: str, policy: Policy | None) -> None:
        if policy and not policy.is_block:
            self._untried[name] = policy
        else:
            self._untried.pop(name, None)

    def settle(self) -> None:
        self._untried.clear()

    def logged_in(self, has_timer: bool) -> None:
        """If we are back before the timer could help, the lists did not cause the cut."""
        if self._cut_off and (not has_timer or time.monotonic() >= self._cut_off[0] + _TIMER_SECONDS):
            self._lockouts.add(self._cut_off[1])
        self._cut_off = None

    async def await_stray_timer(self, cli: Cli) -> None:
        """After a new login, a running timer may be one that we left, about to undo what we see."""
        if not await cli.timer_is_pending():
            self._pending_since = None
            return
        self._pending_since = self._pending_since or time.monotonic()
        if time.monotonic() < self._pending_since + _REVERT_SECONDS:
            raise Unreachable("a revert timer is running on the router; waiting for it to end")

    async def swap(
        self, cli: Cli, wanted: dict[Slot, str | None], bound: Mapping[Slot, str], timed: bool
    ) -> None:
        """Bind, read back, and confirm over a new login. On any failure the old lists are bound again."""
        started, suspects = time.monotonic(), frozenset(map(hash, self._untried.values() or ["blocks"]))
        self._lockouts.check(suspects)
        if timed and await cli.timer_is_pending():
            raise Unreachable("somebody else's revert timer is running on the router; waiting for it to end")
        cli.has_armed = False
        await expect_bindings(cli, {slot: bound.get(slot) for slot in wanted})
        try:
            await (cli.configure_timed if timed else cli.configure)(planner.binding(wanted, bound))
            await expect_bindings(cli, wanted)
            await self._hardware.expect_none(cli)
            await self._confirm_anew(timed)
        except Refused:
            await self._undo(cli, {slot: bound.get(slot) for slot in wanted})
            raise
        except Unreachable:
            self._cut_off = started, suspects
            raise

    async def _confirm_anew(self, timed: bool) -> None:
        """The connection that we have may outlive a lock-out, so only a new one proves that there is none."""
        try:
            fresh = await self._log_in()
        except DeviceError as error:
            raise Refused(
                f"no new login works, so the lists cut us off or no vty line is free: {error}"
            ) from None
        try:
            if timed:
                await fresh.confirm()
                if await fresh.timer_is_pending():
                    raise Refused("the router did not stop its revert timer")
        finally:
            await fresh.close()

    async def _undo(self, cli: Cli, before: dict[Slot, str | None]) -> None:
        """By hand, since the timer would also undo other people's changes. It remains the last resort."""
        now = await bindings_of(cli, before)
        if changed := {slot: name for slot, name in before.items() if now.get(slot) != name}:
            await cli.undo(planner.binding(changed, now))
            await expect_bindings(cli, before)
        if cli.has_armed and await cli.timer_is_pending():
            await cli.confirm()
