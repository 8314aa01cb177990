"""The running service's tokens. It follows the store, which the `token` commands write to as well."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from agentsvc.access import tokens
from agentsvc.access.roles import ADMIN, Sender
from agentsvc.access.tokens import NewToken, Token
from agentsvc.errors import StoreError
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch

REFRESH_SECONDS = 0.25
_BURST_SECONDS = 10
_MISS_SECONDS = 0.05  # unknown tokens share a look at the store, so a flood of them holds up no change


class Keyring:
    def __init__(
        self, journal: Journal, admin_token: str, withdraw: Callable[[str, str], Awaitable[list[str]]]
    ) -> None:
        """`withdraw` takes an owner and who asked, and gives the names of the policies that it withdrew."""
        self._journal, self._withdraw = journal, withdraw
        self._admin = {tokens.digest_of(admin_token): ADMIN}
        self._senders = dict(self._admin)
        self._spent_until: dict[str, float] = {}
        self._next_look: asyncio.Future[None] | None = None
        self._changing = asyncio.Lock()
        self.tokens: dict[str, Token] = {}

    async def admit(self, secret: str) -> Sender | None:
        """Whose token it is. Their request then meets whatever any instance has acknowledged before it."""
        if (digest := tokens.digest_of(secret)) not in self._senders:
            self._next_look = self._next_look or asyncio.ensure_future(self._look_soon())
            await asyncio.shield(self._next_look)
        if digest in self._senders and self._journal.is_shared:
            with suppress(StoreError):
                await self._journal.catch_up()
        return self._senders.get(digest)

    def is_valid(self, sender: Sender) -> bool:
        """Whether the token that a request came with has not been revoked since."""
        token = self.tokens.get(sender.name)
        return token is None or self._senders.get(token.digest) is sender

    def charge(self, sender: Sender) -> float:
        """Count a request against an agent's rate. Over that, returns how many seconds it must wait."""
        if sender.limits:
            now, rate = time.monotonic(), sender.limits.rate
            spent_until = max(now, self._spent_until.get(sender.name, now)) + 1 / rate
            if spent_until > now + _BURST_SECONDS:
                return spent_until - now - _BURST_SECONDS
            self._spent_until[sender.name] = spent_until
        return 0

    def charge_more(self, sender: Sender, requests: int) -> None:
        """For a request that stores as much as several. The agent waits for it afterwards."""
        if sender.limits and requests > 0:
            spent_until = max(time.monotonic(), self._spent_until.get(sender.name, 0))
            self._spent_until[sender.name] = spent_until + requests / sender.limits.rate

    def refund(self, sender: Sender) -> None:
        """Stop counting a request that changed nothing, so that repeats cannot crowd out news."""
        if sender.limits and sender.name in self._spent_until:
            self._spent_until[sender.name] -= 1 / sender.limits.rate

    async def create(self, new: NewToken, actor: str) -> tuple[str, Token]:
        secret, token = tokens.mint(new)
        async with self._changing:
            await self.refresh()
            await self._journal.commit(
                tokens.creation(token, actor), lambda: tokens.check_free(self.tokens, new.name)
            )
            await self.refresh()
        return secret, token

    async def revoke(self, name: str, actor: str, withdraw: bool) -> list[str]:
        async with self._changing:
            await self.refresh()
            await self._journal.commit(tokens.revocation(self.tokens.get(name), name, actor, withdraw))
            await self.refresh()
            return await self._withdraw_revoked()

    async def refresh(self) -> None:
        self.take(await self._journal.run(tokens.stored))

    def take(self, found: dict[str, Token]) -> None:
        if found != self.tokens:
            known, self.tokens = self._senders, found
            valid = (token for token in found.values() if token.revoked_at is None)
            self._senders = {t.digest: known.get(t.digest) or t.sender() for t in valid} | self._admin

    async def run(self) -> None:
        while True:
            with suppress(StoreError):
                async with self._changing:
                    await self.refresh()
                    await self._withdraw_revoked()
            await asyncio.sleep(REFRESH_SECONDS)

    async def _look_soon(self) -> None:
        await asyncio.sleep(_MISS_SECONDS)
        self._next_look = None
        with suppress(StoreError):
            await self.refresh()

    async def _withdraw_revoked(self) -> list[str]:
        names = []
        for token in list(self.tokens.values()):
            if token.withdrawer:
                await self._journal.commit(Batch())  # after any change that it had begun
                names += await self._withdraw(token.name, token.withdrawer)
                await self._journal.commit(tokens.withdrawn(token.name))
                await self.refresh()
        return names
