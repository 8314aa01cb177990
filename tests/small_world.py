"""Random rules whose edges are so few that every kind of packet can be tried."""

from itertools import product

from agentsvc_policies.errors import InputError
from agentsvc_policies.parsing import check_document, parse_policy
from tests import reference
from tests.wire import Packet

_TRANSPORTS = [
    *(
        ("tcp", port, sport, flag, 0)
        for port, sport, flag in product((1, 2, 3), (7, 8), ("syn", "ack", "syn ack", ""))
    ),
    *(("udp", port, sport, "", 0) for port, sport in product((1, 3), (7, 8))),
    *(("icmp", kind, 0, "", code) for kind, code in ((3, 0), (3, 4), (8, 0))),
    ("gre", 0, 0, "", 0),
]
PACKETS = [
    Packet(f"192.0.2.{source}", f"203.0.113.{destination}", protocol, port, sport, flag, enters, code)
    for source, destination, (protocol, port, sport, flag, code), enters in product(
        (4, 5, 6, 7, 9), (1, 9), _TRANSPORTS, ("outside", "inside")
    )
]
_CHOICES = {
    "destination": (0.25, ["203.0.113.1"]),
    "source_except": (0.1, ["192.0.2.5", "192.0.2.6/31"]),
    "service": (
        0.6,
        ["tcp", "tcp", "tcp/1", "tcp/2", "tcp/1-2", ["tcp/1", "udp/1"], "udp", "icmp/3", "icmp/3/4"],
    ),
    "service_except": (0.12, ["tcp", "tcp/1", "icmp/3/4"]),
    "source_port": (0.12, ["7"]),
    "tcp_flags": (0.2, ["+syn", "+syn -ack", "-syn", ["+ack", "+syn"]]),
    "in_interface": (0.1, ["outside"]),
    "in_interface_except": (0.1, ["outside"]),
    "log": (0.08, [True]),
}
_SOURCES = [
    *["0.0.0.0/0"] * 2, "192.0.2.4", "192.0.2.5", "192.0.2.4/31", "192.0.2.6/31", "192.0.2.4/30",
    "192.0.2.5-192.0.2.6", ["192.0.2.4", "192.0.2.7"], "192.0.2.4/255.255.255.253",
]  # fmt: skip


def read(rules, **fields):
    document = check_document({"name": "test", "direction": "both", "rules": rules} | fields)
    return document, parse_policy(document, protected=False)


def random_rule(random, actions=("permit", "deny"), without=()):
    while True:
        rule = {"action": random.choice(actions), "source": random.choice(_SOURCES)}
        for field, (chance, values) in _CHOICES.items():
            if random.random() < chance and field not in without:
                rule[field] = random.choice(values)
        if rule["action"] == "limit":
            rule["rate"] = "1Mbps"
        try:
            read([rule])
        except InputError:
            continue
        return rule


def matched(rule):
    """The places in PACKETS of those that the rule matches."""
    return {place for place, packet in enumerate(PACKETS) if reference.matches(rule, packet)}


def from_example(example):
    enters = "outside" if example.get("in_interface") == "outside" else "inside"
    ports = example.get("port", 0), example.get("source_port", 0)
    flags, code = example.get("tcp_flags", ""), example.get("code", 0)
    return Packet(example["source"], example["destination"], example["protocol"], *ports, flags, enters, code)
