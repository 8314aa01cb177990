"""Looking for drift in sets that are too long to read at every check, without holding up changes."""

import asyncio
import time
from collections.abc import Collection
from itertools import islice
from typing import Any

from agentsvc_drivers.errors import Refused
from agentsvc_drivers.linux.tools import Expectation, Tools
from agentsvc_policies.linux.steps import Dialect

ENTRIES_A_SECOND = 2000
_SLICE = 500
_MOST_SUSPECTS = 2000


async def scan_set(
    tools: Tools[Any], dialect: Dialect, name: str, held: set[str], suspects: set[str]
) -> None:
    """Add to `suspects` the elements that may differ. A change that is under way makes some seem to."""
    started, count = time.monotonic(), len(held)
    try:
        found = (await tools.elements(dialect, [name], count, give_up=True)).get(name, set())
        suspects.update(await asyncio.to_thread(_difference, held, found))
        del found
    except Refused:  # nft starts a listing again at every change, so a busy device may never finish one
        await _look_up(tools, dialect, name, held, suspects)
    await asyncio.sleep(started + count / ENTRIES_A_SECOND - time.monotonic())


def _difference(held: set[str], found: set[str]) -> Collection[str]:
    """In small steps, so that the event loop can run, and change `held`, in between."""
    odd = [element for element in found if element not in held]
    odd += (element for element in list(held) if element not in found)
    return list(islice(odd, _MOST_SUSPECTS))


async def _look_up(
    tools: Tools[Any], dialect: Dialect, name: str, held: set[str], suspects: set[str]
) -> None:
    elements = list(held)
    for start in range(0, len(elements), _SLICE):
        began = time.monotonic()
        part = [element for element in elements[start : start + _SLICE] if element in held]
        if (
            part
            and await tools.unmet(dialect, [Expectation(name, part, ())])
            and len(suspects) < _MOST_SUSPECTS
        ):
            suspects.update(part)
        await asyncio.sleep(began + _SLICE / ENTRIES_A_SECOND - time.monotonic())
