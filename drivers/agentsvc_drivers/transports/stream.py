"""What every transport offers."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from agentsvc_drivers.device import Login
from agentsvc_drivers.errors import Unreachable

CONNECT_SECONDS = 10
SILENCE_SECONDS = 20  # how long a device may make no progress
_TCP_COUNTERS = struct.Struct("120xQQII")  # of Linux's tcp_info: bytes acknowledged and received, segments


class Traffic(NamedTuple):
    """What a connection has carried. Bytes are TCP payload, encryption included."""

    sent: int = 0
    received: int = 0
    packets: int = 0

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))

    def plus(self, more: "Traffic") -> "Traffic":
        return Traffic(*map(sum, zip(self, more, strict=True)))


class Stream(Protocol):
    """Raises Unreachable when the connection fails or ends."""

    async def write(self, data: bytes) -> None: ...

    async def read(self) -> bytes:
        """Wait for at least one byte."""

    def traffic(self) -> Traffic: ...

    async def close(self) -> None: ...


class TcpMeter:
    """The kernel's own count for a TCP connection. Once that has closed, the last count stands."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._traffic = connection, Traffic()

    def read(self) -> Traffic:
        with suppress(OSError, ValueError):  # asyncio and uvloop differ on a closed socket
            raw = self._connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_COUNTERS.size)
            sent, received, segments_out, segments_in = _TCP_COUNTERS.unpack(raw)
            self._traffic = Traffic(sent, received, segments_out + segments_in)
        return self._traffic


def take_up(connection: socket.socket) -> TcpMeter:
    """Have the connection drop what it has not delivered when it is closed, and count what it carries.

    Or else the kernel goes on sending, and a command from before a cut could run after our next read-back.
    """
    with suppress(OSError, ValueError):  # it has closed already
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return TcpMeter(connection)


class Trusted(NamedTuple):
    """A host key or a certificate that a host presents."""

    kind: str
    fingerprint: str
    file: Path
    new_text: str | None  # of the file, with this pinned; None if it already is
    replaces: bool


@contextmanager
def reaching(login: Login) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Unreachable(f"cannot reach {login.where}: no answer in {CONNECT_SECONDS} s") from None
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)
        raise Unreachable(f"cannot reach {error.filename or login.where}: {cause.lower()}") from None
