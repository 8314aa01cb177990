"""Plans that the service itself will not send to a device."""

from typing import Literal

from agentsvc.store.journal import Journal
from agentsvc_drivers.driver import Plan
from agentsvc_drivers.errors import Refused
from agentsvc_policies.model import Policy

_HINT = "`optimize: true` in its policies may make them fit"
Room = Literal["feed", "all", "unlimited"]  # how much of the capacity a push may take up

_MOST_URGENT = 16  # addresses or ranges in one request; blocks with more are a feed
_FOREIGN = (
    "it holds rules from another agentsvc store, and they would be lost; check --state,"
    " or start the service with --take-over"
)


class Vetoed(Refused):
    """The device has not been touched."""


class Vetoes:
    def __init__(self, device: str, capacity: int | None, journal: Journal, take_over: bool) -> None:
        self._device, self._journal = device, journal
        self.capacity, self.may_take_over = capacity, take_over
        self.is_ours = False  # this store has written to the device before

    @property
    def _reserve(self) -> int:
        return (self.capacity or 0) // 10

    def is_feed(self, policy: Policy | None, size: int, owner_holds: int = 0) -> bool:
        """`size` is how many addresses and ranges came in the policy's request."""
        is_bulk = size > min(_MOST_URGENT, self._reserve) or 2 * owner_holds > (self.capacity or 0)
        return bool(policy and policy.is_block and is_bulk)

    def check(self, plan: Plan, room: Room, held: int) -> None:
        if plan.removed and not (self.is_ours or self.may_take_over):
            raise Vetoed(_FOREIGN)
        if room == "unlimited" or not self.capacity:
            return
        if plan.peak > self.capacity:
            raise Vetoed(
                f"it would hold {plan.peak:,} entries, and its capacity is {self.capacity:,}; {_HINT}"
            )
        if room == "feed" and plan.entries > max(held, self.capacity - self._reserve):
            raise Vetoed(
                f"it would hold {plan.entries:,} entries, and its capacity is {self.capacity:,},"
                f" of which the last {self._reserve:,} are kept for urgent blocks"
            )

    async def approve(self, plan: Plan, room: Room, held: int) -> None:
        self.check(plan, room, held)
        if not (self.is_ours or plan.is_empty):
            await self._journal.run(lambda database: database.claim_device(self._device))
            self.is_ours = True
