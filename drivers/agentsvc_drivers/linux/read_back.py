"""Showing that a Linux device holds what it was sent."""

from collections.abc import Sequence
from typing import Any

from agentsvc_drivers.errors import Drifted, Refused
from agentsvc_drivers.linux import preload
from agentsvc_drivers.linux.tools import Expectation, Tools
from agentsvc_drivers.threads import compute
from agentsvc_policies.linux.lines import CONSTANT
from agentsvc_policies.linux.planner import Held, Plan, SetChange
from agentsvc_policies.linux.steps import Batch, Dialect, Listing, Seal

_LOOKUP_COST = 30  # looking up one element costs about as much as listing this many
_LONG_SET = 10_000


async def verify(
    tools: Tools[Any], dialect: Dialect, held: Held, plan: Plan, after: Batch | None = None
) -> None:
    """`after` is the plan's last batch, if it has been kept back to travel with the first questions."""
    whole = [change for change in plan.sets if _is_read_whole(tools, change)]
    names = {change.name for change in whole}
    lookups = [
        Expectation(change.name, [*change.add, *change.recheck], change.delete)
        for change in plan.sets
        if change.name not in names and (change.add or change.delete or change.recheck)
    ]
    previous = None if plan.writes_frame else held.listing
    faults, listing = await tools.read_back(dialect, lookups, previous, after)
    await _expect_whole(tools, dialect, whole)
    for change in plan.sets:
        if change.name in faults:
            kind = Refused if change.add or change.delete else Drifted
            raise kind(f"read-back failed: the set {change.name} {faults[change.name]}")
    if not (plan.writes_rules or plan.writes_frame):
        expect_same(held.listing, listing)
        return
    if not listing.hooked or [r.comment for r in listing.rules] != [r.comment for r in plan.rules]:
        raise Refused("read-back failed: the device does not list the rules that it was sent")
    listing.seal = f"{plan.frame} {listing.fingerprint}"
    for batch in dialect.batches([Seal(listing.seal)], listing):
        await tools.load(batch)
    held.listing = listing


def expect_same(known: Listing, found: Listing) -> None:
    if known.frame != found.frame or [r[:3] for r in known.rules] != [r[:3] for r in found.rules]:
        raise Drifted("somebody else has changed our rules on the device")


def _is_read_whole(tools: Tools[Any], change: SetChange) -> bool:
    """Otherwise it is quicker to look up single elements."""
    lookups = len(change.add) + len(change.delete) + len(change.recheck)
    most = tools.listing_cost + len(change.spec.members.counts) / _LOOKUP_COST
    return lookups > (0 if change.spec.role == CONSTANT else most)


async def _expect_whole(tools: Tools[Any], dialect: Dialect, changes: Sequence[SetChange]) -> None:
    whole = {}
    for change in changes:
        wanted = change.spec.members.counts
        if change.is_new and len(wanted) > _LONG_SET:
            await tools.expect_filled(dialect, change.name, preload.chunks(change.spec), len(wanted))
        else:
            whole[change.name] = wanted.keys()
    weight = sum(map(len, whole.values()))
    found = await tools.elements(dialect, whole, weight) if whole else {}
    for name, wanted_keys in whole.items():
        if await compute(weight // 10, lambda: wanted_keys != found.get(name)):  # noqa: B023
            odd = wanted_keys ^ found.get(name, set())
            raise Refused(
                f"read-back failed: the set {name} differs in {len(odd)} elements, such as {min(odd)}"
            )
