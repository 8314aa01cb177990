"""Dry runs, the optimiser, traces, unused rules and block lists through a running service."""

import json
import threading

import pytest

from agentsvc.client import ApiError
from agentsvc.worker import Worker
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"


def test_a_dry_run_says_which_packets_change_among_all_the_policies(fleet):
    fleet.start(protected=["192.0.2.0"])
    fleet.enforce({"action": "permit", "source": "192.0.2.128/25"}, name="friends", priority=200)
    reply = fleet.api.apply(
        {"name": "new", "rules": [{"action": "deny", "source": "192.0.2.0/24"}]}, dry_run=True
    )
    for result in reply["deployment"]["devices"]:
        [change] = result["verdicts"]["changes"]
        assert (change["before"], change["after"]) == ("unmatched", "deny")
        assert change["packets"] == {
            "source": "192.0.2.1-192.0.2.127",
            "destination": "any",
            "service": "any",
        }
        assert change["rule_after"] == {"policy": "new", "rule": 0}
    assert (
        fleet.api.call("POST", f"/devices/{fleet.name}/trace", json=change["example"])["decided_by"] is None
    )
    exempt = {"name": "new", "rules": [{"action": "deny", "in_interface": "lo"}]}
    assert fleet.api.apply(exempt, dry_run=True)["deployment"]["devices"][0]["verdicts"]["equivalent"]
    printed = fleet.cli("withdraw", "friends", "--dry-run").stdout
    assert "# permit -> unmatched" in printed
    assert "# entries afterwards: " in printed


def test_an_analysis_that_cannot_finish_holds_nothing_up(fleet, monkeypatch):
    entered, release, apart, replies = threading.Event(), threading.Event(), Worker.run, []

    def held_back(worker, job, seconds):
        entered.set()
        release.wait(30)
        return apart(worker, job, 0.000001)

    monkeypatch.setattr(Worker, "run", held_back)
    policy = {"name": "slow", "rules": [{"action": "deny", "source": B}]}
    fleet.start()
    waiting = threading.Thread(target=lambda: replies.append(fleet.api.apply(policy, dry_run=True)))
    waiting.start()
    assert entered.wait(30)
    fleet.enforce({"action": "deny", "source": A})
    assert not replies
    release.set()
    waiting.join()
    result = replies[0]["deployment"]["devices"][0]
    assert result["verdicts"] is None and result["commands"]
    assert "takes more than" in result["not_measured"]["verdicts"]
    reply = fleet.api.apply(policy | {"optimize": True})
    assert reply["deployment"]["status"] == "enforced" and reply["notes"][0].startswith("not optimised")


def test_an_optimised_policy_fits_and_survives_a_restart_and_a_rollback(xe):
    rules = [
        {"action": "deny", "source": f"192.0.2.{n}", "service": f"tcp/{p}"}
        for n in range(32)
        for p in (22, 23)
    ]
    rules = [rule | {"destination": SERVER} for rule in rules]
    xe.start(capacity=40)
    with pytest.raises(ApiError, match="optimize: true"):
        xe.enforce(*rules)
    xe.enforce(*rules, optimize=True)
    xe.start(capacity=40)
    xe.enforce({"action": "deny", "source": B})
    assert "from 64 to 1 " in xe.api.roll_back("test")["notes"][0]
    assert xe.wire.passes(*(Packet(A, SERVER, port=port) for port in (22, 23, 24))) == [False, False, True]
    traced = xe.cli("trace", "--device", xe.name, "--source", A, "--destination", SERVER, "--port", 23)
    assert traced.stdout == "deny: test rules[15], owned by admin\n"


def test_unused_rules_come_from_the_hit_counters(site):
    site.enforce(
        {"action": "permit", "source": A, "service": "tcp/1111"},
        {"action": "deny", "source": B, "service": "tcp/2222"},
    )
    site.wire.passes(Packet(A, SERVER, port=1111))
    checked = site.cli("check", "--device", site.name, "--json")
    [unused] = json.loads(checked.stdout)["findings"]
    assert (checked.returncode, unused["policy"], "2222" in unused["rule"]) == (1, "test", True)


def test_a_block_list_is_one_policy_that_the_next_file_replaces(fleet, tmp_path):
    fleet.start()
    packets = Packet(A, SERVER), Packet(B, SERVER), Packet("10.1.1.1", SERVER)
    for text, expected in (
        (f"# feed\r\n{A}\r\n10.0.0.0/8\r\n", [False, True, True]),
        (B, [True, False, True]),
    ):
        (tmp_path / "feed.txt").write_text(text)
        assert fleet.cli("block", "--file", tmp_path / "feed.txt", "--ttl", "1h").returncode == 0
        assert fleet.wire.passes(*packets) == expected
    assert fleet.api.get("/policies/list-default-feed")["expires_at"]
