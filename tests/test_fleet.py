"""Instances that share PostgreSQL. With --full, each fault is inflicted ten times, and timed."""

import asyncio
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psycopg
import pytest

from agentsvc.client import ApiError, Client
from agentsvc.errors import ServiceError
from agentsvc.fleet.leases import Leases
from agentsvc.probing import Probing
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.inventory import read_inventory
from agentsvc_drivers.platforms import PLATFORMS
from tests import reference, test_changes, test_service
from tests.conftest import TOKEN, cli, eventually, hosts, refusal
from tests.instances import Instances
from tests.test_alerts import notify
from tests.test_changes import DENY_A, DENY_B, FROM_A, FROM_B, A, B
from tests.test_faults import ANCHOR, BYSTANDER, PACKETS, Sender, check_store
from tests.test_service import poison  # noqa: F401


@pytest.fixture
def store_kind(request):
    return getattr(request, "param", "postgresql")


def pair(site, **settings):
    """Clients of two instances."""
    first = site.start(**settings).api
    return first, Client(site.serve("second", site.inventory(**settings))[1], TOKEN, retries=0)


class Balancer:
    """Sends each request to any instance, and gives up on one that is frozen."""

    def __init__(self, instances):
        self.clients = [instances.client(name) for name in instances.names]

    def call(self, *request, **body):
        return random.choice(self.clients).call(*request, timeout=3, **body)


def test_no_acknowledged_change_is_lost_and_the_others_take_over(everything, postgres, full):
    site, done, seconds = everything, threading.Event(), defaultdict(list)
    with Instances(site) as instances, ThreadPoolExecutor(4) as pool:
        api = instances.client("a")
        assert api.block([ANCHOR.source])["replies"][0]["deployment"]["status"] == "enforced"
        senders = [Sender(SimpleNamespace(url=instances.urls["a"], met=set()), n) for n in range(4)]
        for sender in senders:
            sender.api = Balancer(instances)
        running = [pool.submit(sender.run, lambda: not done.is_set()) for sender in senders]

        def timed(fault, asked, victim=None):
            def is_over():
                with suppress(ServiceError):
                    return not {None, victim} & {*instances.drivers(asked).values()}

            started = time.monotonic()
            eventually(is_over, 150)
            seconds[fault].append(round(time.monotonic() - started, 1))
            for device in site.devices:
                assert site.lab.wires[device.name].passes(ANCHOR, BYSTANDER) == [False, True]

        def busiest():
            victim = Counter(instances.settled("a").values()).most_common(1)[0][0]
            return victim, next(name for name in instances.names if name != victim)

        try:
            for router in (device for device in site.devices if device.profile):
                with site.console(router.name) as console:
                    console.run("emulator set minute_seconds 1.5")
            for _ in range(10 if full else 1):
                victim, other = busiest()
                instances.kill(victim)
                timed("kill -9", other, victim)
                instances.start(victim)

                victim, other = busiest()
                instances.pause(victim)
                timed("pause", other, victim)
                instances.wake(victim)

                postgres.crash()
                time.sleep(3 if full else 0)
                postgres.start()
                timed("PostgreSQL's crash", "a")
        finally:
            done.set()
        for sender in running:
            sender.result()

        stored = check_store(api, senders)
        wanted = [reference.passes(stored.values(), packet) for packet in PACKETS]
        for name in instances.names:
            listed = instances.client(name).get("/policies")["policies"]
            assert {policy["name"] for policy in listed} == stored.keys()
        for device in site.devices:
            eventually(lambda name=device.name: site.lab.wires[name].passes(*PACKETS) == wanted, 40)
        eventually(lambda: not api.get("/deployments", status="pending")["deployments"], 40)
    statuses = Counter(reply["deployment"]["status"] for s in senders for _, reply in s.acknowledged)
    print(
        f"{statuses.total()} changes: {dict(statuses)}; seconds until every device is driven: {dict(seconds)}"
    )
    assert "internal error" not in instances.log.read_text()


@pytest.mark.parametrize("store_kind", ["shared"], indirect=True)
class TestWhenAnotherInstanceDrives:
    """The same scenarios as for one instance. `--store shared` runs the others that way too."""

    test_dry_run = staticmethod(
        lambda nft: test_service.test_a_dry_run_shows_commands_and_changes_nothing(nft)
    )
    test_refusal = staticmethod(test_service.test_a_refused_policy_is_rolled_back_everywhere)
    test_targets = staticmethod(test_service.test_a_device_that_is_no_longer_a_target_drops_the_policy)
    test_guard = staticmethod(
        test_changes.test_a_change_that_breaks_the_guard_is_rolled_back_and_a_block_is_not
    )
    test_restart = staticmethod(test_changes.test_a_change_that_waits_across_a_restart_is_still_guarded)
    test_network = staticmethod(
        test_changes.test_a_network_that_a_device_refuses_is_put_back_with_all_its_policies
    )
    test_pause = staticmethod(
        test_changes.test_a_paused_device_is_left_alone_and_a_released_one_is_as_it_was_found
    )

    def test_hits_traces_and_the_optimiser(self, nft):
        rules = [DENY_A, {"action": "permit", "source": B}, DENY_A, DENY_B]
        nft.enforce(*rules, optimize=True)
        assert nft.wire.passes(FROM_A, FROM_B) == [False, True]
        assert sum(
            r["packets"] for r in nft.api.get("/devices/fw-nft/rules")["rules"] if r["policy"] == "test"
        )
        packet = {"source": A, "destination": FROM_A.destination}
        assert nft.api.call("POST", "/devices/fw-nft/trace", json=packet)["decided_by"]["rule"] == 0
        assert nft.state()["instance"] == "driver"


def test_what_one_instance_acknowledges_the_next_request_to_another_meets(nft):
    one, other = pair(nft)
    events = other.events(kinds=["apply", "deployment"])
    one.put_network("staff", [A])
    other.apply({"name": "p", "rules": [{"action": "deny", "source": "staff"}]})
    assert one.put_network("staff", [B])["replies"][0]["deployment"]["status"] == "enforced"
    assert nft.wire.passes(FROM_A, FROM_B) == [True, False]
    reply = one.apply({"name": "p", "rules": [DENY_A]}, confirm=60)
    assert other.confirm(reply["deployment"]["id"])["confirm_by"] is None
    assert one.get(f"/deployments/{reply['deployment']['id']}")["confirm_by"] is None
    lapsing = other.apply({"name": "p", "rules": [DENY_B]}, confirm=0.3)
    eventually(lambda: nft.status_of(lapsing) == "rolled_back")
    assert other.get("/policies/p")["version"] == 5
    seen = [
        (e["kind"], e["version"], e["detail"].get("status")) for e, _ in zip(events, range(5), strict=False)
    ]
    assert seen == [("apply", 1, None), *(("deployment", n, "enforced") for n in (1, 2)), ("apply", 3, None),
                    ("deployment", 3, "enforced")]  # fmt: skip
    agent = Client(other._connection._url, nft.token(), retries=0)
    agent.get("/devices")
    one.revoke("ids")
    assert refusal(agent.get, "/devices").startswith("401")
    assert refusal(other.get, "/policies/%00/versions").startswith("404")


def test_a_change_that_was_pushed_and_not_yet_judged_is_judged_by_the_next_driver(nft, monkeypatch):
    test_changes.guarded(nft)
    stalled, judge = nft.service.device(nft.name).reconciler.probing, Probing._judge

    async def never(self, before):
        return await (asyncio.Future() if self is stalled else judge(self, before))

    monkeypatch.setattr(Probing, "_judge", never)
    reply = nft.api.apply(test_changes.CUT, wait=0)
    eventually(lambda: nft.status_of(reply) == "enforced")
    first, nft.stack = nft.stack, type(nft.stack)()
    with first:
        nft.api = Client(nft.serve("next", nft.folder / "inventory.yaml")[1], TOKEN)
    eventually(lambda: nft.status_of(reply) == "rolled_back")


def test_an_instance_that_freezes_while_it_writes_holds_up_no_other(nft):
    with Instances(nft, "ab") as instances, psycopg.connect(nft.database) as holder:
        instances.settled("b")
        holder.execute("lock table versions in share mode")
        with suppress(ServiceError):
            instances.client("a").call("POST", "/policies", json={"rules": [DENY_B]}, timeout=0.1)
        eventually(lambda: holder.execute("select from pg_locks where not granted and relation > 0").rowcount)
        instances.pause("a")
        holder.rollback()
        assert instances.client("b").block([A], wait=60)["replies"][0]["deployment"]["status"] == "enforced"
        assert nft.wire.passes(FROM_A) == [False]


def test_an_instance_that_is_taken_for_dead_while_it_starts_carries_on(nft, monkeypatch):
    def swept(self, *arguments, renew=Leases.renew):
        monkeypatch.setattr(Leases, "renew", renew)
        with psycopg.connect(nft.database) as other:
            others = "pid <> pg_backend_pid() and datname = current_database()"
            other.execute(f"select pg_terminate_backend(pid, 5000) from pg_stat_activity where {others}")
        return renew(self, *arguments)

    monkeypatch.setattr(Leases, "renew", swept)
    api = Client(nft.start(wait=False).url, TOKEN)
    assert api.wait(api.block([A])["replies"][0])["status"] == "enforced"


def test_alerts_about_one_address_may_come_to_any_instance(nft):
    urls = [each._connection._url for each in pair(nft)]
    token = nft.token()
    agents = [Client(url, token) for url in urls]

    def send(number, status):
        return notify(agents[number % 2], (A, f"alert{number}", status))[A]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(4), ["firing"] * 4))
        assert [send(number, "firing") for number in (0, 1)] == ["repeated"] * 2
        assert list(pool.map(send, range(1, 4), ["resolved"] * 3)) == ["kept"] * 3
    assert nft.wire.passes(FROM_A) == [False]
    assert notify(agents[1], (A, "alert0", "resolved")) == {A: "lifted"}
    assert nft.wire.passes(FROM_A) == [True]


def test_a_driver_that_can_no_longer_log_in_hands_over_with_a_probed_change_waiting(nft, monkeypatch):
    monkeypatch.setattr("agentsvc.fleet.reach._GIVE_UP_SECONDS", 0.5)
    nft.inventory()
    for name in "ab":
        (nft.folder / name).write_bytes((nft.folder / "known_hosts").read_bytes())
        nft.api = Client(
            nft.serve(name, nft.inventory(file=f"{name}.yaml", known_hosts=name, probes=True))[1], TOKEN
        )
    eventually(lambda: [i["cannot_reach"] for i in nft.api.get("/instances")["instances"]] == [[], []])
    eventually(lambda: nft.state()["reachable"])
    (nft.folder / nft.api.act_on(nft.name, "pause")["instance"]).write_text("")
    nft.api.act_on(nft.name, "resume")
    nft.api.apply({"rules": [{"action": "permit", "service": "tcp/1"}]}, wait=0)
    assert nft.api.wait(nft.api.block([A], wait=0)["replies"][0])["status"] == "enforced"


def test_an_agent_cannot_pass_its_cap_by_asking_two_instances_at_once(nft):
    _, other = pair(nft)
    token = nft.token(max_entries=10)

    def send(number):
        with suppress(ApiError):
            url = (nft.url, other._connection._url)[number % 2]
            return Client(url, token).apply({"rules": [{"action": "deny", "source": hosts(6, 240 + number)}]})

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(send, range(8))))) == 1


def test_a_default_deny_lets_in_an_instance_that_comes_from_another_address(nft):
    nft.enforce({"action": "deny", "source": "any"}, direction="both")
    nft.run("ip route add 198.18.0.1 via 198.18.1.1", "outside")
    first, nft.stack = nft.stack, type(nft.stack)()
    try:
        with nft.lab.entered("outside"), first:
            nft.api = Client(nft.serve("far", nft.inventory())[1], TOKEN)
            eventually(
                lambda: [i["cannot_reach"] for i in nft.api.get("/instances")["instances"]] == [[], []], 40
            )
        with nft.lab.entered("outside"):
            assert nft.api.block([A])["replies"][0]["deployment"]["status"] == "enforced"
            assert nft.state()["instance"] == "far"
        assert nft.wire.passes(FROM_B) == [False]
    finally:
        nft.run("ip route del 198.18.0.1", "outside")


@pytest.mark.parametrize(
    ("name", "transport"),
    [("fw-nft", "ssh"), ("fw-ipt", "telnet"), ("rt-ios", "telnet"), ("rt-xe", "ssh"), ("rt-xe", "netmiko")],
)
@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
async def test_a_new_driver_ends_the_logins_of_the_old(everything, name, transport):
    devices = {device.name: device for device in everything.devices}
    everything.devices = [devices[name]]
    device = read_inventory(
        everything.inventory(**everything.lab.changes_for(devices[name], transport))
    ).devices[name]
    old, new = (PLATFORMS[device.platform].driver(device.tagged(tag), Scope()) for tag in ("old", "new"))
    try:
        await old.connect()
        await new.connect()
        facts = await new.facts()
        await new.end_logins(facts.connection.clients)
        with pytest.raises(Unreachable):
            await old.facts()
        assert await new.facts() == facts
    finally:
        await old.close()
        await new.close()


def test_an_instance_stops_rather_than_follow_a_store_that_has_gone_back(nft):
    with Instances(nft, "a") as instances:
        instances.client("a").block([A])
        with psycopg.connect(nft.database) as connection:
            connection.execute("select pg_advisory_xact_lock(%s)", [int.from_bytes(b"agentsvc")])
            connection.execute("delete from changes")
        assert instances.processes["a"].wait(30) == 1
    assert "not the one that this instance has followed" in instances.log.read_text()
    assert nft.wire.passes(FROM_A) == [False]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql://u:hunter2@h/d", "must be like postgresql://"),
        ("postgresql://u:hunter2@x@h/d", "%40"),
        ("postgresql://u:hunter2@/d?host=a,b&port=1", "several servers"),
        (
            "postgresql://u:hunter2@127.0.0.1:1/d?password=hunter2",
            "cannot use the store postgresql://u@127.0.0.1:1/d",
        ),
    ],
)
def test_a_bad_database_is_named_without_its_password(url, message):
    done = cli("token", "list", "--database", url)
    assert done.returncode and message in done.stderr and "hunter2" not in done.stderr
