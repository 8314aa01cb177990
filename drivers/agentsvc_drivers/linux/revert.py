"""A timer on a Linux device that brings the old rules back unless a new login stops it.

A folder holds the script and a `pending` file. The timer and the service each try to rename that file, and
only the one that succeeds acts. Folders are named after the network namespace, since several may share /tmp.
"""

import math
from collections.abc import Sequence

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import Final, Refused, Unreachable, one_line
from agentsvc_drivers.lockouts import Lockouts, Suspects
from agentsvc_drivers.shell import Shell

TIMER_SECONDS = 30.0  # on top of the time that the push may take
_REVERT_PATIENCE_SECONDS = 60

_TIMER = (
    'cd "$0"; n=$1; while [ "$n" -gt 0 ] && [ -e pending ]; do sleep 1; n=$((n - 1)); done;'
    " mv pending reverting && { sh undo; mv reverting reverted; }"
)
# For each folder of ours: stop its timer, or wait for the revert to end and say that there was one.
_STOP = """for d in {folders}.*; do [ -O "$d" ] && [ ! -h "$d" ] || continue
if mv "$d/pending" "$d/stopped" 2>/dev/null; then {won}
else n={patience}; while [ -e "$d/reverting" ] && [ $((n -= 1)) -gt 0 ]; do sleep 1; done
[ ! -e "$d/reverted" ] || echo reverted; fi; rm -rf "$d"; done"""


class RevertTimer:
    def __init__(self, device: Device, name: str) -> None:
        self._device = device
        self._folders = f"/tmp/{name}-revert-$(ls -l /proc/self/ns/net | sed 's/.*\\[//; s/]//')"
        self._risk: Suspects | None = None  # what the running timer guards
        self._lockouts = Lockouts()

    @property
    def is_armed(self) -> bool:
        return self._risk is not None

    async def arm(self, shell: Shell, risk: Suspects, undo: Sequence[str], push_seconds: float) -> None:
        """A timer that is running already stays, since it leads back to rules that were whole."""
        self._lockouts.check(risk)
        if self.is_armed and (await shell.run(f"ls {self._folders}.*/pending")).status:  # it has run out
            await self._stop(shell)
        if self._risk is None:
            seconds = math.ceil(TIMER_SECONDS + push_seconds)
            start = f"(setsid sh -c '{_TIMER}' \"$d\" {seconds} </dev/null >/dev/null 2>&1 3>&- &)"
            folder = f"command -v setsid >/dev/null && d=$(mktemp -d {self._folders}.XXXXXX)"
            command = f'{folder} && {{ cat >"$d/undo" && : >"$d/pending" && {start}; }}'
            status, output = await shell.run(command, undo)
            if status:
                raise Refused(f"cannot arm the revert timer, which needs setsid and /tmp: {one_line(output)}")
        self._risk = risk

    async def confirm(self, shell: Shell) -> None:
        """The connection that we have may outlive a lock-out, so only a new one proves that there is none."""
        risk = self._risk or frozenset()
        try:
            fresh = await Shell.open(self._device)
        except Unreachable as error:
            await self._stop(shell, revert=True)
            await (await Shell.open(self._device)).close()  # if this fails too, the rules were not the cause
            self._lockouts.add(risk)
            raise Final(f"the rules would lock us out, and were taken back: {error}") from None
        try:
            if await self._stop(fresh):
                raise Refused("the revert timer ran out before the change was confirmed")
        finally:
            await fresh.close()

    async def stop_strays(self, fresh: Shell) -> None:
        """A login has just worked, so nothing that an earlier connection left needs to be reverted."""
        risk = self._risk
        if await self._stop(fresh) and risk:
            self._lockouts.add(risk)

    async def _stop(self, shell: Shell, revert: bool = False) -> bool:
        """Whether a timer had run out."""
        script = _STOP.format(
            folders=self._folders, won='sh "$d/undo"' if revert else ":", patience=_REVERT_PATIENCE_SECONDS
        )
        _, output = await shell.run(script, patience=_REVERT_PATIENCE_SECONDS)
        self._risk = None
        return "reverted" in output.split()
