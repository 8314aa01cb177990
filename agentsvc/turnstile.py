"""Letting first logins through a few at a time. Hundreds at once would stall every change."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_AT_ONCE = 8
_LONGEST_TURN_SECONDS = 1.0  # a dead device keeps the others waiting no longer


class Turnstile:
    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_AT_ONCE)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._places.acquire()
        ended = asyncio.get_running_loop().create_task(asyncio.sleep(_LONGEST_TURN_SECONDS))
        ended.add_done_callback(lambda _: self._places.release())
        try:
            yield
        finally:
            ended.cancel()
