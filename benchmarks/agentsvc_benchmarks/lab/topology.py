"""The lab's hosts, addresses and links.

outside ── device ── inside        One outside and one inside host serve all the devices, with
             │                     an address on each path. Device N routes between 198.18.N.0/24
          service                  and 198.19.N.0/24, and is managed at 198.18.0.N.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

SERVICE = "198.18.0.254"
PROBE_HOST = "198.18.0.253"  # the outside host, as the service reaches it
HOSTS = ("service", "outside", "inside")
Side = Literal["outside", "inside"]


class LabDevice(NamedTuple):
    name: str
    platform: str
    number: int
    transport: str = "ssh"
    profile: Literal["ios15", "iosxe17"] | None = None  # of an emulated router

    @property
    def management(self) -> str:
        return f"198.18.0.{self.number}"

    def address(self, side: Side, family: int = 4, host: int = 2) -> str:
        """By default the address of the host on that side. The device itself is host 1."""
        if family == 4:
            return f"198.{18 if side == 'outside' else 19}.{self.number}.{host}"
        subnet = (0x1000 if side == "outside" else 0x2000) + self.number
        return f"2001:2:0:{subnet:x}::{host:x}"


DEVICES = (
    LabDevice("fw-nft", "linux_nftables", 1),
    LabDevice("fw-ipt", "linux_iptables", 2),
    LabDevice("rt-ios", "cisco_ios", 3, "telnet", "ios15"),
    LabDevice("rt-xe", "cisco_ios", 4, "ssh", "iosxe17"),
)


def network_script(devices: Sequence[LabDevice], link_bits: int | None) -> Iterator[str]:
    for node in (*HOSTS, *(device.name for device in devices)):
        forwards = int(node not in HOSTS)
        settings = (
            f"ipv4/ip_forward={forwards} ipv6/conf/all/forwarding={forwards} ipv6/conf/default/accept_dad=0"
            " ipv4/conf/all/rp_filter=0 ipv4/conf/default/rp_filter=0"
        )
        yield f"ip netns add {node}; ip -n {node} link set lo up"
        each = "echo ${s#*=} >/proc/sys/net/${s%=*}"
        yield f"ip netns exec {node} sh -c 'for s in {settings}; do {each}; done'"
    yield from _management_link("outside", "outside", PROBE_HOST, link_bits)
    for device in devices:
        port = f"path{device.number}"
        yield from _management_link(device.name, port, device.management, link_bits)
        sides: tuple[tuple[Side, Side], ...] = (("outside", "inside"), ("inside", "outside"))
        for side, far in sides:
            yield from _link((device.name, side), (side, port), link_bits)
            for family, length in ((4, 24), (6, 64)):
                gateway = device.address(side, family, 1)
                yield f"ip -n {device.name} address add {gateway}/{length} dev {side}"
                yield f"ip -n {side} address add {device.address(side, family)}/{length} dev {port}"
                yield f"ip -n {side} route add {device.address(far, family, 0)}/{length} via {gateway}"


def _management_link(node: str, port: str, address: str, link_bits: int | None) -> Iterator[str]:
    yield from _link(("service", port), (node, "mgmt"), link_bits)
    yield f"ip -n service address add {SERVICE} peer {address} dev {port}"
    yield f"ip -n {node} address add {address} peer {SERVICE} dev mgmt"


def _link(one: tuple[str, str], other: tuple[str, str], bits: int | None) -> Iterator[str]:
    yield f"ip link add name {one[1]} netns {one[0]} type veth peer name {other[1]} netns {other[0]}"
    for node, port in (one, other):
        yield f"ip -n {node} link set dev {port} up"
        if bits:
            yield f"tc -n {node} qdisc add dev {port} root {shaper(bits)}"


def shaper(bits: int) -> str:
    """With a bucket of 2 ms, so that a short push cannot slip through unshaped."""
    return f"tbf rate {bits}bit burst {max(3200, bits // 4000)} latency 50ms"
