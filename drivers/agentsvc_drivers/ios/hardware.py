"""A router accepts lists that do not fit its hardware, and says so only in its log."""

import re
from collections import Counter

from agentsvc_drivers.errors import Overflow
from agentsvc_drivers.ios.cli import Cli
from agentsvc_policies.ios.planner import Plan

_ERRORS = "ACL_ERRMSG|HWACLMAN|ACLHWPROG|FM-3-UNLOADING|ACLMGR-.-(NOMAP|UNLOADING|ACLTCAMFULL)"
_INTERRUPTION = re.compile(rf"\n(?!.*(?:{_ERRORS})).*%\w+-\d-\w+: .*\n")  # it would make an old line look new


class HardwareWatch:
    """An overflow can drop all traffic, so the size that caused one is remembered and not tried again."""

    def __init__(self) -> None:
        self._seen: Counter[str] | None = None
        self._attempted = 0  # the peak of our latest growth, until it has outlasted a check
        self._too_many: int | None = None
        self._message = ""

    def admit(self, plan: Plan) -> None:
        """Call before a push. Shrinking is always allowed."""
        if self._too_many and (plan.peak or (0 if plan.removed else plan.entries)) >= self._too_many:
            raise self._overflow()
        self._attempted = plan.peak or self._attempted

    def trouble(self, entries: int) -> str | None:
        return str(self._overflow()) if self._too_many and entries >= self._too_many else None

    async def expect_none(self, cli: Cli) -> None:
        """Call after a step that makes the router program its hardware."""
        if await self._look(cli):
            raise self._overflow()

    async def check(self, cli: Cli) -> None:
        """The error may be logged late, or while our connection was down."""
        await self._look(cli)
        self._attempted = 0

    async def _look(self, cli: Cli) -> bool:
        text = _INTERRUPTION.sub("", await cli.show(f"show logging | include {_ERRORS}", is_log=True))
        earlier = self._seen
        self._seen = Counter(line.strip() for line in text.splitlines() if re.search(_ERRORS, line))
        if earlier is None or not self._attempted or not (new := self._seen - earlier):
            return False
        self._too_many, self._message = (
            min(self._attempted, self._too_many or self._attempted),
            next(iter(new)),
        )
        return True

    def _overflow(self) -> Overflow:
        advice = "set `capacity`; until the service restarts, that many are refused"
        return Overflow(
            f"the router's hardware overflowed at {self._too_many:,} entries ({self._message}); {advice}"
        )
