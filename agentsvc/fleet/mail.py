"""Asking another instance something, through the store. Instances need no route to each other."""

import asyncio
import json
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import func, select

from agentsvc.errors import ServiceError, StoreError
from agentsvc.peers import Peers
from agentsvc.store.database import Database
from agentsvc.store.engines import CHANNEL
from agentsvc.store.journal import Journal
from agentsvc.store.tables import messages
from agentsvc.tasks import Tasks, wait_at_most
from agentsvc_drivers.errors import DeviceError, Unreachable
from agentsvc_policies.errors import InputError

_LOOK_SECONDS = 1.0
_LONGEST_SECONDS = 300


class Mail:
    def __init__(self, journal: Journal, peers: Peers, tasks: Tasks) -> None:
        self._journal, self._peers, self._tasks = journal, peers, tasks
        self._answers: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self.wake = asyncio.Event()

    async def ask(self, instance: str, question: Any) -> Any:
        id = secrets.token_hex(8)
        answer = self._answers[id] = asyncio.get_running_loop().create_future()
        try:
            await self._journal.run(
                partial(_send, instance, id, {"from": self._peers.id, "question": question})
            )
            for _ in range(_LONGEST_SECONDS):
                if (await asyncio.wait([answer], timeout=_LOOK_SECONDS))[
                    0
                ] or instance not in self._peers.live:
                    break
        finally:
            del self._answers[id]
        body = answer.result() if answer.done() else {"error": "the instance that drives it did not answer"}
        if "error" in body:
            raise Unreachable(body["error"])
        return body["answer"]

    async def run(self, respond: Callable[[Any], Awaitable[Any]]) -> None:
        while True:
            await wait_at_most(self.wake, _LOOK_SECONDS)
            self.wake.clear()
            with suppress(StoreError):
                for id, body in await self._journal.run(partial(_receive, self._peers.id)):
                    if "question" in body:
                        self._tasks.spawn(self._answer(id, body, respond))
                    elif id in self._answers:
                        self._answers[id].set_result(body)

    async def _answer(self, id: str, asked: dict[str, Any], respond: Callable[[Any], Awaitable[Any]]) -> None:
        body = {"error": "internal error; see the log of the instance that drives it"}
        try:
            await self._journal.catch_up()
            body = {"answer": await respond(asked["question"])}
        except (DeviceError, InputError, ServiceError) as error:
            body = {"error": str(error)}
        finally:
            with suppress(StoreError):
                await self._journal.run(partial(_send, asked["from"], id, body))


def notice_for(instance: str) -> str:
    return f"mail {instance}"


def _send(recipient: str, id: str, body: dict[str, Any], database: Database) -> None:
    with database.statements() as connection:
        connection.execute(messages.insert().values(recipient=recipient, id=id, body=json.dumps(body)))
        connection.execute(select(func.pg_notify(CHANNEL, notice_for(recipient))))


def _receive(recipient: str, database: Database) -> list[tuple[str, dict[str, Any]]]:
    mine = (
        messages.delete().where(messages.c.recipient == recipient).returning(messages.c.id, messages.c.body)
    )
    return [(id, json.loads(body)) for id, body in database.rows(mine)]
