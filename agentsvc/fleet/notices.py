"""PostgreSQL's notifications. They only save waiting: whatever they tell of is also found by looking."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psycopg
from sqlalchemy import URL

from agentsvc.store.engines import CHANNEL, libpq_arguments, libpq_settings

_RETRY_SECONDS = 0.3


async def listen(url: URL, session: str, on_notice: Callable[[str], None]) -> None:
    settings = libpq_arguments(url) | libpq_settings(session)
    while True:
        with suppress(psycopg.Error):
            connection = await psycopg.AsyncConnection.connect(**settings)
            async with connection:
                await connection.execute(f"LISTEN {CHANNEL}")
                async for notice in connection.notifies():
                    on_notice(notice.payload)
        await asyncio.sleep(_RETRY_SECONDS)
