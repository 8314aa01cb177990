"""Shared networks, confirmation, retries, guards, capacity, pauses and retention."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import requests
from sqlalchemy import text

from agentsvc.client import Client
from agentsvc.retention import Retention
from agentsvc.store.database import Database
from agentsvc_drivers.linux.platform import Linux
from agentsvc_drivers.probes import Prober, Reading
from tests.conftest import ADMIN, TOKEN, WIPE, eventually, hosts, refusal
from tests.wire import Packet

A, B, C, SERVER = "192.0.2.7", "198.51.100.7", "198.51.100.99", "203.0.113.10"
DENY_A, DENY_B = {"action": "deny", "source": A}, {"action": "deny", "source": B}
FROM_A, FROM_B = Packet(A, SERVER), Packet(B, SERVER)


def port(number):
    return {"name": "test", "rules": [{"action": "deny", "service": f"tcp/{number}"}]}


def open_ports(site):
    return [n for n in (1, 2, 3) if site.wire.passes(Packet(A, SERVER, port=n))[0]]


def test_moving_a_person_between_networks_redeploys_exactly_what_changes(site):
    api = site.start().api
    api.put_network("staff", [A, *hosts(20)])
    api.put_network("managers", hosts(20, 241))
    rules = [
        {"action": "permit", "source": "managers", "service": "tcp/80"},
        {"action": "deny", "source": ["staff", "managers"]},
    ]
    site.enforce(*rules, ttl="1h")
    site.enforce(DENY_B, name="other")
    before = api.get("/policies/test")
    assert site.wire.passes(FROM_A) == [False]
    changes = [api.put_network("managers", [A, *hosts(20, 241)]), api.put_network("staff", hosts(20))]
    results = [reply["deployment"]["devices"][0] for each in changes for reply in each["replies"]]
    assert [(r["status"], r["added"], r["removed"]) for r in results] == [
        ("enforced", 1, 0),
        ("enforced", 0, 0),
    ]
    assert api.put_network("staff", hosts(20)) == {"name": "staff", "version": 2, "replies": []}
    api = site.start().api
    assert site.wire.passes(FROM_A, FROM_A._replace(port=22)) == [True, False]
    assert api.get("/policies/test")["expires_at"] == before["expires_at"]
    assert (
        api.apply({"name": "test", "rules": rules}, dry_run=True)["deployment"]["devices"][0]["commands"]
        == []
    )
    assert refusal(api.call, "DELETE", "/networks/staff") == "409 staff is used by test"
    api.roll_back("test", version=1)  # with the networks as they are now
    assert site.wire.passes(FROM_A) == [True]


def test_a_network_change_is_checked_like_any_other_and_protection_holds(nft):
    api = nft.start(protected=["192.0.2.10"]).api
    api.put_network("feed", hosts(100))
    nft.enforce({"action": "deny", "source": "feed"}, direction="inbound")
    assert "force=true" in refusal(api.put_network, "feed", hosts(49))
    assert "addresses[1]: 'x' is neither" in refusal(api.put_network, "feed", [A, "x"])
    assert "every IPv4 address" in refusal(api.put_network, "feed", [*hosts(100), "0.0.0.0/0"])
    assert "the policy test could not use it" in refusal(api.put_network, "feed", ["192.0.2.10"], force=True)
    assert "is neither" in refusal(nft.client("ids").apply, {"rules": [{"action": "deny", "source": "feed"}]})
    assert (
        api.put_network("feed", [B], force=True, dry_run=True)["replies"][0]["deployment"]["status"]
        == "planned"
    )
    assert api.get("/networks/feed")["entries"] == 100
    [reply] = api.put_network("feed", ["192.0.2.0/24", "10.0.0.0/8"], force=True)["replies"]
    assert len(reply["notes"]) == 2
    assert nft.wire.passes(FROM_A, Packet("192.0.2.10", SERVER), Packet("10.0.0.1", SERVER)) == [
        False,
        True,
        True,
    ]
    nft.withdraw()
    api.call("DELETE", "/networks/feed")
    assert api.get("/networks") == {"networks": []}


def test_a_network_that_a_device_refuses_is_put_back_with_all_its_policies(nft):
    api = nft.start(capacity=30).api
    api.put_network("staff", [A])
    for name in ("one", "two"):
        nft.enforce({"action": "permit", "source": B}, {"action": "deny", "source": "staff"}, name=name)
    replies = api.put_network("staff", hosts(20))["replies"]
    assert sorted(reply["deployment"]["status"] for reply in replies) == ["failed", "rolled_back"]
    assert api.get("/networks/staff")["addresses"] == [A]
    assert nft.wire.passes(FROM_A, Packet(hosts(1)[0], SERVER)) == [False, True]


def test_an_unconfirmed_change_returns_to_the_last_confirmed_even_across_a_restart(nft, set_forward):
    api = nft.start().api
    kept = api.apply(port(1), confirm=600)["deployment"]
    assert kept["confirm_by"]
    assert api.confirm(kept["id"])["confirm_by"] is None
    overtaken, last = api.apply(port(2), confirm=6000), api.apply(port(3), confirm=600)
    assert refusal(api.confirm, overtaken["deployment"]["id"]).startswith("409 it is too late")
    set_forward(600)
    api = nft.start().api
    eventually(lambda: nft.status_of(last) == "rolled_back")
    assert open_ports(nft) == [2, 3]
    assert "not confirmed in time" in refusal(api.confirm, last["deployment"]["id"])

    assert "would expire before" in refusal(api.apply, port(2) | {"ttl": 5}, confirm=10)
    withdrawal = api.withdraw("test", confirm=0.5)
    eventually(lambda: nft.status_of(withdrawal) == "rolled_back")
    assert (open_ports(nft), api.get("/policies/test")["version"]) == ([2, 3], 6)


def test_confirm_from_the_command_line(nft, tmp_path):
    (tmp_path / "p.yaml").write_text("name: p\nrules: [{action: deny, service: tcp/1}]")
    said = nft.start().cli("apply", tmp_path / "p.yaml", "--confirm", "5m").stdout
    assert "confirmed" in nft.cli(*said.partition("run: agentsvc ")[2].split()[:2]).stdout
    assert nft.events("confirm")[0]["policy"] == "p"


def test_a_key_makes_one_change_however_often_it_is_sent(nft):
    def send(method="POST", path="/policies", key="k", **body):
        return Client(nft.url, TOKEN).call(method, path, headers={"Idempotency-Key": key}, **body)

    nft.start()
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda _: send(json={"rules": [DENY_A]}), range(6)))
    nft.start()
    replies.append(send(json={"rules": [DENY_A]}))
    [(name, _, status)] = {(r["policy"], r["deployment"]["id"], r["deployment"]["status"]) for r in replies}
    assert status == "enforced"
    assert "different request" in refusal(send, json={"rules": [DENY_B]})
    assert [send("DELETE", f"/policies/{name}", "d")["version"] for _ in range(2)] == [2, 2]
    assert [send("POST", f"/policies/{name}/rollback", "r")["version"] for _ in range(2)] == [3, 3]
    nft.client("other").call("POST", "/policies", headers={"Idempotency-Key": "k"}, json={"rules": [DENY_B]})
    assert nft.wire.passes(FROM_A, FROM_B) == [False, False]


def test_if_match_lets_one_of_several_editors_through(nft):
    def edit(number, **headers):
        return requests.post(f"{nft.url}/policies", json=port(number), headers=ADMIN | headers)

    nft.start()
    assert edit(1, **{"If-Match": "*"}).status_code == 412
    tag = edit(1, **{"If-None-Match": "*"}).headers["etag"]
    assert edit(1, **{"If-None-Match": "*"}).status_code == 412
    assert requests.get(f"{nft.url}/policies/test", headers=ADMIN).headers["etag"] == tag == '"1"'
    with ThreadPoolExecutor(6) as pool:
        statuses = sorted(pool.map(lambda n: edit(n, **{"If-Match": tag}).status_code, range(2, 8)))
    assert statuses == [200, *[412] * 5]
    assert "is at version 2" in refusal(nft.api.call, "DELETE", "/policies/test", headers={"If-Match": tag})
    nft.api.put_network("n", [A])
    body = {"json": {"addresses": [B]}, "headers": {"If-Match": tag}}
    nft.api.call("PUT", "/networks/n", **body)
    assert refusal(nft.api.call, "PUT", "/networks/n", **body).startswith("412")


CUT = {"name": "test", "rules": [{"action": "reject", "service": "tcp/80"}]}


def guarded(site, wait=True, **guard):
    probes = {"target": site.device.address("inside"), "latency": {"port": 80}, "guard": guard}
    via = {"host": "198.18.0.253", "username": "root", "ssh_key": "key"}
    throughput = {"throughput": {}} if "min_throughput_ratio" in guard else {}
    site.start(wait, probes=probes | {"via": via} | throughput)
    eventually(lambda: not wait or site.state()["probes"])
    return site.api


def test_a_change_that_breaks_the_guard_is_rolled_back_and_a_block_is_not(nft):
    api = guarded(nft, max_latency_increase_ms=500)
    api.apply(port(1))
    reply = api.apply({"name": "test", "rules": [{"action": "reject", "service": "tcp/80"}]})["deployment"]
    probes = reply["devices"][0]["probes"]
    assert (reply["status"], probes["after"]["latency_ms"]) == ("rolled_back", None)
    assert probes["before"]["latency_ms"] > 0
    assert "the latency probe worked before, and now fails" in reply["reason"]
    assert open_ports(nft) == [2, 3]
    assert api.probe(nft.name)["latency_ms"]

    nft.enforce({"action": "reject", "source": nft.device.address("outside")}, name="block")
    eventually(lambda: len(nft.events("guard")) == 2)
    assert [(e["policy"], e["detail"]["rolls_back"]) for e in nft.events("guard")] == [
        ("block", False),
        ("test", True),
    ]
    assert api.probe(nft.name)["latency_ms"] is None


@pytest.mark.parametrize("later", ["at once", "the same", "edited"])
def test_sending_a_policy_again_does_not_get_it_past_the_guard(nft, later):
    api = guarded(nft)
    api.apply(port(1))
    first = api.apply(CUT, wait=0)
    eventually(lambda: later == "at once" or nft.status_of(first) != "pending")
    second = api.apply(CUT | ({"priority": 99} if later == "edited" else {}), wait=0)
    eventually(lambda: nft.status_of(second) == "rolled_back")
    assert (open_ports(nft), bool(api.probe(nft.name)["latency_ms"])) == ([2, 3], True)


def test_a_change_that_waits_across_a_restart_is_still_guarded(nft):
    guarded(nft).act_on(nft.name, "pause")
    reply = nft.api.apply(CUT)
    guarded(nft, wait=False).act_on(nft.name, "resume")
    eventually(lambda: nft.status_of(reply) == "rolled_back")


def test_a_network_that_trips_the_guard_is_put_back_beside_an_unconfirmed_change(nft):
    api = guarded(nft)
    api.put_network("n", [A])
    rules = [{"action": "permit", "source": B}, {"action": "reject", "source": "n"}]
    nft.enforce(*rules)
    [reply] = api.put_network("n", [nft.device.address("outside")], wait=0)["replies"]
    api.apply({"name": "other", "rules": rules}, confirm=600, wait=0)
    eventually(lambda: nft.status_of(reply) == "rolled_back")
    assert api.get("/networks/n")["addresses"] == [A]
    assert api.get("/deployments", policy="other")["deployments"][0]["confirm_by"]


@pytest.mark.parametrize(
    ("readings", "status"),
    [
        ([(1, 100), (1, 100), (90, 100), (1, 100)], "enforced"),
        ([(1, 100), (1, 100), (90, 100), (90, 100), (1, 10)], "enforced"),
        ([(1, 900), (1, 100), (1, 100)], "enforced"),
        ([(1, 100), (1, 100), (None, 100), (1, 100)], "enforced"),
        ([(1, 100), (1, 100), (7, 100), (8, 100), (9, 100)], "rolled_back"),
        ([(1, 100), (1, None), (1, 79), (1, 70), (1, None)], "rolled_back"),
    ],
)
def test_one_noisy_reading_does_not_trip_the_guard(nft, monkeypatch, readings, status):
    script = iter([(1, 100), *readings])

    async def measure(self, device):
        reading = Reading(*next(script))
        reading.not_measured = {name: "no answer" for name, value in vars(reading).items() if value is None}
        return reading

    monkeypatch.setattr(Prober, "measure", measure)
    api = guarded(nft, max_latency_increase_ms=5, min_throughput_ratio=0.8)
    assert api.apply(port(1))["deployment"]["status"] == status
    assert next(script, None) is None


@pytest.mark.parametrize("cuts_probes", [False, True])
def test_a_block_between_the_probes_excuses_a_change_only_if_it_names_their_ends(
    nft, monkeypatch, cuts_probes
):
    api, measure, taken = guarded(nft), Prober.measure, []

    async def measure_and_block(self, device):
        taken.append(await measure(self, device))
        if len(taken) == 3:
            source = nft.device.address("outside") if cuts_probes else B
            rule = {"action": "reject", "source": source}
            pool.submit(Client(nft.url, TOKEN).apply, {"rules": [rule]}, probe=False)
        return taken[-1]

    monkeypatch.setattr(Prober, "measure", measure_and_block)
    with ThreadPoolExecutor(1) as pool:
        reply = api.apply({"rules": [{"action": "reject", "service": "tcp/80"}]})
    assert reply["deployment"]["status"] == ("enforced" if cuts_probes else "rolled_back")


def test_a_tenth_of_the_capacity_is_kept_free_of_feeds(site):
    def feed(count):
        reply = site.api.apply({"name": "feed", "rules": [{"action": "deny", "source": hosts(count)}]})
        return reply["deployment"]["devices"][0]

    site.start(capacity=200)
    assert feed(100)["status"] == "enforced"
    room = 180 - site.state()["entries"]
    assert "the last 20 are kept for urgent blocks" in feed(100 + room + 1)["error"]
    assert feed(100 + room)["status"] == "enforced"
    site.enforce(DENY_A)
    assert feed(100 + room - 1)["status"] == "enforced"
    assert site.wire.passes(FROM_A) == [False]


def test_neither_a_restart_nor_one_agent_uses_up_the_last_tenth(nft):
    nft.start(capacity=20).api.block(hosts(25))
    agent = nft.start(capacity=20).client("ids")
    eventually(lambda: len(nft.state()["refused"]) == 7)
    nft.api.unblock(hosts(25))
    for host in hosts(20):
        agent.block([host])
    assert nft.state()["entries"] == 18
    nft.enforce(DENY_A)


def test_a_paused_device_is_left_alone_and_a_released_one_is_as_it_was_found(nft, monkeypatch):
    monkeypatch.setattr(Linux, "check_seconds", 0.1)
    nft.enforce(DENY_A)
    assert "paused until" in nft.cli("device", "pause", nft.name).stdout
    nft.run(WIPE)
    reply = nft.start(wait=False).api.apply({"rules": [DENY_B]})
    assert reply["deployment"]["devices"][0]["error"].startswith("paused until")
    assert nft.run("nft list ruleset") == ""
    nft.api.act_on(nft.name, "pause", duration=0.3)
    eventually(lambda: nft.status_of(reply) == "enforced")
    assert nft.wire.passes(FROM_A, FROM_B) == [False, False]

    assert nft.cli("device", "release", nft.name).returncode == 0
    assert nft.start(wait=False).api.block([C])["replies"][0]["deployment"]["status"] == "pending"
    assert nft.run("nft list ruleset") == ""
    assert nft.cli("device", "resume", nft.name).returncode == 0
    eventually(lambda: nft.wire.passes(FROM_A, FROM_B, Packet(C, SERVER)) == [False] * 3)


def test_old_history_is_forgotten_and_what_is_in_force_is_not(nft, set_forward):
    api = nft.start().api
    for addresses in ([C], [B]):
        api.put_network("n", addresses)
    nft.enforce({"action": "deny", "source": "n"}, name="shared")
    api.put_network("n", [A])
    api.block(hosts(600))
    api.unblock(hosts(600))
    for number in (1, 2):
        api.apply(port(number))
    waiting = api.apply(port(3), confirm=600)
    nft.retention = Retention(0.05, 0.05)
    api = nft.start().api

    def counts():
        with closing(Database(nft.store)) as store:
            tables = ("versions", "deployments", "documents", "changes")
            return [store.rows(text(f"select count(*) from {table}"))[0][0] for table in tables]

    eventually(lambda: counts() == [3, 3, 4, 1])
    assert nft.status_of(waiting) == "enforced"
    nft.enforce(DENY_B, name="reused", ttl=100)
    nft.withdraw("reused")
    eventually(lambda: counts()[0] == 3)
    nft.enforce({"action": "deny", "source": C}, name="reused")
    nft.enforce(DENY_A, name="clock", ttl=100)
    set_forward(100)
    eventually(lambda: nft.state()["policies"] == 3)
    assert nft.wire.passes(Packet(C, SERVER)) == [False]
    assert nft.start().api.roll_back("test")["deployment"]["status"] == "enforced"
    assert nft.wire.passes(FROM_A, *(Packet(B, SERVER, port=n) for n in (2, 3))) == [False, False, True]
