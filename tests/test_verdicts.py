"""Posted policies against real packets, on every platform."""

import pytest

from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
A6, B6, SERVER6 = "2001:db8::1", "2001:db8:2::1", "2001:db8:1::10"
DENY_THE_REST = {"action": "deny", "source": "any"}


def permit_only(site, *rules):
    site.enforce(*({"action": "permit", **rule} for rule in rules), DENY_THE_REST, direction="inbound")


def test_a_deny_drops_packets_until_it_is_deleted(site):
    packets = [Packet(A, SERVER), Packet(B, SERVER), Packet(A6, SERVER6), Packet(B6, SERVER6)]
    assert site.wire.passes(*packets) == [True] * 4
    result = site.enforce({"action": "deny", "source": [A, A6]})
    assert site.wire.passes(*packets) == [False, True, False, True]
    assert result["added"] >= 2
    site.withdraw()
    assert site.wire.passes(*packets) == [True] * 4


def test_a_service_of_one_family_does_not_become_any_in_the_other(site):
    permit_only(site, {"service": "icmpv6"}, {"service": "tcp/22"})
    assert site.wire.passes(
        Packet(A, SERVER, port=23),
        Packet(A, SERVER, "icmp", 8),
        Packet(A, SERVER, port=22),
        Packet(A6, SERVER6, "icmpv6", 128),
    ) == [False, False, True, True]


def test_an_address_of_one_family_does_not_become_any_in_the_other(site):
    permit_only(site, {"source": "192.0.2.0/24"})
    assert site.wire.passes(Packet(A6, SERVER6), Packet(A, SERVER)) == [False, True]


def test_no_match_is_lost_in_rendering(site):
    permit_only(site, {"destination": SERVER, "service": "tcp/443"})
    packets = Packet(A, SERVER, port=22), Packet(A, B, port=443), Packet(A, SERVER, port=443)
    assert site.wire.passes(*packets) == [False, False, True]


def test_protocols_stay_paired_with_their_ports(site):
    permit_only(site, {"service": ["tcp/22", "udp/53"]})
    packets = [Packet(A, SERVER, protocol, port) for protocol in ("tcp", "udp") for port in (22, 53)]
    assert site.wire.passes(*packets) == [True, False, False, True]


@pytest.mark.parametrize("width", [0, 1])
def test_sixteen_scattered_ports_all_work(site, width):
    ports = range(1000, 1160, 10)
    permit_only(site, {"service": [f"tcp/{port}-{port + width}" for port in ports]})
    assert site.wire.passes(*(Packet(A, SERVER, port=port + width) for port in ports)) == [True] * 16
    assert site.wire.passes(*(Packet(A, SERVER, port=port + 2) for port in ports)) == [False] * 16


def test_established_adds_no_ports(site):
    permit_only(site, {"service": "tcp/22", "established": True})
    assert site.wire.passes(
        Packet(A, SERVER, port=5000, flag="ack"),
        Packet(A, SERVER, port=22, flag="syn"),
        Packet(A, SERVER, port=22, flag="ack"),
        Packet(A, SERVER, port=22, flag="rst"),
    ) == [False, False, True, True]


def test_ports_keep_their_numbers(site):
    permit_only(site, {"service": ["tcp/5001", "udp/135", "tcp/514", "udp/514"]})
    packets = [Packet(A, SERVER, protocol, port) for protocol in ("tcp", "udp") for port in (5001, 135, 514)]
    assert site.wire.passes(*packets) == [True, False, True, False, True, True]


def test_a_quota_is_not_a_permit(linux):
    linux.enforce({"action": "limit", "source": [A, B], "rate": "10Mbps"}, {"action": "deny", "source": A})
    assert linux.wire.passes(Packet(A, SERVER), Packet(B, SERVER)) == [False, True]


def test_a_range_blocks_all_of_its_addresses(site):
    site.enforce({"action": "deny", "source": ["203.0.113.0/24", "192.0.2.200-192.0.2.210"]})
    sources = ["203.0.113.77", "192.0.2.199", "192.0.2.200", "192.0.2.210", "192.0.2.211"]
    assert site.wire.passes(*(Packet(source, B) for source in sources)) == [False, True, False, False, True]


@pytest.mark.parametrize("placement", ["ingress", "egress"])
def test_directions(site, placement):
    site.start(placement=placement)
    site.enforce({"action": "deny", "service": "tcp/1"}, name="in", direction="inbound")
    site.enforce({"action": "deny", "service": "tcp/2"}, name="out", direction="outbound")
    site.enforce({"action": "deny", "service": "tcp/3"}, name="both")
    packets = [
        Packet(A, SERVER, port=port, enters=side) for side in ("outside", "inside") for port in (1, 2, 3)
    ]
    assert site.wire.passes(*packets) == [False, True, False, True, False, False]


def test_priority_then_blocks_then_catch_alls_then_names(site):
    site.enforce({"action": "permit", "source": "any"}, name="a-catch-all")
    site.enforce({"action": "permit", "source": [A, B], "service": "tcp/1"}, name="b")
    site.enforce({"action": "deny", "service": ["tcp/1", "tcp/2"]}, name="c")
    site.enforce({"action": "deny", "source": B}, name="z-block")
    site.enforce({"action": "permit", "service": "tcp/9"}, name="z-high", priority=101)
    packets = [
        Packet(A, SERVER, port=1),
        Packet(A, SERVER, port=2),
        Packet(B, SERVER, port=1),
        Packet(B, SERVER, port=9),
    ]
    assert site.wire.passes(*packets) == [True, False, False, True]


def test_two_claims_on_one_address_are_independent(site):
    site.enforce({"action": "deny", "source": "192.0.2.0/24"}, name="wide")
    site.enforce({"action": "deny", "source": A}, name="first")
    site.enforce({"action": "deny", "source": A}, name="second")
    site.withdraw("wide")
    site.withdraw("first")
    assert site.wire.passes(Packet(A, SERVER), Packet("192.0.2.8", SERVER)) == [False, True]
    site.withdraw("second")
    assert site.wire.passes(Packet(A, SERVER)) == [True]


def test_denying_everything_leaves_the_service_in_control(site):
    site.enforce(DENY_THE_REST, direction="both", priority=1000)
    assert site.wire.passes(Packet(A, SERVER), Packet(A6, SERVER6, enters="inside")) == [False, False]
    site.start()  # a new login
    site.withdraw()
    assert site.wire.passes(Packet(A, SERVER), Packet(A6, SERVER6, enters="inside")) == [True, True]


def test_protected_addresses_are_carved_out_of_blocks(site):
    own, near = site.device.address("outside", host=1), site.device.address("outside", host=9)
    site.start(protected=["192.0.2.10"])
    feed = ["192.0.2.0/24", "10.0.0.0/8", "10.1.2.3", "127.0.0.0/8", "224.0.0.0/3", f"{own}/24"]
    reply = site.api.apply({"rules": [{"action": "deny", "source": feed}]})
    sources = ["192.0.2.9", "192.0.2.10", "10.9.9.9", "10.1.2.3", near]
    assert site.wire.passes(*(Packet(source, SERVER) for source in sources)) == [
        False,
        True,
        True,
        False,
        False,
    ]
    assert all(text in " ".join(reply["notes"]) for text in ("192.0.2.10", "10.0.0.0/8", "224.0.0.0/4", own))
    site.enforce({"action": "deny", "source": ["192.0.2.10", B], "source_port": "1024-65535"})
    assert site.wire.passes(Packet("192.0.2.10", SERVER), Packet(B, SERVER)) == [True, False]
    site.enforce({"action": "deny", "source": "192.0.2.10"}, protect=False)
    assert site.wire.passes(Packet("192.0.2.10", SERVER)) == [False]


def test_protection_opens_no_hole_in_a_baseline(site):
    site.start(protected=[A])
    site.enforce({"action": "permit", "service": "tcp/1"}, {"action": "deny", "source": "192.0.2.0/24"})
    assert site.wire.passes(Packet(A, SERVER)) == [False]
