"""Background load: a capture, rewritten to go from the probe host to the target and nowhere else.

Each IP packet keeps its time, its size and its flow. It becomes UDP to the discard port, with zeros for data,
so nothing that a capture holds can reach a service or leave the path.
"""

import gzip
import io
import random
import re
import socket
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

import dpkt

from agentsvc_benchmarks.firewall.hosts import Host
from agentsvc_drivers.errors import Unusable, one_line

MOST_PACKETS = 20_000  # a trial is over long before that many have been sent
_MOST_FRAMES = 10 * MOST_PACKETS
_LONGEST_SECONDS = 86_400
_MTU, _HEADERS, _ETHERNET, _DISCARD = 1500, 28, 14, 9
_DAMAGE = (dpkt.Error, struct.error, zlib.error, gzip.BadGzipFile, EOFError, MemoryError, ValueError)
_LINK_TYPES = {
    0: dpkt.loopback.Loopback,
    1: dpkt.ethernet.Ethernet,
    108: dpkt.loopback.Loopback,
    113: dpkt.sll.SLL,
    276: dpkt.sll2.SLL2,
    **dict.fromkeys(
        (12, 14, 101, 228, 229), lambda raw: (dpkt.ip6.IP6 if raw[0] >> 4 == 6 else dpkt.ip.IP)(raw)
    ),
}


class Packet(NamedTuple):
    time: float
    size: int  # from the IP header on
    flow: int


class Capture(NamedTuple):
    name: str
    packets: list[Packet]

    def __str__(self) -> str:
        count, seconds = len(self.packets), self.packets[-1].time - self.packets[0].time
        size = sum(each.size + _ETHERNET for each in self.packets)
        rate = f", recorded at {size * 8 / seconds / 1e6:.2f} Mbit/s" if seconds else ""
        return f"{self.name}: {count:,} packets with a mean frame of {size / count:,.0f} bytes{rate}"


class Route(NamedTuple):
    interface: str
    source: str
    target: str
    own_mac: str
    next_mac: str
    mtu: int = _MTU


def generated() -> Capture:
    """The simple IMIX sizes (7 of 40 bytes, 4 of 576, 1 of 1,500), at random times, 500 a second."""
    chance, count = random.Random(1), 3000
    times = accumulate(chance.expovariate(500) for _ in range(count))
    sizes = chance.choices((40, 576, 1500), (7, 4, 1), k=count)
    packets = [Packet(time, size, chance.randrange(200)) for time, size in zip(times, sizes, strict=True)]
    return Capture("Generated", packets)


def read(path: Path) -> Capture:
    """The first IP packets of a pcap or pcapng file, gzipped if its name says so. Raises ValueError."""
    packets: list[Packet] = []
    file: Any
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            reader = dpkt.pcap.UniversalReader(file)
        except _DAMAGE:
            raise ValueError(f"{path} is not a pcap or pcapng file") from None
        if not (decode := _LINK_TYPES.get(reader.datalink())):
            kinds = "Ethernet, Linux cooked, loopback or raw IP"
            raise ValueError(f"{path} has link type {reader.datalink()}, and not {kinds}")
        try:
            packets.extend(islice(_packets(reader, decode), MOST_PACKETS))
        except (dpkt.NeedData, EOFError):  # a capture that was cut short is good as far as it goes
            pass
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged after {len(packets):,} packets: {error}") from None
    if len(packets) < 2:
        raise ValueError(f"{path} has fewer than two IP packets")
    return Capture(path.name, sorted(packets))


def route(host: Host, target: str) -> Route:
    """tcpreplay writes whole frames, so it must be told what the host's own stack would know."""
    said = host.run(
        f"echo >/dev/udp/{target}/{_DISCARD}\n"  # so that the host looks up its next hop
        f"r=$(ip -oneline route get {target}); d=${{r#* dev }}; d=${{d%% *}}\n"
        f"n={target}; case $r in *' via '*) n=${{r#* via }}; n=${{n%% *}};; esac\n"
        'for _ in {1..20}; do ip neighbour show to $n dev "$d" | grep -q lladdr && break; sleep 0.1; done\n'
        'echo $r; ip -oneline link show dev "$d"; ip neighbour show to $n dev "$d"'
    )
    pattern = r" dev ([\w.-]+) .*?src ([\d.]+).* mtu (\d+) .*link/ether (\S+).*lladdr (\S+)"
    if not (found := re.search(pattern, said, re.DOTALL)):
        raise Unusable(f"tcpreplay needs an Ethernet route from the probe host to {target}: {one_line(said)}")
    return Route(found[1], found[2], target, found[4], found[5], min(int(found[3]), _MTU))


def rewritten(packets: Sequence[Packet], way: Route) -> bytes:
    """A packet above the MTU, as a host with offloads records them, becomes several."""
    file = io.BytesIO()
    writer = dpkt.pcap.Writer(file, snaplen=65535)
    ethernet = bytes.fromhex((way.next_mac + way.own_mac).replace(":", "") + "0800")
    ends = {"src": socket.inet_aton(way.source), "dst": socket.inet_aton(way.target)}
    pieces = ((each, sent) for each in packets for sent in range(0, each.size, way.mtu))
    for packet, sent in islice(pieces, MOST_PACKETS):
        data = bytes(max(min(packet.size - sent, way.mtu) - _HEADERS, 0))
        udp = dpkt.udp.UDP(sport=1024 + packet.flow % 60_000, dport=_DISCARD, ulen=8 + len(data), data=data)
        ip = dpkt.ip.IP(p=socket.IPPROTO_UDP, data=udp, **ends)
        writer.writepkt(ethernet + bytes(ip), 1 + min(packet.time - packets[0].time, _LONGEST_SECONDS))
    return file.getvalue()


def _packets(reader: Iterable[tuple[float, bytes]], decode: Callable[[bytes], Any]) -> Iterator[Packet]:
    for time, frame in islice(reader, _MOST_FRAMES):
        try:
            layer = decode(frame)
        except (dpkt.Error, IndexError):
            continue
        while isinstance(layer, dpkt.Packet) and not isinstance(layer, dpkt.ip.IP | dpkt.ip6.IP6):
            layer = layer.data
        if isinstance(layer, dpkt.Packet):
            # The header has the size, even where only the start of the packet was kept.
            size = layer.len if isinstance(layer, dpkt.ip.IP) else layer.plen + 40
            ports = (getattr(layer.data, end, 0) for end in ("sport", "dport"))
            flow = zlib.crc32(layer.src + layer.dst + struct.pack("HH", *ports))
            yield Packet(float(time), size or len(layer), flow)
