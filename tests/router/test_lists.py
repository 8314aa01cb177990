import re

import pytest

from tests.router.harness import PROFILES, recording, session

RELEASES = {"ios15": "ios15.9", "iosxe17": "iosxe17.18"}
both = pytest.mark.parametrize("profile", PROFILES)


@pytest.mark.parametrize(
    ("profile", "name"),
    [(profile, f"ipv{version}_duplicates") for profile in PROFILES for version in (4, 6)]
    + [("iosxe17", "unbind_wrong_name")],
)
def test_recorded_dialogues(console, profile, name):
    recorded = recording(f"config__{name}__{RELEASES[profile]}.txt")
    steps = re.findall(r"(.+)\n((?:.*\n)*?)(host\d+\S+#)\n?", recorded)
    console.configure(f"hostname {steps[0][2][:6]}")
    console.run("configure terminal")
    console.run("interface Gi0/0")
    for line, answer, prompt in steps:
        assert console.exchange(line + "\r").replace("\r\n", "\n") == f"{line}\n{answer}{prompt}"


@pytest.mark.parametrize("profile", ["iosxe17"])
@pytest.mark.parametrize(
    "name", ["show_ip_access-lists__port_names__iosxe17.18.txt", "show_access-lists__extended.txt"]
)
def test_recorded_listings_read_back_the_same(console, name):
    listing = re.sub(r" \(\d+ matches\)", "", recording(name)).strip() + "\n"
    console.configure(*listing.replace("Extended IP access list", "ip access-list extended").splitlines())
    names = re.findall(r"access list (\S+)", listing)
    assert "".join(console.run(f"show ip access-lists {name}") for name in names) == listing


@pytest.mark.parametrize(
    ("kind", "typed", "shown"),
    [
        (
            "ip access-list extended",
            "deny 6 10.5.5.5 0.0.0.255 any eq 23",
            "10 deny tcp 10.5.5.0 0.0.0.255 any eq telnet",
        ),
        (
            "ip access-list extended",
            "p 0 10.0.0.1 0.0.0.0 1.2.3.4 255.255.255.255",
            "10 permit ip host 10.0.0.1 any",
        ),
        (
            "ip access-list extended",
            "permit icmp any any 3 4 log",
            "10 permit icmp any any packet-too-big log",
        ),
        (
            "ip access-list extended",
            "permit tcp any eq 80 135 host 10.0.0.1 est",
            "10 permit tcp any eq www 135 host 10.0.0.1 established",
        ),
        (
            "ip access-list standard",
            "deny 10.0.10.0 0.255.0.255",
            "10 deny   10.0.10.0, wildcard bits 0.255.0.255",
        ),
        (
            "ipv6 access-list",
            "deny 58 2001:2::a/64 2001:2::b/128 128",
            "deny icmp 2001:2::/64 host 2001:2::B echo-request sequence 10",
        ),
    ],
)
def test_the_device_rewrites_what_is_typed(console, kind, typed, shown):
    console.configure(f"{kind} A", typed)
    assert console.run("show access-lists A").splitlines()[1] == f"    {shown}"


@both
def test_running_config_and_numbers_after_a_rollback(console, profile):
    console.configure("ip access-list extended A", "remark why", "5 deny ip any any")
    console.configure("ipv6 access-list B", "permit ipv6 any any", "sequence 15 deny tcp any any")
    expected = {
        "ios15": " remark why\n deny   ip any any\nipv6 access-list B\n permit",
        "iosxe17": " 5 remark why\n 5 deny   ip any any\nipv6 access-list B\n sequence 10 permit",
    }
    assert console.run("sh run | section access-list") == (
        f"ip access-list extended A\n{expected[profile]} ipv6 any any\n sequence 15 deny tcp any any\n"
    )
    console.exchange("configure terminal revert timer 99\rend\rconfigure revert now\r", r"Done\s+Router#")
    assert console.run("show ip access-lists A | include deny").split()[0] == (
        "10" if profile == "ios15" else "5"
    )


def test_numbered_lists(console):
    console.configure(*(f"access-list 101 permit tcp any any eq {port}" for port in (1, 2, 3)))
    console.configure("ip access-list extended 101", "no 20", "ip access-list resequence 101 100 5")
    assert console.run("show access-lists 101 | exclude list") == (
        "    100 permit tcp any any eq 1\n    105 permit tcp any any eq 3\n"
    )
    console.configure("no access-list 101 permit tcp any any eq 1")
    assert console.run("show access-lists") == ""


def test_standard_lists_put_hosts_first_and_refuse_covered_ones(console):
    console.configure("access-list 1 permit 10.0.0.0 0.0.0.255", "access-list 1 deny host 10.0.1.1")
    assert console.run("show access-lists").splitlines()[1] == "    20 deny   10.0.1.1"
    console.run("conf t")
    assert "existing rule at sequence num 10" in console.run("access-list 1 deny 10.0.0.1")


def test_only_an_empty_ipv4_list_stays_and_names_are_shared(console):
    console.configure("ip access-list extended A", "ipv6 access-list B")
    assert console.run("show access-lists") == "Extended IP access list A\n"
    console.run("conf t")
    assert "conflicts" in console.run("ipv6 access-list A")


@pytest.mark.parametrize("profile", ["iosxe17"])
def test_built_in_lists_are_not_in_the_configuration(console):
    assert "preauth_v4" in console.run("show ip access-lists")
    assert "preauth_v4" not in console.run("show running-config")


def test_bindings_are_shown(console):
    console.configure("int g0/1", "ip access-group A in", "ip access-group B in", "ipv6 traffic-filter C out")
    assert console.run("show ip interface Gi0/1 | include access list") == (
        "  Outgoing access list is not set\n  Inbound  access list is B\n"
    )
    assert "  Outgoing access list C\n" in console.run("show ipv6 interface")
    assert " ip access-group B in\n" in console.run("show running-config interface gig 0/1")


def test_a_long_list_typed_ahead(console):
    console.configure("ip access-list extended A", *(f"deny udp any any eq {port}" for port in range(3000)))
    assert console.run("show ip access-lists A").endswith("    30000 deny udp any any eq 2999\n")


def test_the_revert_timer_rolls_back_unless_confirmed(router, console):
    change = "configure terminal revert timer {}\raccess-list {} permit any\rend\r"
    console.exchange(change.format(99, 1) + "configure confirm\r", r"confirm\r\nRouter#")
    assert "No Rollback Confirmed Change pending" in console.run("show archive config rollback timer")
    assert "rolling to:flash:archive-" in console.exchange(change.format(2, 2), r"rolling to:\S+\s")
    with session(router) as other:
        assert other.run("show access-lists | include list") == "Standard IP access list 1\n"


def test_the_revert_timer_needs_the_archive_and_is_device_wide(router, console):
    console.exchange("configure terminal revert timer 99\rno archive\rend\r", r"end\r\nRouter#")
    assert console.run("show archive") == " Archive feature not enabled\n"
    assert "Turn config archive on" in console.run("configure terminal revert timer 1")
    console.configure("archive", "path flash:x")
    with session(router) as other:
        assert "already activated" in other.run("configure terminal revert timer 1")
        assert other.run("configure confirm") == ""
