"""Tokens, roles, the limits on agents, and what is recorded of it all."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from agentsvc.client import ApiError, Client
from agentsvc.errors import ServiceError
from tests.conftest import ADMIN, TOKEN, cli, eventually, refusal
from tests.test_cli import one_line, serving
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, DENY_B = {"action": "deny", "source": A}, {"action": "deny", "source": B}
FROM_A, FROM_B = Packet(A, SERVER), Packet(B, SERVER)
PYTHON = [sys.executable, "-m", "agentsvc"]

ALLOWED = {
    "viewer agent operator admin": """get /policies, get /policies/{name}, get /policies/{name}/versions,
        get /deployments, get /deployments/{id}, get /devices, get /devices/{name}, get /devices/{name}/rules,
        post /devices/{name}/trace, get /events, get /metrics, get /whoami, get /instances""",
    "viewer operator admin": "get /audit",
    "agent operator admin": """post /policies, delete /policies/{name}, post /policies/{name}/rollback,
        post /blocks, delete /blocks, post /alerts, post /alerts/alertmanager, post /alerts/suricata,
        post /.well-known/openc2""",
    "operator admin": """get /networks, get /networks/{name}, put /networks/{name}, delete /networks/{name},
        post /deployments/{id}/confirm, post /devices/{name}/probe, post /devices/{name}/pause,
        post /devices/{name}/resume, post /devices/{name}/release""",
    "admin": "get /tokens, post /tokens, delete /tokens/{name}, post /inventory/reload",
}


def test_every_route_against_every_role(nft):
    nft.start()
    allowed = {
        route.strip(): roles.split() for roles, routes in ALLOWED.items() for route in routes.split(",")
    }
    tokens = {
        role: nft.api.call("POST", "/tokens", json={"name": f"a-{role}", "role": role})["token"]
        for role in ("viewer", "agent", "operator", "admin")
    }
    revoked = nft.api.call("POST", "/tokens", json={"name": "gone", "role": "admin"})["token"]
    nft.api.revoke("gone")
    paths = requests.get(f"{nft.url}/openapi.json").json()["paths"]
    assert {f"{method} {path}" for path in paths for method in paths[path]} == {*allowed, "get /healthz"}

    def status(route, token):
        method, path = route.split()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with requests.request(method, nft.url + path, headers=headers, json={}, stream=True) as response:
            return response.status_code

    for route, roles in allowed.items():
        assert {status(route, token) for token in (None, "é", revoked)} == {401}, route
        for role, token in tokens.items():
            assert status(route, token) in ((200, 400, 404, 422) if role in roles else (403,)), (route, role)
    assert status("get /healthz", None) == status("get /docs", None) == status("get /", None) == 200
    assert "SwaggerUIBundle" in requests.get(f"{nft.url}/docs/swagger-ui-bundle.js").text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rules": [{"action": "permit", "source": A}]}, "only blocks"),
        ({"rules": [{"action": "deny", "service": "tcp/22"}]}, "only blocks"),
        ({"rules": [{"action": "deny", "source_except": A}], "direction": "both"}, "only blocks"),
        ({"priority": 101}, "priority: "),
        ({"protect": False}, "protect: "),
        ({"ttl": "25h"}, "ttl: ids may block for at most 86,400 s"),
        ({"targets": "lab"}, "targets: ids may not change fw-ipt"),
        ({"name": "block:other:default:from:192.0.2.7"}, "name: "),
        (
            {"rules": [{"action": "deny", "destination": "203.0.113.0/24"}]},
            "needs 203.0.113.128/25 delegated",
        ),
        ({"rules": [{"action": "deny", "source": "::/0", "destination": "2001:db8::1"}]}, "delegated"),
        ({"rules": [{"action": "deny", "source": "240.0.0.0/11"}]}, "more IPv4 addresses in all than a /12"),
        ({"rules": [{"action": "deny", "source": "241.0.0.1/255.0.0.1"}]}, "more IPv4 addresses"),
        ({"rules": [{"action": "deny", "source": "2001:db8::/32"}]}, "more IPv6 addresses"),
    ],
)
def test_what_an_agent_may_not_send(fleet, fields, message):
    agent = fleet.start(wait=False).client("ids", targets=["fw-nft"], destinations=["203.0.113.0/25"])
    for dry_run in (True, False):
        said = refusal(agent.apply, {"rules": [DENY_A]} | fields, dry_run=dry_run)
        assert said.startswith("403 ")
        assert message in said
    assert fleet.api.get("/deployments")["deployments"] == []
    assert fleet.events("denied")[0]["actor"] == "ids"


def test_an_agents_block_gets_a_ttl_its_devices_and_protection_in_every_rule(fleet):
    agent = fleet.start(protected=[B]).client("ids", targets=["fw-nft"], destinations=[SERVER])
    rules = [{"action": "deny", "source": [A, B, "10.0.0.0/8"], "service": "tcp/80"}]
    assert agent.apply({"name": "scan", "rules": rules})["expires_at"]
    assert agent.block([SERVER], {"destination": True}, dry_run=True)["replies"]
    for _ in range(2):
        assert fleet.wire.passes(FROM_A, FROM_B, Packet("10.1.1.1", SERVER)) == [False, True, True]
        assert fleet.lab.wires["fw-ipt"].passes(FROM_A) == [True]
        fleet.start(protected=[B])
        assert fleet.api.roll_back("scan", version=1)["deployment"]["status"] == "enforced"


def test_an_agent_changes_only_its_own(nft):
    nft.start()
    one, other, operator = nft.client("one"), nft.client("other"), nft.client("ops", "operator")
    operator.apply({"name": "mine", "rules": [DENY_B]})
    operator.withdraw("mine")
    one.apply({"name": "mine", "rules": [DENY_A]})
    assert "belongs to one" in refusal(other.apply, {"name": "mine", "rules": [DENY_B]})
    assert "belongs to one" in refusal(other.withdraw, "mine", dry_run=True)
    assert "belongs to one" in refusal(other.withdraw, "mine")
    assert refusal(one.roll_back, "mine", version=1).startswith("403")
    assert other.unblock([A])["remaining"][0]["owner"] == "one"
    assert nft.wire.passes(FROM_A, FROM_B) == [False, True]
    operator.apply({"name": "mine", "rules": [DENY_B]})
    assert "belongs to ops" in refusal(one.withdraw, "mine")


def accepted(calls):
    def attempt(call):
        try:
            return bool(call())
        except ApiError as error:
            assert error.status == 403
            return False

    with ThreadPoolExecutor(len(calls)) as pool:
        return sum(pool.map(attempt, calls))


def test_requests_that_come_together_get_past_neither_an_owner_nor_a_cap(nft):
    nft.start()
    agents = [nft.client(f"a{n}") for n in range(8)]
    assert accepted([lambda a=a: a.apply({"name": "race", "rules": [DENY_A]}) for a in agents]) == 1
    token = nft.api.call("POST", "/tokens", json={"name": "c", "role": "agent", "limits": {"max_entries": 5}})
    blocks = [lambda n=n: Client(nft.url, token["token"]).block([f"240.0.0.{n}"]) for n in range(20)]
    assert accepted(blocks) == 5
    agent = Client(nft.start().url, token["token"])
    assert "would hold 6 entries" in refusal(agent.block, [B])
    held = agent.get("/policies", owner="c")["policies"][0]["name"].rpartition(":")[2]
    agent.block([held])
    agent.unblock([held])
    assert agent.block([B])["replies"][0]["deployment"]["status"] == "enforced"


def test_an_agent_over_its_rate_is_told_when_to_come_back_and_slows_no_other(nft, no_refill):
    token, calm = nft.start().token("fast", rate=0.3), nft.client("calm")
    fast, headers = Client(nft.url, token, retries=0), {"Authorization": f"Bearer {token}"}
    for _ in range(3):
        fast.get("/devices")
    assert refusal(fast.block, [A]) == "429 fast may send 0.3 requests a second"
    assert int(requests.get(f"{nft.url}/devices", headers=headers).headers["retry-after"]) in range(1, 5)
    for options in ({"confirm": 5}, {"probe": True}):
        assert refusal(calm.block, [A], **options).startswith("403")
    wordy = nft.client("wordy")
    wordy.apply({"description": "x" * 3_000_000, "rules": [DENY_B]})
    assert refusal(wordy.get, "/devices").startswith("429")
    assert calm.block([A])["replies"][0]["deployment"]["status"] == "enforced"


def test_the_token_commands_with_and_without_a_running_service(nft, tmp_path):
    state = ("--state", tmp_path / "state")
    early = cli("token", "create", "early", "--role", "agent", "--max-ttl", "2h", *state).stdout.strip()
    assert "exists" in one_line(cli("token", "create", "early", "--role", "admin", *state))
    assert "only an agent" in one_line(
        cli("token", "create", "v", "--role", "viewer", "--rate", 1, *state), 2
    )
    arguments = ("--inventory", nft.inventory(), *state)
    with (tmp_path / "log").open("w") as log, serving(PYTHON, *arguments, stderr=log) as (_, started):
        late = one_line(cli("token", "create", "late", "--role", "agent", *state), 0).strip()
        clients = [Client(started["url"], token) for token in (early, late)]
        for client, address in zip(clients, (A, B), strict=True):
            client.block([address])
        assert "are withdrawn" in one_line(cli("token", "revoke", "early", "--withdraw", *state), 0)
        assert refusal(clients[0].get, "/devices").startswith("401")
        eventually(lambda: nft.wire.passes(FROM_A, FROM_B) == [True, False])
    assert "when the service starts" in one_line(cli("token", "revoke", "late", "--withdraw", *state), 0)
    with serving(PYTHON, *arguments) as (_, started):
        eventually(lambda: nft.wire.passes(FROM_B) == [True])
        listed = json.loads(cli("token", "list", "--json", "--url", started["url"], *state).stdout)["tokens"]
        assert [(t["limits"]["max_ttl"], bool(t["revoked_at"])) for t in listed] == [
            (7200, True),
            (86400, True),
        ]
    records = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert {"event": "apply", "actor": "late", "level": "info"}.items() <= [
        record for record in records if record["event"] == "apply"
    ][-1].items()
    written = b"".join(path.read_bytes() for path in (*state[1].iterdir(), tmp_path / "log"))
    assert not any(token.encode() in written for token in (early, late))


def test_the_audit_log_and_the_metrics_tell_who_did_what(nft):
    agent = nft.start().client("ids")
    agent.block([A])
    refusal(agent.get, "/tokens")
    assert nft.api.revoke("ids", withdraw=True)["withdrawn"] == [f"block:ids:default:from:{A}"]
    entries, page = [], {"next": None}
    while not entries or page["next"]:
        page = nft.api.get("/audit", limit=2, cursor=page["next"])
        entries += page["entries"]
    assert [(e["actor"], e["kind"]) for e in reversed(entries) if e["actor"] != "agentsvc"] == [
        ("admin", "token"),
        ("ids", "apply"),
        ("ids", "denied"),
        ("admin", "revoke"),
        ("admin", "withdraw"),
    ]
    text = requests.get(f"{nft.url}/metrics", headers=ADMIN).text
    samples = {
        (s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(text) for s in f.samples
    }
    assert samples["agentsvc_device_reachable", "fw-nft"] == samples["agentsvc_problems_total", "403"] == 1
    assert samples["agentsvc_enforce_seconds_count", "fw-nft"] >= 1
    assert samples["agentsvc_policies",] == 0


def test_events_follow_the_log_and_resume_with_nothing_missed(nft, set_forward):
    def following(**headers):
        headers = {"Authorization": f"Bearer {TOKEN}", **headers}
        response = requests.get(f"{nft.url}/events", headers=headers, stream=True, timeout=15)
        with response:
            yield
            yield from (json.loads(row[5:]) for row in response.iter_lines() if row.startswith(b"data:"))

    nft.start()
    next(live := following())
    nft.enforce(DENY_A, ttl="1h")
    events = list(islice(live, 2))
    set_forward(3600)
    events += islice(live, 2)
    live.close()
    assert [event["kind"] for event in events] == ["apply", "deployment", "expire", "deployment"]
    next(resumed := following(**{"Last-Event-ID": str(events[0]["number"])}))
    assert list(islice(resumed, 3)) == events[1:]
    resumed.close()


def test_tls_with_a_client_certificate(nft, tmp_path):
    for name in ("server", "client"):
        request = "openssl req -x509 -newkey ed25519 -nodes -days 1 -addext subjectAltName=IP:127.0.0.1"
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.pem", "-out", f"{name}.pem"]
        subprocess.run([*request.split(), *files], cwd=tmp_path, check=True, capture_output=True)
    server, client = tmp_path / "server.pem", tmp_path / "client.pem"
    common = ("--inventory", nft.inventory(), "--state", tmp_path / "state")
    assert "in clear" in cli("serve", *common, "--host", "198.18.0.254", "--port", 0).stderr
    assert "PEM" in one_line(cli("serve", *common, "--tls-cert", nft.inventory()), 2)
    with serving(PYTHON, *common, "--tls-cert", server, "--tls-client-ca", client) as (_, started):
        status = ("status", "--url", started["url"], *common[2:], "--json")
        assert "certificate verify failed" in one_line(cli(*status, "--client-cert", client))
        assert json.loads(cli(*status, "--ca-cert", server, "--client-cert", client).stdout)["devices"]
        with pytest.raises(ServiceError):
            Client(started["url"], "x", ca_cert=server).get("/healthz")
