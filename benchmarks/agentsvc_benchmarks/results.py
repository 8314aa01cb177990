"""One row of `bench-deploy`."""

from dataclasses import dataclass, field
from typing import Any

from agentsvc_drivers.cpu import CpuLoad
from agentsvc_drivers.transports.stream import Traffic

_HEADER_BYTES = 14 + 20 + 32  # Ethernet, IPv4, and TCP with timestamps


@dataclass
class Row:
    platform: str
    transport: str
    agent: str
    rules: int
    emulated: bool = False
    seconds: float | None = None
    rounds_seconds: list[float] = field(default_factory=list)
    bytes_sent: int | None = None
    bytes_total: int | None = None
    mean_packet_bytes: float | None = None
    cpu_percent: CpuLoad | None = None
    verified: bool = False
    probes: dict[str, Any] | None = None
    error: str | None = None
    not_measured: dict[str, str] = field(default_factory=dict)

    def count(self, traffic: Traffic | None) -> None:
        if traffic is None:
            self.not_measured["bytes_total"] = (
                "this transport opens connections whose bytes cannot be counted"
            )
            return
        self.bytes_sent = traffic.sent
        self.bytes_total = traffic.sent + traffic.received + traffic.packets * _HEADER_BYTES
        if traffic.packets:
            self.mean_packet_bytes = round(self.bytes_total / traffic.packets, 1)
        else:
            self.not_measured["mean_packet_bytes"] = "the local transport sends no packets"
