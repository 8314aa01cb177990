"""The API and the reconciler, on real devices."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from agentsvc import backlog
from agentsvc.client import ApiError, Client
from agentsvc.errors import ServiceError
from agentsvc.probing import Probing
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.linux.driver import LinuxDriver
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_drivers.linux.platform import Linux
from tests.conftest import TOKEN, WIPE, eventually
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, DENY_B = {"action": "deny", "source": A}, {"action": "deny", "source": B}
FROM_A, FROM_B = Packet(A, SERVER), Packet(B, SERVER)
AUTH = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture
def poison(monkeypatch):
    """Texts that the iptables device refuses, having taken the lines before them."""
    texts, load = set(), IptablesTools.load

    async def picky(self, batch, *more):
        bad = [
            n for n, line in enumerate(batch.lines) if any(t in line for t in texts) and "del " not in line
        ]
        if bad and bad[0] and batch.tool == "ipset":
            await load(self, batch._replace(lines=batch.lines[: bad[0]]))
        if bad:
            raise Refused("no thanks")
        return await load(self, batch, *more)

    monkeypatch.setattr(IptablesTools, "load", picky)
    return texts


class Outage:
    """Makes a device refuse SSH connections, old and new."""

    def __init__(self, site, node):
        self.site, self.node = site, node

    def __enter__(self):
        self.site.run("nft 'add table ip cut; add chain ip cut c { type filter hook input priority -500; };"
                      " add rule ip cut c tcp dport 22 reject with tcp reset'", self.node)  # fmt: skip

    def __exit__(self, *_):
        self.site.run("nft delete table ip cut", self.node)


def test_a_reply_has_every_figure_or_a_reason(site):
    result = site.enforce(DENY_A)
    timing = result["timing_ms"]
    assert timing["total"] >= timing["push"] + timing["verify"] + timing["compile"] > 0
    assert result["bytes"]["sent"] > 0 < result["bytes"]["received"]
    missing = {key for key in ("predicted_ms", "probes") if result[key] is None}
    missing |= {f"cpu_percent.{key}" for key in ("before", "mean") if result["cpu_percent"][key] is None}
    assert missing == result["not_measured"].keys()


def test_bytes_are_those_on_the_wire(linux):
    def counted():
        return [int(n) for n in linux.run("cd /sys/class/net/mgmt/statistics; cat rx_bytes tx_bytes").split()]

    linux.start()
    before = counted()
    result = linux.enforce(
        {"action": "deny", "source": [f"240.0.{n >> 7}.{n % 128 * 2}" for n in range(20_000)]}
    )
    for key, old, new in zip(("sent", "received"), before, counted(), strict=True):
        headers = 66 * result["bytes"]["packets"] + 5000  # and the CPU samples
        assert new - old - headers < result["bytes"][key] < new - old


def test_a_long_change_has_a_cpu_load(linux):
    linux.start()
    eventually(lambda: linux.state()["cpu_percent"] is not None)
    hosts = [f"240.{n >> 15}.{n >> 7 & 255}.{n % 128 * 2}" for n in range(200_000)]
    load = linux.enforce({"action": "deny", "source": hosts})["cpu_percent"]  # filled before its own push
    assert load["before"] is not None
    assert load["samples"] > 0
    assert 0 < load["mean"] <= load["peak"] <= 100


def test_only_the_difference_is_sent(site):
    hosts = [f"240.0.{n >> 7}.{n % 128 * 2}" for n in range(2000)]
    tail = [{"action": "deny", "service": "tcp/23"}, {"action": "permit", "source": "any"}]
    first = site.enforce({"action": "deny", "source": hosts}, *tail)
    for _ in range(2):
        again = site.enforce({"action": "deny", "source": hosts}, *tail)
        assert (again["added"], again["removed"]) == (0, 0)
    edited = site.enforce({"action": "deny", "source": [A, *hosts[1:]]}, *tail)
    assert (edited["added"], edited["removed"]) == (1, 1)
    assert edited["bytes"]["sent"] < first["bytes"]["sent"] / 10
    assert site.wire.passes(FROM_A, Packet(hosts[0], SERVER), Packet(hosts[1], SERVER)) == [
        False,
        True,
        False,
    ]


def test_a_dry_run_shows_commands_and_changes_nothing(site):
    site.enforce(DENY_A)
    for reply, counts in (
        (site.api.apply({"name": "new", "rules": [DENY_B]}, dry_run=True), (1, 0)),
        (site.api.withdraw("test", dry_run=True), (0, 1)),
    ):
        [result] = reply["deployment"]["devices"]
        assert (reply["deployment"]["status"], result["added"], result["removed"]) == ("planned", *counts)
        assert result["commands"]
    assert [policy["name"] for policy in site.api.get("/policies")["policies"]] == ["test"]
    assert site.enforce(DENY_A)["added"] == 0
    assert site.wire.passes(FROM_A, FROM_B) == [False, True]


@pytest.mark.parametrize(
    ("query", "body", "status", "detail"),
    [
        ("?dryrun=true", {"rules": [DENY_A]}, 422, "dryrun: unknown key"),
        ("?wait=-1", {"rules": [DENY_A]}, 422, "wait: "),
        (
            "",
            b"rules:\n- action: deny\n  source: 1.2.3\n",
            422,
            "line 3: rules[0].source: '1.2.3' is not an IP",
        ),
        ("", {"targets": ["fw-nft", "nope"], "rules": [DENY_A]}, 422, "targets[1]: 'nope' is not a device"),
        ("", {"rules": [{"action": "deny", "source": "169.254.1.1"}]}, 422, "nothing is left"),
        ("", {"rules": [{"action": "deny", "service": "icmp/255"}]}, 422, "on fw-ipt, iptables cannot"),
        ("", {"direction": "inbound", "rules": [DENY_A]}, 422, "on fw-nft, there is no interface eth9"),
        ("", b"", 422, "empty"),
    ],
)
def test_a_bad_request_is_a_problem_document_and_changes_nothing(fleet, query, body, status, detail):
    fleet.start(interfaces={"outside": "eth9"})
    data = body if isinstance(body, bytes) else json.dumps(body)
    response = requests.post(f"{fleet.url}/policies{query}", data=data, headers=AUTH)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert detail in response.json()["detail"]
    assert fleet.api.get("/deployments")["deployments"] == []
    assert fleet.run("nft list ruleset") == ""


def test_an_oversized_request_is_refused_unread(fleet):
    fleet.start()
    with socket.create_connection(("127.0.0.1", int(fleet.url.rpartition(":")[2]))) as connection:
        head = f"POST /policies HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"
        head += f"Content-Length: {2**30}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_versions_listing_and_rollback(fleet):
    fleet.enforce(DENY_A)
    fleet.enforce(DENY_B, description="second")
    fleet.enforce({"action": "deny", "destination": "192.0.2.0/29"}, name="other", targets="fw-ipt")

    def names(**query):
        return [policy["name"] for policy in fleet.api.get("/policies", **query)["policies"]]

    assert names() == names(owner="admin") == ["other", "test"]
    assert (names(device="fw-nft"), names(address=A), names(owner="nobody")) == (["test"], ["other"], [])
    assert names(cursor=fleet.api.get("/policies", limit=1)["next"]) == ["test"]
    assert fleet.api.get("/policies/test")["document"]["description"] == "second"
    assert fleet.api.roll_back("test")["version"] == 3
    assert fleet.wire.passes(FROM_A, FROM_B) == [False, True]
    fleet.withdraw()
    versions = fleet.api.get("/policies/test/versions")["versions"]
    assert [(v["version"], v["withdrawn"]) for v in versions] == [
        (4, True),
        (3, False),
        (2, False),
        (1, False),
    ]
    page = fleet.api.get("/deployments", limit=3, policy="test")
    assert [
        d["version"] for d in fleet.api.get("/deployments", cursor=page["next"], policy="test")["deployments"]
    ] == [1]
    for method, path in (
        ("GET", "/policies/test"),
        ("DELETE", "/policies/test"),
        ("GET", "/devices/x"),
        ("GET", "/deployments/x"),
    ):
        with pytest.raises(ApiError) as caught:
            fleet.api.call(method, path)
        assert caught.value.status == 404


def test_a_device_that_is_no_longer_a_target_drops_the_policy(fleet):
    fleet.enforce(DENY_A, targets="lab")
    fleet.enforce(DENY_A, targets="fw-ipt")
    assert [fleet.lab.wires[name].passes(FROM_A) for name in ("fw-nft", "fw-ipt")] == [[True], [False]]


def test_a_higher_permit_is_named_as_a_shadow(fleet):
    fleet.enforce(
        {"action": "permit", "source": "192.0.2.0/24", "service": "tcp/22"}, name="admins", priority=200
    )
    fleet.enforce({"action": "permit", "source": "any"}, name="below")
    assert fleet.api.apply({"rules": [DENY_A]})["shadowed_by"] == ["admins"]
    assert fleet.api.apply({"rules": [DENY_A | {"service": "udp"}]})["shadowed_by"] == []
    assert fleet.api.apply({"rules": [DENY_B]})["shadowed_by"] == []


def test_a_burst_shares_pushes_and_loses_nothing(site):
    site.start()
    hosts = [f"192.0.2.{n}" for n in range(1, 200, 2)]

    def post(host):
        return Client(site.url, TOKEN).apply({"rules": [{"action": "deny", "source": host}]})["deployment"]

    with ThreadPoolExecutor(25) as pool:
        deployments = list(pool.map(post, hosts))
    assert {deployment["status"] for deployment in deployments} == {"enforced"}
    assert any(deployment["devices"][0]["shared_with"] for deployment in deployments)
    assert not any(site.wire.passes(*(Packet(host, SERVER) for host in hosts)))


def test_expiry_lifts_only_its_own_claim_and_survives_a_restart(fleet, set_forward):
    fleet.enforce({"action": "deny", "source": [A, B]}, name="short", ttl="1h")
    fleet.enforce(DENY_A, name="long", ttl="30d")
    fleet.start()
    set_forward(3600)
    eventually(lambda: fleet.wire.passes(FROM_B) == [True])
    assert fleet.wire.passes(FROM_A) == [False]
    assert [policy["name"] for policy in fleet.api.get("/policies")["policies"]] == ["long"]


def test_an_unreachable_device_delays_no_other_and_catches_up_after_a_restart(fleet):
    fleet.enforce(DENY_B, name="gone")
    with Outage(fleet, "fw-ipt"):
        overtaken = fleet.api.apply(
            {"name": "test", "rules": [{"action": "deny", "source": "192.0.2.9"}]}, wait=0.5
        )
        reply = fleet.api.apply({"name": "test", "rules": [DENY_A]}, wait=0)
        withdrawal = fleet.api.withdraw("gone", wait=0)
        wanted = [("enforced", None), ("pending", "cannot reach 198.18.0.2 port 22: connection refused")]
        eventually(lambda: [(r["status"], r["error"]) for r in fleet.results_of(reply)] == wanted)
        assert fleet.status_of(reply) == "pending"
        assert fleet.status_of(overtaken) == "superseded"
        fleet.start(wait=False)
    eventually(lambda: fleet.status_of(reply) == fleet.status_of(withdrawal) == "enforced")
    assert fleet.lab.wires["fw-ipt"].passes(FROM_A, FROM_B, Packet("192.0.2.9", SERVER)) == [
        False,
        True,
        True,
    ]


def test_a_refused_policy_is_rolled_back_everywhere(fleet, poison):
    permit = {"action": "permit", "service": "tcp/1"}
    fleet.enforce(permit, DENY_A, ttl="1h")
    expiry = fleet.api.get("/policies/test")["expires_at"]
    poison.add(B)
    response = requests.post(
        f"{fleet.url}/policies", json={"name": "test", "rules": [permit, DENY_B]}, headers=AUTH
    )
    deployment = response.json()["deployment"]
    assert (response.status_code, deployment["status"]) == (502, "failed")
    assert [(r["status"], r["error"]) for r in deployment["devices"]] == [
        ("rolled_back", None),
        ("failed", "no thanks"),
    ]
    for device in fleet.devices:
        assert fleet.lab.wires[device.name].passes(FROM_A, FROM_B) == [False, True]
    restored = fleet.api.get("/policies/test")
    assert (restored["version"], restored["expires_at"]) == (3, expiry)


def test_a_refused_block_stays_where_it_holds_and_takes_no_other_with_it(fleet, poison, monkeypatch):
    monkeypatch.setattr(backlog, "RETRY_REFUSED_SECONDS", 0.1)
    monkeypatch.setattr(Linux, "check_seconds", 0.3)
    poison.add(B)
    fleet.start()
    hosts = ["192.0.2.1", "192.0.2.3", B, "192.0.2.5"]
    replies = fleet.api.block(hosts)["replies"]
    assert [reply["deployment"]["status"] for reply in replies] == [
        "enforced",
        "enforced",
        "partial",
        "enforced",
    ]
    fleet.start()
    fleet.enforce(DENY_A)
    packets = [Packet(host, SERVER) for host in (*hosts, A)]
    assert fleet.lab.wires["fw-nft"].passes(*packets) == [False] * 5
    assert fleet.lab.wires["fw-ipt"].passes(*packets) == [False, False, True, False, False]
    poison.clear()
    eventually(lambda: fleet.status_of(replies[2]) == "enforced")
    assert fleet.lab.wires["fw-ipt"].passes(FROM_B) == [False]


def test_read_back_catches_what_a_device_silently_ignored(linux, monkeypatch):
    linux.enforce(DENY_A, name="first")

    async def ignore(self, batch, questions=()):
        return await self._running.ask(questions)

    for kind in (NftTools, IptablesTools):
        monkeypatch.setattr(kind, "load", ignore)
    many = [f"240.0.0.{n}" for n in range(0, 200, 2)]
    for rule in (DENY_B, {"action": "deny", "source": many}, {"action": "deny", "service": "tcp/1"}):
        [result] = linux.api.apply({"rules": [rule]})["deployment"]["devices"]
        assert (result["status"], result["error"][:16]) == ("failed", "read-back failed")
    assert linux.api.withdraw("first")["deployment"]["status"] == "partial"


def test_a_new_store_does_not_wipe_a_working_firewall_unless_told_to(linux):
    linux.enforce(DENY_A)
    linux.stop()
    for file in linux.folder.glob("store.db*"):
        file.unlink()
    for _ in range(2):
        [result] = linux.start().api.apply({"name": "new", "rules": [DENY_B]})["deployment"]["devices"]
        assert "--take-over" in result["error"]
        assert linux.wire.passes(FROM_A) == [False]
    linux.service.devices[linux.name].vetoes.may_take_over = True
    linux.enforce(DENY_B, name="new")
    assert linux.wire.passes(FROM_A, FROM_B) == [True, False]


@pytest.mark.parametrize("noticed_by", ["check", "renewal"])
def test_a_long_list_that_was_emptied_is_put_back(linux, monkeypatch, noticed_by):
    monkeypatch.setattr(Linux, "check_seconds", 0.3 if noticed_by == "check" else 1000)
    feed = {"action": "deny", "source": [A, *(f"240.0.{n >> 7}.{n % 128 * 2}" for n in range(12_000))]}
    linux.enforce(feed)
    linux.run(TAMPERING["emptied"][linux.device.platform])
    if noticed_by == "check":
        eventually(lambda: linux.state()["drift_repaired_at"])
    else:
        linux.enforce(feed)
    assert linux.wire.passes(FROM_A) == [False]


def test_a_device_keeps_the_version_that_it_took_across_a_restart_until_that_expires(
    fleet, monkeypatch, set_forward
):
    monkeypatch.setattr(Linux, "check_seconds", 0.2)
    fleet.start(capacity=3)
    with Outage(fleet, "fw-ipt"):
        taken = fleet.api.apply({"name": "feed", "ttl": "1h", "rules": [DENY_A]}, wait=0)
        eventually(lambda: fleet.results_of(taken)[0]["status"] == "enforced")
        too_many = {"action": "deny", "source": [f"192.0.2.{n}" for n in (1, 3, 5, 9)]}
        fleet.api.apply({"name": "feed", "rules": [too_many]}, wait=0)
        eventually(lambda: fleet.state()["refused"])
        fleet.start(capacity=3, wait=False)
        eventually(lambda: fleet.state()["refused"] and fleet.state()["entries"] == 1)
        assert fleet.wire.passes(FROM_A) == [False]
        set_forward(3600)
        eventually(lambda: fleet.wire.passes(FROM_A) == [True])


def test_a_rollback_returns_to_a_version_that_only_some_devices_took(fleet, poison):
    permit = {"action": "permit", "service": "tcp/1"}
    poison.add(B)
    fleet.start()
    for wait, last in ((0, DENY_A), (30, {"action": "deny", "service": "tcp/3"})):
        reply = fleet.api.apply({"name": "test", "rules": [permit, DENY_B, last]}, wait=wait)
    assert reply["deployment"]["status"] == "failed"
    assert fleet.api.get("/policies/test")["document"]["rules"] == [permit, DENY_B, DENY_A]
    assert fleet.wire.passes(FROM_A, FROM_B) == [False, False]


def test_a_refused_password_is_not_tried_again_for_each_change(fleet, monkeypatch):
    logins, connect = [], LinuxDriver.connect

    async def counted(self):
        logins.append(self)
        await connect(self)

    monkeypatch.setattr(LinuxDriver, "connect", counted)
    fleet.start(wait=False, username="lab", password="wrong", ssh_key=None)
    for n in range(20):
        assert fleet.api.block([f"192.0.2.{n}"])["replies"][0]["deployment"]["status"] == "pending"
    assert len(logins) == len(fleet.devices)


TAMPERING = {
    "wiped": {"linux_nftables": WIPE, "linux_iptables": WIPE},
    "unhooked": {
        "linux_nftables": "nft 'add table ip agentsvc { flags dormant; }'",
        "linux_iptables": "iptables -t mangle -I PREROUTING -j ACCEPT",
    },
    "edited": {
        "linux_nftables": "r=$(nft list table ip agentsvc | sed 's/ drop / accept /');"
        ' echo "flush ruleset; $r" | nft -f -',
        "linux_iptables": "iptables-save | sed 's/-j DROP/-j RETURN/' | iptables-restore",
    },
    "emptied": {
        "linux_nftables": "nft flush set ip agentsvc $(nft list sets ip | awk '/set /{print $2; exit}')",
        "linux_iptables": "ipset flush",
    },
}


@pytest.mark.parametrize("how", TAMPERING)
@pytest.mark.parametrize("noticed_by", ["check", "change", "restart"])
def test_tampering_is_repaired(linux, monkeypatch, how, noticed_by):
    monkeypatch.setattr(Linux, "check_seconds", 0.3 if noticed_by == "check" else 1000)
    linux.enforce(DENY_A)
    if noticed_by == "restart":
        linux.stop()
    linux.run(TAMPERING[how][linux.device.platform])
    if noticed_by == "change":
        assert linux.wire.passes(FROM_A) == [True]
        linux.enforce(DENY_A, name="again")
    else:
        if noticed_by == "restart":
            linux.start()
        eventually(lambda: linux.state()["drift_repaired_at"])
    assert linux.wire.passes(FROM_A, FROM_B) == [False, True]


def test_the_service_does_not_start_without_a_policy_that_it_can_no_longer_express(fleet):
    fleet.enforce(DENY_A, direction="inbound")
    with pytest.raises(ServiceError, match="test does not suit the device fw-nft"):
        fleet.start(interfaces=None)


def test_a_mistyped_inventory_lifts_no_policy(fleet):
    fleet.enforce(DENY_A, direction="inbound", targets="lab")
    with pytest.raises(ServiceError, match="fw-nft would lose the stored policy test, whose target lab"):
        fleet.start(groups="Lab")
    fleet.start(interfaces={"outside": "outsde"}, wait=False)
    eventually(lambda: "no interface outsde" in fleet.state()["error"])
    assert fleet.wire.passes(FROM_A) == [False]


def test_devices_that_share_a_probe_server_all_get_readings(fleet):
    reply = fleet.start(probes=True).api.apply({"rules": [{"action": "deny", "service": "tcp/1"}]})
    for result in reply["deployment"]["devices"]:
        assert [reading["not_measured"] for reading in result["probes"].values()] == [{}, {}]


def test_probes_run_around_a_change_and_a_block_shares_later_ones(fleet):
    fleet.start(probes=True)
    result = fleet.enforce({"action": "deny", "service": "tcp/80"}, targets="fw-nft")
    before, after = result["probes"]["before"], result["probes"]["after"]
    assert before["latency_ms"] > 0
    assert before["throughput_mbps"] > 0 < after["throughput_mbps"]
    assert after["latency_ms"] is None
    assert after["not_measured"] == {"latency_ms": "198.19.1.2 port 80: no answer"}
    assert fleet.api.withdraw("test", probe=False)["deployment"]["devices"][0]["probes"] is None

    deployment = fleet.api.apply({"targets": "fw-nft", "rules": [DENY_A]})["deployment"]
    probes = deployment["devices"][0]["probes"]
    assert probes["after"] is None
    assert probes["before"]["age_seconds"] >= 0
    assert eventually(
        lambda: fleet.api.get(f"/deployments/{deployment['id']}")["devices"][0]["probes"]["after"]
    )["latency_ms"]


def test_a_block_overtakes_a_probed_change_and_voids_its_readings(linux, monkeypatch):
    async def late(self, before, judge=Probing._judge):
        await asyncio.to_thread(blocked.wait, 60)
        return await judge(self, before)

    blocked = threading.Event()
    monkeypatch.setattr(Probing, "_judge", late)
    linux.start(probes=True)
    slow = linux.api.apply({"name": "slow", "rules": [{"action": "deny", "service": "tcp/1"}]}, wait=0)
    eventually(lambda: linux.status_of(slow) == "enforced")
    linux.enforce(DENY_A)
    blocked.set()
    path = f"/deployments/{slow['deployment']['id']}"
    eventually(lambda: "came between" in linux.api.get(path)["devices"][0]["not_measured"].get("probes", ""))


def test_ping_is_the_latency_probe_without_a_port(fleet):
    fleet.start(probes={"target": fleet.device.management})
    reading = fleet.api.probe(fleet.name)
    assert reading["latency_ms"] > 0
    assert reading["not_measured"].keys() == {"throughput_mbps"}
