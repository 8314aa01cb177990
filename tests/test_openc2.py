"""OpenC2's Stateless Packet Filtering profile."""

import json
import re
import subprocess
import time

import pytest
import requests

from tests.conftest import ROOT, TOKEN, eventually
from tests.recipes import SERVER, A, B, passing, recipe
from tests.wire import Packet

SAMPLES = ROOT.parent / "shared" / "data" / "openc2"
BARE, ENVELOPE = "application/openc2-cmd+json;version=1.0", "application/openc2+json;version=1.0"
FROM_A, TO_A = Packet(A, SERVER), Packet(SERVER, A, enters="inside")
SOURCE_A = {"ipv4_connection": {"src_addr": A}}


def post(site, data, kind=BARE, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": kind, "X-Request-ID": "r-1"}
    response = requests.post(f"{site.url}/.well-known/openc2", data, headers=headers)
    assert (response.headers["X-Request-ID"], response.headers["Cache-Control"]) == ("r-1", "no-cache")
    return response


def send(site, action, target, token=TOKEN, actuator=None, **args):
    command = {"action": action, "target": target, "args": args, "actuator": actuator and {"slpf": actuator}}
    response = post(site, json.dumps({key: value for key, value in command.items() if value}), token=token)
    assert response.headers["Content-Type"] == "application/openc2-rsp+json;version=1.0"
    assert response.status_code == max(200, response.json()["status"])
    return response.json()


def delete(site, made, **more):
    return send(site, "delete", {"slpf:rule_number": made["results"]["slpf"]["rule_number"]}, **more)[
        "status"
    ]


@pytest.mark.skipif(not SAMPLES.exists(), reason="../shared/data is absent")
def test_every_public_sample_gets_its_expected_status_in_both_transfer_versions(nft):
    nft.start(groups=["perimeter"])
    rows = [row.split("\t") for row in (SAMPLES / "EXPECTED.tsv").read_text().splitlines()[1:]]
    assert len(rows) == len(list(SAMPLES.glob("*/*.json")))
    for name, expected, *_ in rows:
        raw = (SAMPLES / name).read_bytes()
        bare = post(nft, raw)
        wrapped = post(
            nft, b'{"headers":{"request_id":"e"},"body":{"openc2":{"request":%s}}}' % raw, ENVELOPE
        )
        if expected == "no OpenC2 response":
            assert (bare.status_code, bare.content, wrapped.content) == (200, b"", b"")
            continue
        status = bare.json()["status"]
        assert str(status) in re.findall(r"\b\d{3}\b", expected), (name, bare.text)
        assert wrapped.json()["body"]["openc2"]["response"]["status"] == status, name
        assert wrapped.json()["headers"]["request_id"] == ("e" if raw.strip() else "r-1")
        assert wrapped.headers["Content-Type"] == ENVELOPE
    assert nft.events("denied") == []


def test_targets_and_arguments_mean_what_the_profile_says(nft, set_forward):
    nft.start()
    six = Packet("2001:db8::1", "2001:db8::2")
    packets = (
        FROM_A,
        TO_A,
        Packet(A, SERVER, "udp"),
        Packet(B, SERVER, port=22),
        six,
        six._replace(protocol="icmpv6", port=128),
    )
    for target, options, dropped in (
        ({"ipv4_net": "192.0.2.9/24"}, {}, [0, 1, 2]),
        ({"ipv4_net": A}, {"direction": "ingress"}, [0, 2]),
        ({"ipv4_net": A}, {"direction": "egress", "drop_process": "reject", "persistent": True}, [1]),
        ({"ipv4_connection": {"dst_port": 80}}, {}, [0, 1, 2]),
        ({"ipv4_connection": {"dst_addr": SERVER, "protocol": "tcp", "src_port": 40000}}, {}, [0, 3]),
        ({"ipv6_connection": {"src_addr": "2001:db8::/64", "protocol": "icmp"}}, {}, [5]),
    ):
        made = send(nft, "deny", target, slpf=options)
        assert made["status"] == 200, made
        assert [n for n, passes in enumerate(nft.wire.passes(*packets)) if not passes] == dropped, target
        assert [delete(nft, made), delete(nft, made)] == [200, 500]
    nft.enforce({"action": "deny", "source": "any"}, direction="inbound")
    assert send(nft, "allow", {"ipv4_net": A}, slpf={"insert_rule": 7})["results"]["slpf"] == {
        "rule_number": 7
    }
    assert (
        send(nft, "deny", SOURCE_A, slpf={"insert_rule": 7})["status_text"] == "Rule number currently in use"
    )
    assert passing(nft, A, B) == [True, False]
    assert send(nft, "deny", SOURCE_A, duration=600_000)["status"] == 200
    assert passing(nft, A) == [False]
    set_forward(600)
    eventually(lambda: passing(nft, A) == [True])


def test_what_is_not_supported_or_not_safe_changes_nothing(fleet):
    agent, now = fleet.start().token(), int(time.time() * 1000)
    for status, action, target, more in (
        (501, "deny", SOURCE_A, {"start_time": now + 60_000}),
        (501, "deny", SOURCE_A, {"stop_time": now + 60_000, "duration": 1000}),
        (501, "deny", SOURCE_A, {"slpf": {"persistent": False}}),
        (501, "deny", SOURCE_A, {"x-acme": {}}),
        (501, "deny", {"ipv4_connection": {"protocol": "icmp", "dst_port": 8}}, {}),
        (400, "deny", SOURCE_A, {"start_time": 1, "stop_time": 2, "duration": 1}),
        (400, "deny", SOURCE_A, {"duration": "15m"}),
        (400, "deny", {"ipv4_connection": {}}, {}),
        (400, "deny", {"ipv4_connection": {"src_addr": None, "dst_port": 22}}, {}),
        (400, "deny", {"ipv4_net": "2001:db8::1"}, {}),
        (400, "allow", SOURCE_A, {"slpf": {"drop_process": "none"}}),
        (200, "deny", SOURCE_A, {"stop_time": now - 1}),
        (404, "deny", SOURCE_A, {"actuator": {"asset_id": "fw-nft", "named_group": "other"}}),
        (403, "deny", {"ipv4_net": "0.0.0.0/0"}, {"slpf": {"direction": "ingress"}}),
        (403, "allow", SOURCE_A, {"token": agent}),
        (403, "deny", {"ipv4_net": A}, {"token": agent}),
        (403, "deny", SOURCE_A, {"token": agent, "duration": 10**9}),
        (401, "deny", SOURCE_A, {"token": "wrong"}),
    ):
        assert send(fleet, action, target, **more)["status"] == status, (action, target, more)
    for raw in (b"[" * 50_000, b" " * 70_000, b'{"body": 1}', b'{"action": "deny", "action": "allow"}'):
        assert post(fleet, raw).status_code == 400
    deny = {"action": "deny", "target": SOURCE_A}
    assert fleet.api.call("POST", "/.well-known/openc2", {"dry_run": True}, json=deny)["status"] == 400
    assert fleet.api.get("/deployments")["deployments"] == []
    made = send(fleet, "deny", SOURCE_A, actuator={"hostname": "fw-ipt"})
    assert (passing(fleet, A), fleet.lab.wires["fw-ipt"].passes(FROM_A)) == ([True], [False])
    assert delete(fleet, made, token=agent) == 403
    assert delete(fleet, made, actuator={"hostname": "fw-nft"}) == 500
    done = subprocess.check_output(recipe("openc2", "curl", fleet.url, agent), shell=True)
    assert passing(fleet, B) == [False]
    assert delete(fleet, json.loads(done), token=agent, response_requested="ack") == 102
