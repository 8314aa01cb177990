"""Sends crafted packets into one side of a lab device, and sees which come out of the other."""

import ipaddress
import os
import select
import socket
import struct
from typing import NamedTuple

PROTOCOLS = {"icmp": 1, "tcp": 6, "udp": 17, "gre": 47, "icmpv6": 58, "sctp": 132}
FLAGS = {"syn": 0x02, "rst": 0x04, "ack": 0x10, "fin": 0x01, "psh": 0x08, "urg": 0x20}


class Packet(NamedTuple):
    source: str
    destination: str
    protocol: str = "tcp"
    port: int = 80  # or the ICMP type
    source_port: int = 40000
    flag: str = "syn"  # or several, with spaces between
    enters: str = "outside"
    code: int = 0


def checksum(data):
    total = sum(struct.unpack(f"!{len(data) // 2}H", data))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return ~total & 0xFFFF


def build(packet, payload):
    """The Ethernet type and the IP packet."""
    source, destination = (ipaddress.ip_address(address).packed for address in packet[:2])
    number, ports = PROTOCOLS[packet.protocol], struct.pack("!HH", packet.source_port, packet.port)
    body, at = {
        "tcp": (
            ports
            + struct.pack(
                "!IIBBHHH", 1, 1, 5 << 4, sum(FLAGS[flag] for flag in packet.flag.split()), 1000, 0, 0
            ),
            16,
        ),
        "udp": (ports + struct.pack("!HH", 8 + len(payload), 0), 6),
        "sctp": (ports + bytes(8), None),
        "gre": (bytes(4), None),
    }.get(packet.protocol) or (struct.pack("!BB6x", packet.port, packet.code), 2)
    body += payload
    if at:
        pseudo = b"" if number == 1 else source + destination + struct.pack("!HH", number, len(body))
        body = body[:at] + struct.pack("!H", checksum(pseudo + body)) + body[at + 2 :]
    if len(source) == 16:
        return 0x86DD, struct.pack("!IHBB", 6 << 28, len(body), number, 64) + source + destination + body
    header = struct.pack("!BBHIBBH", 0x45, 0, 20 + len(body), 0, 64, number, 0) + source + destination
    return 0x0800, header[:10] + struct.pack("!H", checksum(header)) + header[12:] + body


class Wire:
    """Whatever enters the device on one side is routed to the other, whatever its destination."""

    def __init__(self, lab, device):
        self.port, self.sockets, self.gateways = f"path{device.number}", {}, {}
        script = []
        for table, (side, far) in enumerate((("outside", "inside"), ("inside", "outside")), 100):
            with lab.entered(side):
                self.sockets[side] = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0)
            self.sockets[side].bind((self.port, 3))
            self.sockets[side].setsockopt(socket.SOL_SOCKET, 33, 1 << 25)  # SO_RCVBUFFORCE
            self.gateways[side] = bytes.fromhex(self._mac(lab, device.name, side).replace(":", ""))
            for family in (4, 6):
                host, ip = device.address(far, family), f"ip -{family}"
                script += [
                    f"{ip} neighbour replace {host} lladdr {self._mac(lab, far, self.port)} dev {far}",
                    f"{ip} route add default via {host} table {table}",
                    f"{ip} rule add iif {side} table {table}",
                ]
        lab.sandbox.run(device.name, "\n".join(script))

    @staticmethod
    def _mac(lab, node, interface):
        return lab.sandbox.run(node, f"cat /sys/class/net/{interface}/address").strip()

    def passes(self, *packets):
        """For each packet, whether it came out. A veth pair delivers within the sending call."""
        tag, seen = os.urandom(8), set()
        while backlog := select.select(self.sockets.values(), [], [], 0)[0]:  # a full buffer would lose ours
            backlog[0].recv(1)
        for index, packet in enumerate(packets):
            kind, data = build(packet, tag + struct.pack("!I", index))
            self.sockets[packet.enters].sendto(data, (self.port, kind, 0, 0, self.gateways[packet.enters]))
        while len(seen) < len(packets) and (ready := select.select(self.sockets.values(), [], [], 0.02)[0]):
            for side, each in self.sockets.items():
                if each in ready:
                    data, (_, _, direction, *_) = each.recvfrom(2000)
                    index = int.from_bytes(data[-4:])
                    if (
                        data[-12:-4] == tag
                        and direction == socket.PACKET_HOST
                        and packets[index].enters != side
                    ):
                        seen.add(index)
        return [index in seen for index in range(len(packets))]

    def close(self):
        for each in self.sockets.values():
            each.close()
