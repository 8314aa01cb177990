"""Ending the policies whose time is up. Every instance tries, and only the first makes a version."""

import asyncio

from agentsvc.catalog import Catalog
from agentsvc.dispatch import Dispatcher
from agentsvc.drafts import Draft
from agentsvc.errors import StoreError
from agentsvc.store.records import SELF


async def expire(catalog: Catalog, dispatcher: Dispatcher) -> bool:
    """Whether it could be stored. If not, the policies stay in force and are due again."""
    due = [(version, Draft(version.policy)) for version in catalog.expired()]
    try:
        if due:
            await dispatcher.store_own(
                [(each.change("expire", SELF, v.owner, only_after=v.number), each) for v, each in due]
            )
    except StoreError:
        for version, _ in due:
            catalog.watch_expiry(version)
        return False
    return True


async def keep_expiring(catalog: Catalog, dispatcher: Dispatcher) -> None:
    while True:
        await catalog.next_expiry()
        if not await expire(catalog, dispatcher):
            await asyncio.sleep(1)
