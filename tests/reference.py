"""A plain first-match evaluator of policies as they are written, and random policies to try it on.

It shares no code with the product.
"""

from fnmatch import fnmatchcase
from functools import cache
from ipaddress import ip_address, ip_network

from tests.wire import Packet

MATCH_FIELDS = {
    "source",
    "destination",
    "source_except",
    "destination_except",
    "service",
    "source_port",
    "established",
    "service_except",
    "tcp_flags",
    "in_interface",
    "in_interface_except",
    "out_interface",
    "out_interface_except",
}


def listed(value):
    return value if isinstance(value, list) else [value]


@cache
def has_address(entry, text):
    if entry == "any":
        return True
    address, first = ip_address(text), ip_address(entry.replace("-", "/").split("/")[0])
    if address.version != first.version:
        return False
    if "-" in entry:
        return first <= address <= ip_address(entry.split("-")[1])
    mask = entry.partition("/")[2]
    if mask and not mask.isdecimal():
        return int(address) & int(ip_address(mask)) == int(first) & int(ip_address(mask))
    return address in ip_network(entry, strict=False)


def has_port(entry, port):
    ends = str(entry).split("-")
    return int(ends[0]) <= port <= int(ends[-1])


def has_service(entry, packet):
    protocol, *details = entry.split("/")
    return protocol == packet.protocol and all(map(has_port, details, (packet.port, packet.code)))


def has_flags(test, packet):
    return packet.protocol == "tcp" and all(
        (word[1:] in packet.flag.split()) == (word[0] == "+") for word in test.split()
    )


def matches(rule, packet):
    for side in ("source", "destination"):
        address = getattr(packet, side)
        if not any(has_address(entry, address) for entry in listed(rule.get(side, "any"))):
            return False
        if any(has_address(entry, address) for entry in listed(rule.get(f"{side}_except", []))):
            return False
    if "service" in rule and not any(has_service(entry, packet) for entry in listed(rule["service"])):
        return False
    if "source_port" in rule and not (
        packet.protocol in ("tcp", "udp")
        and any(has_port(e, packet.source_port) for e in listed(rule["source_port"]))
    ):
        return False
    if any(has_service(entry, packet) for entry in listed(rule.get("service_except", []))):
        return False
    if "tcp_flags" in rule and not any(has_flags(test, packet) for test in listed(rule["tcp_flags"])):
        return False
    leaves = "inside" if packet.enters == "outside" else "outside"
    for field, name in (("in_interface", packet.enters), ("out_interface", leaves)):
        if not any(fnmatchcase(name, pattern) for pattern in listed(rule.get(field, "*"))):
            return False
        if any(fnmatchcase(name, pattern) for pattern in listed(rule.get(f"{field}_except", []))):
            return False
    return "established" not in rule or has_flags("+ack", packet) or has_flags("+rst", packet)


def order(policy):
    rules = policy["rules"]
    is_block = all(
        rule["action"] != "permit"
        and {"any"} != {*listed(rule.get("source", "any")), *listed(rule.get("destination", "any"))}
        for rule in rules
    )
    catch_all = rules[-1].keys() & MATCH_FIELDS == {"source"} and rules[-1]["source"] == "any"
    return -policy.get("priority", 100), 0 if is_block else 2 if catch_all else 1, policy["name"]


def decide(policies, packet):
    """The deciding policy's name, rule index and action, or None."""
    direction = "inbound" if packet.enters == "outside" else "outbound"
    for policy in sorted(policies, key=order):
        if policy.get("direction", "both") in ("both", direction):
            for index, rule in enumerate(policy["rules"]):
                if rule["action"] != "limit" and matches(rule, packet):
                    return policy["name"], index, rule["action"]
    return None


def passes(policies, packet):
    decision = decide(policies, packet)
    return decision is None or decision[2] == "permit"


class Dice:
    """Draws from a small space, so that rules overlap often."""

    PORTS = (22, 23, 53, 80, 443, 1000, 1500, 2000, 2001)

    def __init__(
        self, random, actions=("permit", "deny", "deny", "reject"), masks=(4, 6), sizes=(1, 1, 1, 2, 5, 25)
    ):
        self.random, self.actions, self.masks, self.sizes = random, actions, masks, sizes

    def host(self, family):
        number = self.random.randrange(256)
        return f"203.0.113.{number}" if family == 4 else str(ip_address("2001:db8::") + (number << 60))

    def entry(self, family):
        host, kind = self.host(family), self.random.randrange(10)
        if kind < 5:
            return host
        if kind < 8:
            return f"{host}/{self.random.randint(25, 31) + (0 if family == 4 else 36)}"
        if kind == 8 or family not in self.masks:
            return "-".join(sorted([host, self.host(family)], key=ip_address))
        mask = self.random.choice([0x0F, 0x55, 0x81, 0xC3])
        return (
            f"{host}/255.255.255.{mask}"
            if family == 4
            else f"{host}/{ip_address((1 << 128) - (1 << 68) | mask << 60)}"
        )

    def addresses(self, families):
        return [self.entry(f) for f in families for _ in range(self.random.choice(self.sizes))]

    def service(self, protocols):
        protocol, ports = self.random.choice(protocols), sorted(self.random.sample(self.PORTS, 2))
        if protocol == "gre" or self.random.random() < 0.15:
            return protocol
        if protocol.startswith("icmp"):
            return f"{protocol}/{self.random.choice([0, 8] if protocol == 'icmp' else [128, 129])}"
        return (
            f"{protocol}/{ports[0]}-{ports[1]}"
            if self.random.random() < 0.3
            else f"{protocol}/{self.random.choice(ports)}"
        )

    def rule(self, block):
        chance = self.random.random
        families = self.random.choice([[4], [4], [6], [4, 6]])
        rule = {"action": self.random.choice([a for a in self.actions if not block or a != "permit"])}
        sides = self.random.choice(
            [["source"], ["source"], ["destination"], ["source", "destination"], []][: 5 - block]
        )
        for side in sides:
            rule[side] = self.addresses(families)
        if chance() < 0.2:
            rule[self.random.choice(["source_except", "destination_except"])] = [self.entry(families[0])]
        protocols = [
            "tcp",
            "tcp",
            "udp",
            "gre",
            *("icmp" if family == 4 else "icmpv6" for family in families),
        ]
        if chance() < 0.1:
            rule["established"], protocols = True, ["tcp"]
        if chance() < 0.1:
            rule["source_port"] = self.random.choice([53, "1024-65535", [22, "1000-2000"]])
            protocols = [p for p in protocols if p in ("tcp", "udp")]
        if chance() < 0.4 or not sides:
            rule["service"] = [self.service(protocols) for _ in range(self.random.randint(1, 3))]
        return rule | ({"log": True} if chance() < 0.1 else {})

    def policy(self, name):
        block = self.random.random() < 0.5
        rules = [self.rule(block) for _ in range(self.random.randint(1, 2 if block else 6))]
        if "source" in rules[0] and self.random.random() < 0.3:  # neighbours that are read as one
            rules[1:1] = [rules[0] | {"source": entry} for entry in self.addresses([4])]
        if not block and self.random.random() < 0.25:
            rules.append({"action": self.random.choice(self.actions), "source": "any"})
        direction = self.random.choice(["both", "both", "inbound", "outbound"])
        return {
            "name": name,
            "priority": self.random.choice([50, 100, 100, 200]),
            "direction": direction,
            "rules": rules,
        }

    def edit(self, policy):
        """The same policy with other addresses, so that sets are edited in place."""
        rules = [dict(rule) for rule in policy["rules"]]
        for rule in rules:
            if isinstance(rule.get("source"), list) and self.random.random() < 0.7:
                rule["source"] = [*rule["source"][1:], self.entry(6 if ":" in rule["source"][0] else 4)]
        return policy | {"rules": rules}

    def packet(self):
        family = self.random.choice([4, 4, 6])
        protocol = self.random.choice(
            ["tcp", "tcp", "tcp", "udp", "udp", "gre", "icmp" if family == 4 else "icmpv6"]
        )
        port = self.random.choice({"icmp": [0, 8], "icmpv6": [128, 129]}.get(protocol, self.PORTS))
        flag = self.random.choice(["syn", "syn", "ack", "rst", "fin"])
        source_port, enters = (
            self.random.choice([22, 53, 1500, 40000]),
            self.random.choice(["outside", "inside"]),
        )
        return Packet(self.host(family), self.host(family), protocol, port, source_port, flag, enters)
