"""Following /events across lost connections."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self, cast

import requests

from agentsvc.client.connection import BUSY, ApiError, Connection, Unreachable
from agentsvc.client.shapes import Event
from agentsvc.errors import ServiceError

_SILENCE_SECONDS = 45  # the service pings every 15


class Events(Iterator[Event]):
    """It is connected once it has been made, so whatever happens after that is seen."""

    def __init__(
        self, connection: Connection, after: int | None, kinds: Sequence[str], patience: float
    ) -> None:
        self._connection, self._kinds, self._patience = connection, kinds, patience
        self.position = after
        """Give it as `after`, to go on from here another time."""
        self._closed = False
        self._connect()
        if after is None:
            self._read_frame()  # the first says where the log stands

    def __next__(self) -> Event:
        while not self._closed:
            try:
                if event := self._read_frame():
                    return event
            except Unreachable:
                self._reconnect()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed = True
        self._response.close()

    def _connect(self) -> None:
        self._response = response = self._connection.send(
            "GET",
            "/events",
            {"kind": self._kinds},
            repeatable=True,
            headers={} if self.position is None else {"Last-Event-ID": str(self.position)},
            stream=True,
            timeout=(10, _SILENCE_SECONDS),
        )
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            response.close()
            raise ServiceError(self._connection.foreign(response))
        self._lines = response.iter_lines(1 << 16)

    def _reconnect(self) -> None:
        self._response.close()
        deadline = time.monotonic() + self._patience
        while not self._closed:
            time.sleep(0.1)
            try:
                return self._connect()
            except (Unreachable, ApiError) as error:
                if time.monotonic() > deadline or (isinstance(error, ApiError) and error.status not in BUSY):
                    raise

    def _read_frame(self) -> Event | None:
        """A frame counts only once it is whole."""
        fields: dict[bytes, bytes] = {}
        with suppress(requests.RequestException):
            for line in self._lines:
                if line:
                    name, _, fields[name] = line.partition(b": ")
                elif b"id" in fields:
                    self.position = int(fields[b"id"])
                    return _event(fields) if b"data" in fields else None
        raise Unreachable("the stream of events ended")


def _event(fields: dict[bytes, bytes]) -> Event:
    data = json.loads(fields[b"data"])
    if fields[b"event"] != b"gap":
        return cast(Event, data)
    return Event(
        number=int(fields[b"id"]),
        at=datetime.now(UTC).isoformat(),
        kind="gap",
        actor="agentsvc",
        policy=None,
        version=None,
        device=None,
        detail={"after": data["after"], "before": data["before"]},
    )
