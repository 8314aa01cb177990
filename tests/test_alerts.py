"""/alerts, and the messages of Alertmanager and Suricata."""

import http.client
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from agentsvc.client import Client
from agentsvc.integrations import suricata
from agentsvc_policies.errors import InputError
from tests.conftest import ROOT, hosts, refusal
from tests.recipes import SERVER, A, B, held, passing, recipe

PAYLOADS = ROOT.parent / "shared" / "data" / "payloads"


def results(outcomes):
    return {outcome["address"]: outcome["result"] for outcome in outcomes}


def webhook(*alerts):
    """Each alert is an address, a fingerprint and a status."""
    made = [{"labels": {"source_ip": a}, "fingerprint": f, "status": s} for a, f, s in alerts]
    return {"status": "firing", "alerts": made}


def notify(client, *alerts):
    return results(client.call("POST", "/alerts/alertmanager", json=webhook(*alerts))["outcomes"])


def eve(sender=A, receiver=SERVER, proto="TCP", **alert):
    record = {"event_type": "alert", "src_ip": sender, "dest_ip": receiver, "proto": proto}
    return json.dumps(record | {"alert": {"severity": 1} | alert}).encode() + b"\n"


def seconds_left(site):
    [policy] = site.api.get("/policies")["policies"]
    return datetime.fromisoformat(policy["expires_at"]).timestamp() - time.time()


def test_a_refused_alert_takes_no_other_with_it(nft):
    token = nft.start(protected=[B]).token(max_entries=3)
    agent, own = Client(nft.url, token), nft.device.address("outside", host=1)
    subprocess.run(recipe("detectors", '"alerts"', nft.url, token).replace(B, A), shell=True, check=True)
    addresses = [B, own, "10.0.0.0/8", "any", "1.2.3", f"{A}:9100", "240.0.0.0/4", *hosts(3)]
    outcomes = agent.alert([{"address": address} for address in addresses])
    assert [o["status"] for o in outcomes if o["result"] != "refused"] == ["enforced"] * 2
    assert passing(nft, A, B, "10.0.0.1", *hosts(3)) == [False, True, True, False, False, True]
    assert "may hold 3" in outcomes[-1]["cause"]
    assert len(nft.events("denied")) == 8
    swapped = agent.alert([{"address": hosts(3)[2]}, {"address": A, "ttl": 60}], complete=True)
    assert sorted(results(swapped).values()) == ["blocked", "lifted", "lifted", "repeated"]
    assert "targets[0]" in refusal(agent.alert, [], targets=["nowhere"])
    assert "alerts[0].ttl" in refusal(agent.alert, [{"address": A, "ttl": "soon"}])


@pytest.mark.parametrize("role", ["agent", "operator"])
def test_no_detector_can_block_a_protected_address(nft, role):
    client = nft.start(protected=[B]).client("ids", role)
    for address in (B, f"::ffff:{B}", nft.device.management, "169.254.0.9"):
        assert results(client.alert([{"address": address}])) == {address: "refused"}
        assert notify(client, (address, "f", "firing")) == {address: "refused"}
        [outcome] = client.forward_suricata(eve(source={"ip": address}))
        assert outcome["result"] in ("ignored", "refused")
        command = {
            "action": "deny",
            "target": {"ipv4_connection": {"src_addr": address.split(":")[-1], "dst_port": 80}},
        }
        assert client.call("POST", "/.well-known/openc2", json=command)["status"] == 403
    assert held(nft) == set()
    assert B in client.alert([{"address": "198.51.100.0/24"}])[0]["notes"][0]
    assert passing(nft, B, "198.51.100.8") == [True, False]


def test_a_repeat_renews_only_when_that_adds_something_and_never_shortens(nft):
    agent = nft.start().client("ids", max_ttl="1h")

    def result(ttl):
        return agent.alert([{"address": A, "ttl": ttl}])[0]["result"]

    assert (
        nft.api.call("POST", "/alerts", {"dry_run": True}, json={"alerts": [{"address": A}]})["outcomes"][0][
            "status"
        ]
        == "planned"
    )
    assert [result(ttl) for ttl in (100, 105, 5, 200)] == ["blocked", "repeated", "repeated", "renewed"]
    assert 150 < seconds_left(nft) <= 200
    assert "cut to 3,600 s" in agent.alert([{"address": A, "ttl": "30d"}])[0]["notes"][0]
    assert results(nft.client("other").alert([{"address": A, "status": "resolved"}])) == {A: "not_blocked"}
    assert passing(nft, A) == [False]


def test_ten_thousand_repeats_use_up_neither_the_rate_nor_the_store(nft, full):
    token = nft.start(protected=["192.0.2.53"]).token(rate=2)
    agent, headers = Client(nft.url, token, retries=0), {"Authorization": f"Bearer {token}"}
    deny = {"action": "deny", "target": {"ipv4_connection": {"src_addr": A}}}
    messages = [
        ("/alerts", json.dumps({"alerts": [{"address": A}, {"address": "192.0.2.53"}]})),
        ("/alerts/alertmanager", json.dumps(webhook((A, "f", "firing")))),
        ("/alerts/suricata?home=203.0.113.0/24", eve()),
        ("/.well-known/openc2", json.dumps(deny)),
    ]

    def repeat(message):
        connection, statuses = http.client.HTTPConnection(nft.url[7:]), set()
        for _ in range(1250 if full else 50):
            connection.request("POST", *message, headers)
            with connection.getresponse() as response:
                statuses.add(response.read() and response.status)
        connection.close()
        return statuses

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(repeat, messages * 2)) == [{200}] * 8
    assert agent.forward_suricata(eve() * 10_000, home=[SERVER])[0]["alerts"] == 10_000
    assert notify(agent, *((A, f"f{n}", "firing") for n in range(10_000)), (B, "b", "firing"))[B] == "blocked"
    assert passing(nft, A, B) == [False, False]
    assert (len(nft.events("apply")), len(nft.events("denied"))) == (6, 1)
    with pytest.raises(Exception, match="may send 2 requests") as caught:
        for address in hosts(200):
            agent.alert([{"address": address}], wait=0)
    assert caught.value.status == 503


def test_an_address_stays_blocked_while_any_of_its_alerts_fires_even_across_a_restart(nft):
    token = nft.start().token()
    agent, many = Client(nft.url, token), [(B, f"f{n}", "firing") for n in range(51)]
    assert notify(agent, (A, "one", "firing"), (A, "two", "firing"), *many[1:]) == {
        A: "blocked",
        B: "blocked",
    }
    assert notify(agent, *((B, f, "resolved") for _, f, _ in many[2:])) == {B: "kept"}
    agent = Client(nft.start().url, token)
    assert notify(agent, (A, "one", "resolved"), (B, "f1", "resolved")) == {A: "kept", B: "lifted"}
    assert passing(nft, A, B) == [False, True]
    assert seconds_left(nft) > 4 * 3600
    assert notify(agent, (A, "two", "resolved"), *many) == {A: "lifted", B: "blocked"}
    assert notify(agent, *((B, f, "resolved") for _, f, _ in many)) == {B: "kept"}  # too many: it must expire
    assert passing(nft, A, B) == [True, False]


def test_one_alert_never_takes_away_what_another_asked_for(fleet):
    token = fleet.start().token()

    def result(targets=None, **alert):
        return Client(fleet.url, token).alert([{"address": A, **alert}], targets=targets)[0]["result"]

    def devices():
        return sorted(fleet.api.get("/policies")["policies"][0]["devices"])

    assert [result(["fw-nft"], reason="scan"), result(["fw-ipt"], reason="brute")] == ["blocked"] * 2
    assert [result(["fw-nft"], reason="scan"), result(["fw-ipt"], reason="brute")] == ["repeated"] * 2
    assert result(["fw-ipt"], reason="brute", status="resolved") == "kept"
    assert (devices(), passing(fleet, A)) == (["fw-ipt", "fw-nft"], [False])
    fleet.start()
    assert result(["fw-nft"], ttl="2h") == "renewed"
    assert [result(reason=each, status="resolved") for each in ("unknown", "scan")] == ["kept"] * 2
    assert result(status="resolved") == "lifted"


def test_an_alert_that_was_decided_on_an_old_version_is_decided_again(nft):
    agent, catalog = nft.start().client("ids"), nft.service.catalog
    notify(agent, (A, "one", "firing"))
    [(name, old)] = catalog.active.items()
    notify(agent, (A, "two", "firing"))

    class Lagging(dict):
        stale = iter([old])

        def get(self, key, default=None):
            return next(self.stale, super().get(key, default))

    catalog.active = Lagging(catalog.active)
    assert notify(agent, (A, "one", "resolved")) == {A: "kept"}
    assert passing(nft, A) == [False]
    assert nft.api.get(f"/policies/{name}")["version"] == 3


def test_each_address_of_a_dry_run_counts_against_the_rate(nft, no_refill):
    agent = nft.start().client("ids", rate=0.2)

    def plan(client, count):
        alerts = [{"address": address} for address in hosts(count)]
        return client.call("POST", "/alerts", {"dry_run": True}, json={"alerts": alerts})

    assert "at most 100" in refusal(plan, nft.api, 101)
    plan(agent, 2)
    assert refusal(agent.alert, [{"address": A}]).startswith("503")


@pytest.mark.skipif(not PAYLOADS.exists(), reason="../shared/data is absent")
def test_the_recorded_messages(nft):
    agent = nft.start().client("ids")
    for path in (PAYLOADS / "alertmanager").iterdir():
        outcomes = agent.call("POST", "/alerts/alertmanager", data=path.read_bytes())["outcomes"]
        assert all("has no label 'source_ip'" in outcome["cause"] for outcome in outcomes) and outcomes
    scan, flow = (path.read_bytes() for path in sorted((PAYLOADS / "suricata").iterdir()))
    assert results(agent.forward_suricata(flow, home=["127.0.0.1"])) == {None: "ignored"}
    assert "neither end" in agent.forward_suricata(scan)[0]["cause"]
    assert held(nft) == set()
    agent.forward_suricata(flow + scan, home=["2.2.3.5"])
    assert held(nft) == {"2.2.3.4"}
    minimal = json.loads((PAYLOADS / "alertmanager" / "firing-minimal.json").read_text())
    minimal["alerts"][0]["labels"]["client"] = A
    for status, passes in (("firing", False), ("resolved", True)):
        agent.call("POST", "/alerts/alertmanager", {"label": "client"}, json=minimal | {"status": status})
        assert passing(nft, A) == [passes]


@pytest.mark.parametrize(
    ("raw", "attackers"),
    [
        (eve(), [A]),
        (eve(SERVER, A), [A]),  # a response, or a check-in
        (eve(SERVER, A, source={"ip": B}), [B]),
        (eve(SERVER, A, source={"ip": SERVER}), []),  # a proxy of ours
        (eve("2001:db8:1::1", "2001:0db8:0002::0009"), ["2001:0db8:0002::0009"]),
        (eve(A, B) + eve(SERVER, SERVER) + eve(proto="UDP") + eve(severity=3) + eve(None, None), []),
        (b"\xef\xbb\xbf" + eve().replace(b"\n", b"\r\n\r\n") + eve(B), [A, B]),
        (b"[" + eve() + b"," + eve(B) + b"]", [A, B]),
        (json.dumps(json.loads(eve()), indent=2).encode(), [A]),
        (eve()[:40] + b"\n\xff\n" + eve("0.0.0.0/1") + eve(severity="high") + eve(B), [B]),
    ],
    ids=range(10),
)
def test_which_end_of_a_suricata_alert_is_the_attacker(raw, attackers):
    reading = suricata.read(raw, [SERVER, "2001:db8:1::/48"], 2, False, None)
    assert [alert.address for alert in reading.alerts] == attackers


def test_a_body_with_no_eve_record_is_an_error():
    with pytest.raises(InputError, match="line 2: is not an EVE record"):
        suricata.read(b"\n07/12/2022-11:26:34 [**] [1:2011716:3] ET SCAN\n", [], 2, False, None)
