"""The traffic of the closed-loop example. Its sockets are made inside the lab, and every loop has an end."""

import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

from agentsvc_benchmarks.lab import DEVICES, Lab

DEVICE = DEVICES[0]
SERVER, CLIENT, ATTACKER = (
    DEVICE.address("inside"),
    DEVICE.address("outside"),
    DEVICE.address("outside", host=66),
)
LINK_MBPS, CLIENT_MBPS, FLOOD_MBPS = 20, 10, 40
_SO_MAX_PACING_RATE = 47
_PORT, _PACKET_BYTES, _LONGEST_SECONDS = 9000, 1250, 60
_SENT_AT = struct.Struct("d")


class Arrival(NamedTuple):
    at: float
    source: str
    size: int
    sent_at: float | None = None  # of a flood packet


class Traffic:
    """A good client uploads over TCP all the time. It shares the server's slow link with the flood."""

    def __init__(self, lab: Lab) -> None:
        self.arrivals: list[Arrival] = []  # as the server sees them
        self._lab, self._stack, self._done = lab, ExitStack(), threading.Event()
        self._deadline = time.monotonic() + _LONGEST_SECONDS

    def __enter__(self) -> Self:
        lab, keep = self._lab, self._stack.enter_context
        lab.sandbox.run("outside", f"ip link set path{DEVICE.number} gso_max_segs 1")  # no 64 kB bursts
        lab.sandbox.run("outside", f"ip address add {ATTACKER}/24 dev path{DEVICE.number}")
        lab.sandbox.run(
            DEVICE.name, f"tc qdisc add dev inside root tbf rate {LINK_MBPS}mbit burst 32k latency 10ms"
        )
        with lab.entered("inside"):
            listener, self._sink = keep(socket.create_server((SERVER, _PORT))), keep(_udp(SERVER, _PORT))
        with lab.entered("outside"):
            self._client = keep(socket.create_connection((SERVER, _PORT), 5, (CLIENT, 0)))
            self._flooder = keep(_udp(ATTACKER, 0))
        self._client.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, CLIENT_MBPS * 10**6 // 8)
        self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # every kernel has it
        self._upload = keep(listener.accept()[0])
        for each in (self._sink, self._client, self._upload):
            each.settimeout(0.1)
        for step in (self._send_upload, self._receive_upload, self._receive_flood):
            self._repeat(step)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._stack.close()

    def flood(self, until: threading.Event) -> None:
        gap, due = _PACKET_BYTES * 8 / (FLOOD_MBPS * 1e6), time.monotonic()

        def step() -> None:
            nonlocal due
            due = max(due + gap, time.monotonic() - 0.005)
            time.sleep(max(0, due - time.monotonic()))
            if not until.is_set():
                self.knock()

        self._repeat(step)

    def knock(self) -> None:
        """Send one packet as the attacker."""
        self._flooder.sendto(_SENT_AT.pack(time.monotonic()).ljust(_PACKET_BYTES), (SERVER, _PORT))

    def _repeat(self, step: Callable[[], None]) -> None:
        def run() -> None:
            while not self._done.is_set() and time.monotonic() < self._deadline:
                with suppress(TimeoutError):
                    step()

        thread = threading.Thread(target=run)
        thread.start()
        self._stack.callback(thread.join)

    def _send_upload(self) -> None:
        self._client.send(bytes(1 << 16))

    def _receive_upload(self) -> None:
        size = len(self._upload.recv(1 << 20))
        self.arrivals.append(Arrival(time.monotonic(), CLIENT, size))

    def _receive_flood(self) -> None:
        data, (source, _) = self._sink.recvfrom(2000)
        self.arrivals.append(Arrival(time.monotonic(), source, len(data), _SENT_AT.unpack_from(data)[0]))


def _udp(address: str, port: int) -> socket.socket:
    made = socket.socket(type=socket.SOCK_DGRAM)
    made.bind((address, port))
    return made
