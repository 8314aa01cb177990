"""Keeping large computations off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

HEAVY = 2000  # entries; a job of this size takes a few milliseconds

T = TypeVar("T")


async def compute(weight: int, function: Callable[[], T]) -> T:
    """Run `function` in a thread if it is heavy, and right here if the handover would cost more."""
    return await asyncio.to_thread(function) if weight > HEAVY else function()
