"""Filling the sets of a very long list on a connection of its own, while other changes go on."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.linux.tools import Tools
from agentsvc_policies.linux.lines import SetSpec
from agentsvc_policies.linux.planner import Held, HeldSet, sample
from agentsvc_policies.linux.steps import AddElements, CreateSet, Dialect

_CHUNK = 25_000  # elements; the kernel takes one batch at a time, so a block may wait for one of these
_FIRST_GENERATION = 8  # the planner counts from 0, and never gets this far


def is_worth_it(dialect: Dialect, held: Held, spec: SetSpec) -> bool:
    """Not if the device has most of the set already, since editing that is quicker."""
    some = sample(spec.members.counts)
    return not any(
        dialect.stem_of(name) == spec.stem
        and len(spec.members.counts) + len(state.elements) // 2 < state.size
        and 2 * len(state.elements.intersection(some)) > len(some)
        for name, state in held.sets.items()
    )


async def free_name(tools: Tools[Any], dialect: Dialect, spec: SetSpec) -> str:
    taken = (await tools.listing(dialect)).sets
    return next(
        name for n in count(_FIRST_GENERATION) if (name := dialect.set_name(spec.stem, n)) not in taken
    )


async def fill(
    tools: Tools[Any], dialect: Dialect, name: str, spec: SetSpec, may_go_on: Callable[[], bool]
) -> HeldSet:
    """Make the set, which no rule uses yet."""
    state = HeldSet(dialect.set_size(spec.stem, len(spec.members.counts)), set(), spec.members)
    await tools.load(dialect.creation(CreateSet(name, spec.type, state.size, len(spec.members.counts))))
    for chunk in chunks(spec):
        if not may_go_on():
            raise Unreachable("not connected")
        [batch] = dialect.batches([AddElements(name, chunk)], Held().listing)
        loading = asyncio.ensure_future(tools.load(batch))
        await asyncio.sleep(0)  # the device works on it meanwhile
        state.elements.update(chunk)
        await loading
    spec.members.touched = set()
    return state


def chunks(spec: SetSpec) -> Iterator[list[str]]:
    elements = iter(spec.members.counts)
    return iter(lambda: list(islice(elements, _CHUNK)), [])
