"""Imported rules, and the match fields that they need, against real packets."""

import re
from ipaddress import ip_address
from random import Random

import pytest

from agentsvc.client import ApiError
from agentsvc_benchmarks.router.rules import read_rule
from agentsvc_benchmarks.router.words import Words
from tests import reference
from tests.conftest import WIPE
from tests.small_world import PACKETS, random_rule
from tests.test_import import DATA, imported, needs_data
from tests.wire import Packet

A, SERVER, A6, SERVER6 = "192.0.2.7", "203.0.113.10", "2001:db8::1", "2001:db8:1::10"
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 47: "gre"}


def wrong(site, packets, expected):
    found = [
        seen
        for start in range(0, len(packets), 2000)
        for seen in site.wire.passes(*packets[start : start + 2000])
    ]
    return [p for p, seen, wanted in zip(packets, found, expected, strict=True) if seen != wanted]


def test_flags_codes_negation_and_interfaces(site):
    random = Random(7)
    without = ("in_interface", "in_interface_except", "service_except") if site.device.profile else ()
    for _ in range(2 if site.device.profile else 6):
        rules = [random_rule(random, without=without) for _ in range(12)]
        rules = [rule for rule in rules if rule["source"] != "0.0.0.0/0" or "service" in rule]
        direction = random.choice(["both", "inbound", "outbound"])
        site.enforce(*rules, direction=direction)
        policy = {"name": "test", "direction": direction, "rules": rules}
        assert wrong(site, PACKETS, [reference.passes([policy], p) for p in PACKETS]) == [], rules


def test_the_new_fields_in_ipv6(site):
    site.enforce(
        {"action": "deny", "service": "icmpv6/1", "service_except": "icmpv6/1/1-255"},
        {"action": "deny", "tcp_flags": "+fin"},
    )
    packets = [Packet(A6, SERVER6, "icmpv6", 1, code=code) for code in (0, 4)]
    packets += [Packet(A6, SERVER6, flag=flag) for flag in ("fin ack", "ack")]
    assert site.wire.passes(*packets) == [False, True, False, True]


@pytest.mark.parametrize("condition", [{"source_port": 53}, {"established": True}, {"tcp_flags": "+ack"}])
def test_rules_that_share_a_set_keep_their_other_conditions(linux, condition):
    rules = (
        {"action": "deny", "source": f"192.0.2.{n}", "service": f"tcp/{n}"} | condition for n in range(1, 12)
    )
    linux.enforce(*rules)
    assert linux.wire.passes(
        Packet(A, SERVER, port=7, source_port=53, flag="ack"), Packet(A, SERVER, port=7)
    ) == [False, True]


def test_interfaces_with_wildcards_and_exceptions(linux):
    linux.start(placement="egress")
    conditions = [
        {"out_interface": "in*"},
        {"out_interface": ["outside", "x"]},
        {"out_interface_except": ["inside", "x", "y*"]},
        {"out_interface": "in*", "out_interface_except": "inside"},
        {"in_interface": "out*", "in_interface_except": "outer"},
        {"in_interface_except": ["a", "o*"]},
    ]
    rules = [{"action": "deny", "service": f"tcp/{port}"} | each for port, each in enumerate(conditions, 1)]
    packets = [
        Packet(A, SERVER, port=port, enters=side) for port in range(1, 7) for side in ("outside", "inside")
    ]
    for direction in ("both", "inbound", "outbound"):
        linux.enforce(*rules, direction=direction)
        policy = {"name": "test", "direction": direction, "rules": rules}
        assert wrong(linux, packets, [reference.passes([policy], p) for p in packets]) == []


def test_what_a_platform_cannot_match_is_refused_by_name(site):
    refused = {"out_interface": {"out_interface": "inside"}, "in_interface": {"in_interface": "inside"}}
    if site.device.platform != "linux_nftables":
        refused["service_except"] = {"service_except": ["tcp", "udp"]}
    if site.device.profile:
        refused["tcp_flags"] = {"tcp_flags": "+syn -ack"}
    site.start()
    for field, condition in refused.items():
        with pytest.raises(ApiError, match=rf"rules\[0\]\.{field}"):
            site.enforce({"action": "deny"} | condition, direction="inbound")


def random_dump(random):
    def maybe(chance, *options):
        return (
            random.choice(["", "", "! "]) + random.choice(options) + " " if random.random() < chance else ""
        )

    rows = []
    for depth, chain in enumerate(("FORWARD", "one", "two")):
        for _ in range(6):
            text = maybe(0.5, "-s 192.0.2.4/31", "-s 192.0.2.5", "-s 192.0.2.4/255.255.255.253")
            text += maybe(0.3, "-d 203.0.113.1") + maybe(0.2, "-i outside") + maybe(0.2, "-o inside")
            text += random.choice(
                [
                    maybe(0.6, "-p tcp"),
                    "-p tcp -m multiport " + (maybe(1, "--ports 1,7", "--dports 1,3", "--sports 8:9")),
                    "-p tcp "
                    + maybe(0.6, "--dport 1:2", "--sport 7")
                    + maybe(0.5, "--syn", "--tcp-flags SYN,ACK ACK"),
                ]
            )
            jumps = [f"-{how} {to}" for to in ("one", "two")[depth:] for how in "jjg"]
            rows.append(
                f"-A {chain} {text}{random.choice(['-j ACCEPT', '-j DROP', '-j RETURN', '-j LOG', *jumps])}"
            )
    policy = random.choice(["ACCEPT", "DROP"])
    return "\n".join(
        ["*filter", f":FORWARD {policy} [0:0]", ":one - [0:0]", ":two - [0:0]", *rows, "COMMIT\n"]
    )


def test_an_imported_chain_gives_the_verdicts_that_the_kernel_gave_the_original(linux):
    random = Random(8)
    dumps, verdicts = [random_dump(random) for _ in range(8)], []
    for dump in dumps:
        linux.run(f"iptables-restore <<'END'\n{dump}END")
        verdicts.append(linux.wire.passes(*PACKETS))
    linux.run(WIPE)
    linux.start(placement="egress")
    for dump, expected in zip(dumps, verdicts, strict=True):
        linux.enforce(*imported(dump)["rules"], direction="both", path=imported(dump)["path"])
        assert wrong(linux, PACKETS, expected) == [], dump
    assert sum(0 < sum(each) < len(each) for each in verdicts) >= 5


def stanford_lists():
    """Each distinct list's file, name, and entries as the emulated router reads them."""
    found = {}
    for path in sorted((DATA / "cisco" / "stanford").iterdir()):
        lists, name, kind = {}, None, None
        for row in path.read_text().splitlines():
            if header := re.match(r"ip access-list (\w+) (\S+)", row):
                kind, name = header.groups()
            elif entry := re.match(r"(?:access-list (\d+))? (permit|deny) (.*)", row):
                if entry[1]:
                    name, kind = (
                        entry[1],
                        "extended" if int(entry[1]) // 100 in (1, *range(20, 27)) else "standard",
                    )
                lists.setdefault(name, []).append(read_rule(entry[2], Words(entry[3]), kind, False).rule)
        for name, rules in lists.items():
            document = imported(path.read_bytes(), name=name)
            found.setdefault((tuple(rules), str(document["rules"])), (document, rules))
    return found.values()


def has_port(ports, port):
    if ports is None:
        return True
    first = ports.numbers[0]
    return {"eq": port in ports.numbers, "gt": port > first, "range": first <= port <= ports.numbers[-1]}[
        ports.operator
    ]


def permits(rules, packet):
    source, destination = (int(ip_address(address)) for address in packet[:2])
    for rule in rules:
        if (
            source & rule.source.mask == rule.source.value
            and destination & rule.destination.mask == rule.destination.value
            and (not rule.protocol or _PROTOCOLS[rule.protocol] == packet.protocol)
            and has_port(rule.source_ports, packet.source_port)
            and has_port(rule.destination_ports, packet.port)
            and (not rule.established or packet.flag != "syn")
        ):
            return rule.action == "permit"
    return False


def edges(rule):
    """A packet inside the rule, and that packet with one field at or just past each of the rule's ends."""

    def addresses(address, usual):
        low, high = address.value, address.value + 2**32 - 1 - address.mask
        numbers = (low + (high - low & 0x00010101), low, high, low - 1, high + 1)
        return [str(ip_address(n % 2**32)) for n in numbers] if address.mask else [usual]

    def ports(chosen):
        near = [port + step for port in (chosen.numbers if chosen else ()) for step in (0, 1, -1)]
        return sorted((p for p in near if 0 <= p < 65536), key=lambda p: not has_port(chosen, p)) or [8]

    values = {
        "source": addresses(rule.source, A),
        "destination": addresses(rule.destination, SERVER),
        "protocol": [_PROTOCOLS[rule.protocol or 6], "tcp", "udp", "gre"],
        "source_port": ports(rule.source_ports),
        "port": ports(rule.destination_ports),
        "flag": ["ack", "syn", "rst"] if rule.established else ["syn"],
    }
    inside = Packet(**{field: own[0] for field, own in values.items()})
    return {inside._replace(**{field: value}) for field, own in values.items() for value in own}


@pytest.fixture(scope="module")
def stanford():
    cases = []
    for document, rules in stanford_lists():
        packets = sorted({packet for rule in rules for packet in edges(rule)})
        cases.append((document["rules"], {packet: permits(rules, packet) for packet in packets}))
    return cases


@needs_data
def test_stanford_lists_keep_their_verdicts(site, stanford, full):
    """All of them take a minute, so that needs --full."""
    site.start()
    sample = stanford if full else stanford[:: 15 if site.device.profile else 5]
    everything = sorted({packet for _, verdicts in sample for packet in verdicts})
    unroutable = set(wrong(site, everything, [True] * len(everything)))  # such as from 127.0.0.1
    assert len(unroutable) < len(everything) / 20
    for rules, verdicts in sample:
        site.enforce(*rules, direction="inbound")
        packets = [packet for packet in verdicts if packet not in unroutable]
        assert wrong(site, packets, [verdicts[packet] for packet in packets]) == [], rules
