"""Real packets, in network namespaces that have no link to this machine's network."""

import os
import select
import shutil
import socket
from contextlib import ExitStack
from functools import partial

import pytest

from agentsvc_benchmarks.lab.sandbox import PATH, LabError, Sandbox
from agentsvc_benchmarks.lab.topology import LabDevice, network_script
from tests.router.harness import PROFILES, running, session

DEVICE = LabDevice("router", "ios", 1)
INTERFACES = {f"GigabitEthernet0/{port}": name for port, name in enumerate(["outside", "inside", "mgmt"])}
FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
WAIT = 0.15  # packets cross the links within the call that sends them, so this is ample


class Network:
    def __init__(self, sandbox, console):
        self.sandbox, self.console = sandbox, console

    def socket(self, node, version, kind):
        with self.sandbox.entered(node):
            return socket.socket(FAMILIES[version], kind)

    def bind(self, *entries, version=4, interface="Gi0/0", direction="in"):
        opening, binding = {
            4: ("ip access-list extended V4", "ip access-group V4"),
            6: ("ipv6 access-list V6", "ipv6 traffic-filter V6"),
        }[version]
        self.console.configure(opening, *entries, f"interface {interface}", f"{binding} {direction}")

    def passes(self, port, version=4, source="outside", target="inside", size=1):
        """Whether a UDP datagram arrives."""
        address = (
            DEVICE.address("outside", version, 1) if target == "router" else DEVICE.address(target, version)
        )
        with (
            self.socket(source, version, socket.SOCK_DGRAM) as sender,
            self.socket(target, version, socket.SOCK_DGRAM) as receiver,
        ):
            receiver.bind((address, port))
            sender.sendto(bytes(size), (address, port))
            return bool(select.select([receiver], [], [], WAIT)[0])

    def connects(self, source, target):
        with (
            self.socket(source, 4, socket.SOCK_STREAM) as client,
            self.socket(target, 4, socket.SOCK_STREAM) as server,
        ):
            server.bind((DEVICE.address(target), 0))
            server.listen()
            client.settimeout(WAIT)
            return not client.connect_ex(server.getsockname())

    def pings(self):
        with self.sandbox.entered("outside"), socket.socket(type=socket.SOCK_RAW, proto=1) as raw:
            raw.sendto(bytes.fromhex("0800f7ff00000000"), (DEVICE.address("inside"), 0))
            return bool(select.select([raw], [], [], WAIT)[0])


@pytest.fixture(scope="module", params=PROFILES)
def lab(request):
    if os.geteuid() or not all(shutil.which(tool, path=PATH) for tool in ("nft", "ip")):
        pytest.skip("filtering needs root, nftables and iproute2")
    with ExitStack() as stack:
        try:
            sandbox = stack.enter_context(Sandbox.create(""))
        except LabError as error:
            pytest.skip(str(error))
        sandbox.run(None, "\n".join(network_script([DEVICE], None)))
        settings = {"host": DEVICE.management, "interfaces": INTERFACES, "profile": request.param}
        router = stack.enter_context(running(partial(sandbox.command, "router"), **settings))
        with sandbox.entered("service"):
            console = stack.enter_context(session(router))
        network = Network(sandbox, console)
        network.profile = request.param
        assert any(network.passes(9, 6) for _ in range(30))
        yield network


@pytest.fixture
def network(lab):
    lab.console.exchange("configure terminal revert timer 99\rend\r", r"end\r\nRouter#")
    yield lab
    assert "Rollback Done" in lab.console.run("configure revert now")


def test_addresses_come_from_the_kernel(network):
    assert "Internet address is 198.18.0.1/32" in network.console.run("show ip interface Gi0/2")
    assert "2001:2:0:2001::1" in network.console.run("show ipv6 interface brief")


def test_only_a_list_with_entries_denies(network):
    network.console.configure("interface Gi0/0", "ip access-group V4 in")
    assert network.passes(1)
    network.bind("permit udp any any eq 2")
    assert [network.passes(1), network.passes(2), network.passes(1, 6)] == [False, True, True]
    assert not network.passes(1, target="router")
    network.bind("no 10")
    assert network.passes(1)


def test_edits_keep_the_order_and_the_counters(network):
    network.bind("deny udp any any eq 1 2", "permit udp any any range 1 5")
    assert network.passes(3)
    network.bind(
        "15 deny udp any any gt 3", "5 permit udp any any lt 2", "no 10", "12 deny udp any any neq 3 4"
    )
    assert [network.passes(port) for port in (1, 2, 3, 4)] == [True, False, True, False]
    assert "range 1 5 (2 matches)" in network.console.run("show ip access-lists V4")


def test_a_long_list_keeps_its_order_and_counters_through_edits_in_the_middle(network):
    network.bind(*(f"{('deny', 'permit')[port % 2]} udp any any eq {port}" for port in range(1, 502)))
    assert [network.passes(port) for port in (3, 4, 5)] == [True, False, True]
    network.bind("no 30", "no 50", "2505 permit udp any any range 2 4", "2495 deny udp any any range 3 3")
    assert [network.passes(port) for port in (1, 2, 3, 5)] == [True, False, False, False]
    shown = network.console.run("show ip access-lists V4 | include match")
    assert [int(line.split()[0]) for line in shown.splitlines()] == [10, 20, 40, 2495]


def test_outbound_lists_skip_what_the_router_sends(network):
    network.bind("deny ip any any", interface="Gi0/1", direction="out")
    assert [network.passes(1), network.passes(1, source="router")] == [False, True]


def test_established_and_icmp(network):
    network.bind("permit tcp any any established", "permit icmp any any echo-reply")
    assert [network.connects("inside", "outside"), network.connects("outside", "inside")] == [True, False]
    assert not network.pings()
    network.bind("permit 1 any any 8 0 log")
    assert network.pings()


def test_a_standard_list_with_a_non_contiguous_wildcard(network):
    lists = ["access-list 1 permit 198.0.1.0 0.255.0.254", "access-list 2 permit 198.0.1.1 0.255.0.254"]
    network.console.configure(*lists, "interface Gi0/0", "ip access-group 1 in")
    assert network.passes(1)
    network.console.configure("interface Gi0/0", "ip access-group 2 in")
    assert not network.passes(1)


@pytest.mark.parametrize("version", [4, 6])
def test_later_fragments_skip_a_deny_with_ports_and_match_a_permit(network, version):
    network.bind("deny udp any any neq 7", "permit udp any any eq 7", "permit icmp any any", version=version)
    assert network.passes(7, version, size=3000)
    network.bind("sequence " * (version == 6) + "5 deny udp any any fragments", version=version)
    assert [network.passes(7, version, size=3000), network.passes(7, version)] == [False, True]


def test_a_list_that_overflows_the_tcam_drops_everything(network):
    network.console.run("emulator set tcam_entries 1")
    network.bind("permit udp any any", "permit ip any any")
    assert not network.passes(1)
    network.console.run("emulator set tcam_entries")
    assert network.passes(1)


def test_only_classic_ios_permits_neighbour_discovery_unasked(network):
    network.bind("permit udp 2001:2::/48 any", version=6)
    network.sandbox.run("outside", "ip -6 neighbour flush all")
    assert network.passes(1, 6) == (network.profile == "ios15")
