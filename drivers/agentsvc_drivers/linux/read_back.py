"""Showing that a Linux device holds what it was sent."""

from typing import Any

from agentsvc_drivers.errors import Drifted, Refused
from agentsvc_drivers.linux import preload
from agentsvc_drivers.linux.tools import Expectation, Tools
from agentsvc_drivers.threads import compute
from agentsvc_policies.linux.lines import CONSTANT
from agentsvc_policies.linux.planner import Held, Plan
from agentsvc_policies.linux.steps import Dialect, Listing, Seal

_LOOKUP_COST = 30  # looking up one element costs about as much as listing this many
_LONG_SET = 10_000


async def verify(tools: Tools[Any], dialect: Dialect, held: Held, plan: Plan) -> None:
    lookups = await _verify_whole_sets(tools, dialect, plan)
    faults, listing = await tools.read_back(dialect, lookups, None if plan.writes_frame else held.listing)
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


async def _verify_whole_sets(tools: Tools[Any], dialect: Dialect, plan: Plan) -> list[Expectation]:
    """Returns what is left: the sets in which it is quicker to look up single elements."""
    whole, left = {}, []
    for change in plan.sets:
        wanted = change.spec.members.counts
        lookups = len(change.add) + len(change.delete) + len(change.recheck)
        if change.is_new and len(wanted) > _LONG_SET:
            await tools.expect_filled(dialect, change.name, preload.chunks(change.spec), len(wanted))
        elif lookups > tools.listing_cost + len(wanted) / _LOOKUP_COST or (
            lookups and change.spec.role == CONSTANT
        ):
            whole[change.name] = wanted.keys()
        elif lookups:
            left.append(Expectation(change.name, [*change.add, *change.recheck], change.delete))
    weight = sum(map(len, whole.values()))
    found = await tools.elements(dialect, whole, weight) if whole else {}
    for name, wanted_keys in whole.items():
        if await compute(weight // 10, lambda: wanted_keys != found.get(name)):  # noqa: B023
            odd = wanted_keys ^ found.get(name, set())
            raise Refused(
                f"read-back failed: the set {name} differs in {len(odd)} elements, such as {min(odd)}"
            )
    return left
