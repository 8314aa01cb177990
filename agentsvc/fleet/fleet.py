"""The parts that an instance needs when it shares its store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

from sqlalchemy import URL

from agentsvc.errors import StoreError
from agentsvc.fleet import notices
from agentsvc.fleet.following import Following
from agentsvc.fleet.leases import LEASES_CHANGED, session_name
from agentsvc.fleet.mail import Mail, notice_for
from agentsvc.fleet.sharing import Sharing
from agentsvc.managed import ManagedDevice
from agentsvc.surroundings import Surroundings
from agentsvc.tasks import Tasks


class Fleet:
    def __init__(
        self,
        url: URL,
        name: str,
        devices: Mapping[str, ManagedDevice],
        around: Surroundings,
        following: Following,
        on_view: Callable[[], None],
    ) -> None:
        """`on_view` is called after each look at the other instances."""
        self._url, self._journal, self._id = url, around.journal, around.peers.id
        self._following, self._tasks, self._has_news = following, Tasks(), asyncio.Event()
        self._mail, dispatcher = Mail(around.journal, around.peers, self._tasks), following.dispatcher
        dispatcher.errands.ask = self._mail.ask
        self.sharing = Sharing(url, name, devices, around, lambda: dispatcher.inventory.digest, on_view)

    @asynccontextmanager
    async def running(self, resume: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        async def follow() -> None:
            self._journal.digest = self._following.digest
            await resume()
            self._tasks.spawn(self._keep_following())
            self._tasks.spawn(self._mail.run(self._following.dispatcher.errands.respond))

        self._tasks.spawn(notices.listen(self._url, session_name(self._id), self._notice))
        try:
            async with self.sharing.running(follow):
                yield
        finally:
            await self._tasks.close()

    def _notice(self, text: str) -> None:
        if text == LEASES_CHANGED:
            self.sharing.wake.set()
        elif text == notice_for(self._id):
            self._mail.wake.set()
        elif text != session_name(self._id):
            self._has_news.set()

    async def _keep_following(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            with suppress(StoreError):
                await self._journal.catch_up()
