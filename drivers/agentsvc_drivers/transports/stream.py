"""What every transport offers."""

import socket
import struct
from typing import NamedTuple, Protocol

_TCP_COUNTERS = struct.Struct("120xQQII")  # of Linux's tcp_info: bytes acknowledged and received, segments


class Traffic(NamedTuple):
    """What a connection has carried. Bytes are TCP payload, encryption included."""

    sent: int = 0
    received: int = 0
    packets: int = 0

    def since(self, earlier: "Traffic") -> "Traffic":
        return Traffic(*(now - then for now, then in zip(self, earlier, strict=True)))


class Stream(Protocol):
    """Raises Unreachable when the connection fails or ends."""

    async def write(self, data: bytes) -> None: ...

    async def read(self) -> bytes:
        """Wait for at least one byte."""

    def traffic(self) -> Traffic: ...

    async def close(self) -> None: ...


def tcp_traffic(connection: socket.socket) -> Traffic:
    """The kernel's own count for a TCP connection."""
    raw = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_COUNTERS.size)
    sent, received, segments_out, segments_in = _TCP_COUNTERS.unpack(raw)
    return Traffic(sent, received, segments_out + segments_in)
