"""Changes under continuous traffic. With --full: 3,000 on Linux, and 200 on a router."""

import random
from ipaddress import ip_network

from agentsvc.client import ApiError
from tests import reference
from tests.traffic import flowing
from tests.wire import Packet

# For each family: a source that is always permitted, one that the rule sets always deny, and one that they
# permit and a block always covers.
SOURCES = {4: ("100.200.0.1", "100.200.0.2", "241.77.3.9"), 6: ("2001:db9::1", "2001:db9::2", "3fff:7::9")}
SERVERS = {4: "203.0.113.10", 6: "2001:db8:ffff::10"}
LENGTHS = {4: (32, 31, 28, 25, 24, 21, 16, 13, 9), 6: (128, 127, 112, 65, 64, 48, 33, 32)}
GOOD, BAD, COVERED = ([sources[n] for sources in SOURCES.values()] for n in range(3))
PACKETS = [Packet(source, SERVERS[family], "udp", 9) for family in SOURCES for source in SOURCES[family]]


def rule_set(dice):
    """Random rules, among which the packets get their verdicts in a different way each time."""
    chance = dice.random

    def padded(sources):
        more = [f"242.{chance.randrange(256)}.0.{n * 2}" for n in range(chance.choice((0, 0, 12, 30)))]
        return {"source": sources + more} | chance.choice(({}, {"service": "udp/9"}, {"service": "udp"}))

    permit, deny = {"action": "permit", **padded(GOOD + COVERED)}, {"action": "deny", **padded(BAD)}
    deciding = chance.choice(
        (
            [deny],
            [permit, deny],
            [deny, permit],
            [permit, {"action": "deny", "source": "any"}],
            [deny, {"action": "permit", "source": "any"}],
            [permit, {"action": "deny", "source": ["100.200.0.0/16", "2001:db9::/32"]}],
            [{"action": "deny", "source": ["100.200.0.0/24", "2001:db9::/64"], "source_except": GOOD}],
        )
    )
    others = (dice.rule(False) for _ in range(chance.choice((0, 4, 12))))
    rules = [rule for rule in others if not any(reference.matches(rule, packet) for packet in PACKETS)]
    places = sorted(chance.randint(0, len(rules)) for _ in deciding)
    for place, rule in reversed(list(zip(places, deciding, strict=True))):
        rules.insert(place, rule)
    return {"name": "rules", "direction": chance.choice(("both", "inbound")), "rules": rules}


def cover(chance):
    prefixes = [ip_network((s[2], chance.choice(LENGTHS[f])), strict=False) for f, s in SOURCES.items()]
    return {"name": "cover", "rules": [{"action": "deny", "source": list(map(str, prefixes))}]}


def test_no_denied_packet_leaks_and_no_permitted_one_is_lost(site, full):
    chance, is_router = random.Random(7), bool(site.device.profile)
    dice = reference.Dice(chance, actions=("permit", "deny"), masks=(4,), sizes=(1, 1, 2, 4))
    left = total = (200 if is_router else 3000) if full else (10 if is_router else 60)
    site.enforce({"action": "deny", "source": BAD}, name="rules")
    site.api.apply(cover(chance))
    with flowing(site, PACKETS) as counts:
        while left:
            try:
                deployment = site.api.apply(rule_set(dice) if left % 2 else cover(chance))["deployment"]
            except ApiError as error:
                assert "leaves no" in str(error) or "can match no packet" in str(error)
                continue
            [result] = deployment["devices"]
            assert result["status"] == "enforced", result
            left -= bool(result["added"] or result["removed"])
    print(f"{site.name}: {total} changes, {counts}")
    assert counts["sent"] > total
    assert counts["arrived"] == [counts["sent"], 0, 0] * 2
