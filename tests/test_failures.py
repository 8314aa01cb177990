"""Ways in which other tools fail their users, in pushing and in blocks that do not hold, on each platform.

Those of a router's terminal are in test_dialogue.py and in test_ios.py's test_an_awkward_terminal.
"""

import time
from contextlib import closing, suppress

import pytest

from agentsvc_drivers.ios.cli import TIMER_MINUTES, Terminal
from agentsvc_drivers.ios.platform import Ios
from agentsvc_drivers.linux import revert
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_drivers.linux.platform import Linux
from tests.conftest import WIPE, eventually, hosts
from tests.test_linux import connect, new_socket
from tests.test_linux_recovery import TIMERS
from tests.traffic import flowing
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, DENY_B = {"action": "deny", "source": A}, {"action": "deny", "source": B}
FROM_A, FROM_B = Packet(A, SERVER), Packet(B, SERVER)


@pytest.fixture
def sent(monkeypatch):
    """Every line that is sent to change a device."""
    lines = []

    async def configure(self, blocks, original=Terminal.configure):
        lines.extend(line for block in blocks for line in block.lines)
        await original(self, blocks)

    monkeypatch.setattr(Terminal, "configure", configure)
    for kind in (NftTools, IptablesTools):

        async def load(self, batch, *more, original=kind.load):
            lines.extend(batch.lines)
            return await original(self, batch, *more)

        monkeypatch.setattr(kind, "load", load)
    return lines


def test_replacing_the_list_that_permits_our_own_connection_disturbs_no_packet(site):
    ours = "GigabitEthernet0/2" if site.device.profile else "mgmt"
    site.start(interfaces={"outside": ["GigabitEthernet0/0" if site.device.profile else "outside", ours]})

    def replace(first):
        denies = ({"action": "deny", "source": host, "service": "tcp"} for host in hosts(150, first))
        site.enforce(
            *denies,
            {"action": "permit", "source": B},
            {"action": "deny", "source": "any"},
            direction="inbound",
        )

    replace(240)
    with flowing(site, [FROM_A, FROM_B]) as counts:
        replace(241)
    assert counts["arrived"] == [0, counts["sent"]]
    assert [event["detail"]["error"] for event in site.events("device")] == [None]


def test_an_entry_that_must_move_is_still_there(site):
    permit = {"action": "permit", "service": "tcp/1"}
    site.enforce(DENY_A, permit)
    with flowing(site, [FROM_A, FROM_B]) as counts:
        site.enforce(permit, DENY_A)
    assert counts["arrived"] == [0, counts["sent"]]
    assert site.wire.passes(FROM_A._replace(port=1)) == [True]


def test_the_second_and_third_time_send_nothing(site, sent):
    site.enforce({"action": "deny", "service": "tcp/23"})
    sent.clear()
    site.enforce({"action": "deny", "service": "tcp/23"})
    site.start().enforce({"action": "deny", "service": "tcp/23"})
    assert sent == []


def test_a_refused_line_is_named_and_the_rules_are_restored(site, monkeypatch):
    site.enforce({"action": "permit", "source": B}, DENY_A)
    if site.device.profile:
        site.misbehave(refuse="3003")
    for kind in (NftTools, IptablesTools):

        async def spoil(self, batch, *more, load=kind.load):
            lines = [line.replace(" 3003 ", " 3003x ") for line in batch.lines]
            return await load(self, batch._replace(lines=lines), *more)

        monkeypatch.setattr(kind, "load", spoil)
    rules = [{"action": ("deny", "permit")[n % 2], "service": f"tcp/{3001 + n}"} for n in range(5)]
    deployment = site.api.apply({"name": "test", "rules": rules})["deployment"]
    assert (deployment["status"], "3003" in deployment["devices"][0]["error"]) == ("failed", True)
    assert site.wire.passes(FROM_A, Packet("192.0.2.9", SERVER, port=3001)) == [False, True]


def test_a_host_that_drops_by_default_keeps_its_own_rules_and_our_connection(linux):
    linux.run("iptables -A INPUT -p tcp --dport 22 -j ACCEPT; iptables -P INPUT DROP")
    own = linux.run("iptables -S")
    for port in (1, 2):
        linux.enforce({"action": "permit", "service": f"tcp/{port}"}, DENY_A)
    linux.withdraw()
    linux.api.act_on(linux.name, "release")
    assert linux.run("iptables -S") == own


def test_a_change_is_still_there_after_the_length_of_its_revert_timer(site, monkeypatch):
    monkeypatch.setattr(revert, "TIMER_SECONDS", 3.5)
    if site.device.profile:
        site.misbehave(minute_seconds=4 / TIMER_MINUTES)
    site.enforce({"action": "deny", "service": "tcp/80"})
    site.stop()
    time.sleep(4.3)
    assert site.wire.passes(FROM_A) == [False]
    if site.device.profile:
        assert "No Rollback" in site.ios("show archive config rollback timer")
    else:
        assert site.run(TIMERS) == ""


def test_a_block_stops_an_open_stream_that_is_accepted_as_established(site):
    if not site.device.profile:
        site.run("iptables -I FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT")
    site.enforce({"action": "permit", "established": True}, name="baseline")
    with closing(new_socket(site, "outside")) as client:
        client.connect((site.device.address("inside"), 80))
        site.enforce({"action": "deny", "source": site.device.address("outside")})
        client.send(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(TimeoutError):
            client.recv(1)


def test_one_senders_expiry_does_not_lift_anothers_block(site, set_forward):
    site.start().client("short").block([A, B], {"ttl": "10m"})
    site.client("long").block([A], {"ttl": "1h"})
    set_forward(600)
    eventually(lambda: site.wire.passes(FROM_B) == [True] and len(site.events("expire")) == 2)
    assert site.wire.passes(FROM_A) == [False]


def test_the_fifth_block_on_a_device_with_room_for_four_is_refused_openly(site):
    site.enforce(DENY_B)
    site.start(capacity=site.state()["entries"] + 4)
    replies = [site.api.block([host])["replies"][0]["deployment"] for host in hosts(5)]
    assert [reply["status"] for reply in replies] == ["enforced"] * 4 + ["partial"]
    assert "its capacity is" in replies[4]["devices"][0]["error"]
    assert site.wire.passes(*(Packet(host, SERVER) for host in hosts(5))) == [False] * 4 + [True]


def test_a_long_expiry_holds_and_one_that_passes_in_the_queue_is_never_sent(site, sent):
    site.start().api.act_on(site.name, "pause")
    long, short = (site.api.block([host], {"ttl": ttl})["replies"][0] for host, ttl in ((A, "30d"), (B, 0.2)))
    eventually(lambda: site.status_of(short) == "superseded")
    site.api.act_on(site.name, "resume")
    eventually(lambda: site.status_of(long) == "enforced")
    assert (site.wire.passes(FROM_A), B in str(sent)) == ([False], False)


def test_a_batch_that_removes_an_entry_that_has_gone_still_adds_the_other(site):
    site.enforce({"action": "deny", "source": [A, *hosts(3)]})
    if site.device.profile:
        rule = next(r["rule"] for r in site.api.get(f"/devices/{site.name}/rules")["rules"] if A in r["rule"])
        site.configure("ip access-list extended {}".format(*rule.split()), f"no {rule.split()[1]}")
    else:
        site.edit_set("delete", A)
    assert site.wire.passes(FROM_A) == [True]
    site.enforce({"action": "deny", "source": [B, *hosts(3)]})
    assert site.wire.passes(FROM_A, FROM_B) == [True, False]


def test_rules_that_a_reboot_lost_are_put_back_and_reported(site, monkeypatch):
    for platform in (Linux, Ios):
        monkeypatch.setattr(platform, "check_seconds", 0.3)
    site.enforce(DENY_A)
    with suppress(EOFError):
        site.ios("emulator reload") if site.device.profile else site.run(WIPE)
    [event] = eventually(lambda: site.events("drift"))
    assert (event["device"], site.wire.passes(FROM_A)) == (site.name, [False])
    assert site.state()["drift_repaired_at"]


def test_a_restart_with_many_ipv6_blocks_removes_and_sends_nothing(site, sent, full):
    """With --full, 100,000: each a policy of its own on Linux, and a thousand to a policy on a router."""
    site.start().api.act_on(site.name, "pause")  # the emulator takes long over edits inside a long list
    for batch in range(100 if full else 1):
        addresses = [f"2001:db8:{batch:x}::{n:x}:1" for n in range(1000 if full else 300)]
        if site.device.profile:
            site.api.apply({"rules": [{"action": "deny", "source": addresses}]}, wait=0)
        else:
            site.api.block(addresses, wait=0)
    site.api.act_on(site.name, "resume")
    eventually(lambda: not site.state()["pending"], 600)
    entries, started = site.state()["entries"], time.monotonic()
    assert entries >= (100_000 if full else 300)
    sent.clear()
    site.start(wait=False)
    eventually(lambda: site.state()["entries"] == entries, 600)
    print(
        f"{site.name}: {entries} entries checked {time.monotonic() - started:.1f} s after the restart began"
    )
    assert sent == []


def test_protected_and_private_addresses_are_spared_on_every_way_in(site):
    feed = ["192.0.2.0/24", "10.0.0.0/8", "127.0.0.0/8", "198.18.0.0/24"]
    api = site.start(protected=["192.0.2.10"]).api
    api.put_network("shared", [B])
    for source in (feed, "own", "shared"):
        api.apply({"networks": {"own": feed}, "rules": [{"action": "deny", "source": source}]})
    api.put_network("shared", feed)
    api.block([feed[0], feed[3]])
    site.client("ids").apply({"rules": [{"action": "deny", "source": feed, "service": "tcp"}]})
    assert (site.state()["policies"], site.state()["pending"]) == (6, 0)
    assert site.wire.passes(FROM_A, Packet("192.0.2.10", SERVER), Packet("10.1.1.1", SERVER)) == [
        False,
        True,
        True,
    ]
    assert (
        connect(site, site.name, "127.0.0.1", 22)
        == connect(site, "service", site.device.management, 22)
        == "open"
    )
