"""The forecast, and the ways in which long work makes room for a block."""

import asyncio
import random
import threading
from statistics import median

import pytest

from agentsvc.effects import Effects, Observation
from agentsvc.forecast import Forecast
from agentsvc_drivers.driver import Work
from agentsvc_drivers.ios import writing
from agentsvc_drivers.linux import preload
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_drivers.linux.platform import Linux
from agentsvc_drivers.shell import Shell
from agentsvc_policies.linux import layout
from tests.conftest import WIPE, eventually, hosts
from tests.traffic import flowing
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, FROM_A = {"action": "deny", "source": A}, Packet(A, SERVER)


def feed(addresses, name="feed"):
    return {"name": name, "rules": [{"action": "deny", "source": addresses}]}


def passing(site, *sources):
    return site.wire.passes(*(Packet(source, SERVER) for source in sources))


def test_the_forecast_learns_a_fixed_cost_and_a_cost_a_line_for_each_kind():
    chance, forecast, errors, held = random.Random(1), Forecast(), [], []
    assert forecast.predict(Work("edit", 1, 0, 0), 1) is None
    for number in range(600):
        kind, lines = chance.choice(("edit", "swap")), round(10 ** chance.uniform(0, 4))
        ms = (5 + 0.2 * lines if kind == "edit" else 300 + 0.05 * lines) * chance.lognormvariate(0, 0.1)
        ms *= chance.choice([1] * 30 + [5])
        if number > 100:
            predicted = forecast.predict(Work(kind, lines, 0, 0), lines)
            errors.append(abs(predicted.median / ms - 1))
            held.append(predicted.low <= ms <= predicted.high)
        forecast.record(Work(kind, lines, 0, 0), lines, ms)
    assert median(errors) < 0.1
    assert 0.85 < sum(held) / len(held) < 0.99


def test_far_from_what_was_measured_the_interval_spans_both_explanations():
    forecast = Forecast()
    for _ in range(20):
        forecast.record(Work("edit", 1, 0, 0), 1, 4)
    for kind in ("edit", "swap"):
        predicted = forecast.predict(Work(kind, 999, 0, 0), 999)
        assert predicted.low < 4 < predicted.median < 2000 < predicted.high


def test_an_effect_is_expected_only_where_probes_support_one():
    effects = Effects()
    assert effects.expect(0, 1) is None
    effects.record(Observation(1, 5, 0.2, 1000))
    assert effects.expect(5, 6).throughput_mbps.after == 1000
    assert effects.expect(5, 1005) is None
    effects.record(Observation(2, 1005, 0.4, 250))
    expected = effects.expect(5, 505)
    assert (expected.latency_ms.after, expected.throughput_mbps.after) == (0.3, 400)
    assert effects.expect(5, 5000) is None


def test_a_dry_run_has_a_forecast_once_a_change_has_been_timed_even_before_a_restart(site):
    def planned():
        return site.api.apply(feed(hosts(30)), dry_run=True)["deployment"]["devices"][0]

    site.start(capacity=500)
    assert planned()["not_measured"]["predicted_ms"] == "no change has been timed on this device yet"
    held = site.enforce(DENY_A)["entries"]
    site.start(capacity=500)
    result = planned()
    assert (result["entries"], result["capacity"]) == (held + 30, 500)
    assert (
        0 < result["predicted_ms"]["low"] < result["predicted_ms"]["median"] < result["predicted_ms"]["high"]
    )
    assert site.enforce(*feed(hosts(30))["rules"], name="feed")["predicted_ms"]
    long = feed(hosts(400, 241))  # a router builds a new list for it
    replies = [site.api.apply(long, dry_run=dry)["deployment"]["devices"][0] for dry in (True, False)]
    assert replies[0]["predicted_ms"] == replies[1]["predicted_ms"]


def test_a_dry_run_expects_what_the_probes_have_shown(nft):
    nft.start(probes={"target": nft.device.management}).enforce(DENY_A)
    nft.api.probe(nft.name)
    expected = nft.api.apply(feed([B]), dry_run=True)["deployment"]["devices"][0]["expected"]
    assert expected["latency_ms"]["after"] > 0
    assert expected["throughput_mbps"] is None


@pytest.fixture
def gate(monkeypatch):
    """Lists of 1,000 count as very long, and their read-back waits while `open` is clear."""
    monkeypatch.setattr(layout, "LONG_BLOCK", 1000)
    monkeypatch.setattr(preload, "_CHUNK", 400)
    monkeypatch.setattr(Linux, "check_seconds", 0.1)
    gate = threading.Event()
    gate.reached = threading.Event()
    for kind in (NftTools, IptablesTools):

        async def wait(self, *arguments, original=kind.expect_filled):
            gate.reached.set()
            await asyncio.to_thread(gate.wait, 20)
            await original(self, *arguments)

        monkeypatch.setattr(kind, "expect_filled", wait)
    yield gate
    gate.set()


def set_count(site):
    return len(
        site.run("nft list sets ip | grep ' set \\|\tset ' || ipset list -name | grep _4").splitlines()
    )


def test_a_block_passes_a_very_long_list_and_a_withdrawal_does_not(linux, gate):
    many = hosts(1500)
    linux.enforce({"action": "deny", "source": many[0]}, name="old")
    long = linux.api.apply(feed(many), wait=0)
    withdrawal = linux.api.withdraw("old", wait=0)
    assert gate.reached.wait(15)
    linux.enforce(DENY_A)
    assert passing(linux, A, many[0], many[1]) == [False, False, True]
    with flowing(linux, [Packet(many[0], SERVER)]) as counts:
        gate.set()
        eventually(lambda: linux.status_of(withdrawal) == "enforced")
    [result] = linux.api.get(f"/deployments/{long['deployment']['id']}")["devices"]
    assert (counts["arrived"], result["added"], result["bytes"]["sent"] > 15_000) == ([0], 1500, True)

    edited = linux.api.apply(feed([B, *many[1:]]))["deployment"]["devices"][0]
    assert (edited["added"], edited["removed"], edited["bytes"]["sent"] < 15_000) == (1, 1, True)
    with flowing(linux, [Packet(B, SERVER)]) as counts:
        replaced = linux.api.apply(feed([B, *hosts(1500, 241)]))["deployment"]["devices"][0]
    assert (counts["arrived"], replaced["added"], replaced["removed"]) == ([0], 1500, 1499)
    assert linux.start().api.apply(feed([B, *hosts(1500, 241)]))["deployment"]["devices"][0]["added"] == 0
    linux.withdraw("feed")
    assert (passing(linux, A, B), set_count(linux), linux.events("drift")) == ([False, True], 1, [])


@pytest.mark.parametrize("meanwhile", ["superseded", "withdrawn", "wiped", "queued behind"])
def test_what_befalls_a_list_while_it_is_being_filled(linux, gate, meanwhile):
    linux.enforce(DENY_A)
    linux.api.apply(feed(hosts(1500)), wait=0)
    assert gate.reached.wait(15)
    if meanwhile == "wiped":
        linux.run(WIPE)
    elif meanwhile == "withdrawn":
        linux.api.withdraw("feed", wait=0)
    else:
        linux.api.apply(feed(hosts(1500, 241), "feed" if meanwhile == "superseded" else "other"), wait=0)
    if meanwhile == "queued behind":
        linux.api.apply(feed(hosts(1500)), wait=0)
    gate.set()
    wanted = [meanwhile in ("superseded", "withdrawn"), meanwhile in ("withdrawn", "wiped")]
    eventually(lambda: not linux.state()["pending"] and set_count(linux) == 3 - sum(wanted))
    assert passing(linux, A, hosts(1500)[-1], hosts(1500, 241)[-1]) == [False, *wanted]


def test_a_block_overtakes_a_long_build_on_a_router(xe, monkeypatch):
    async def slowly(cli, block, configure=writing.configure):
        await configure(cli, block)
        await asyncio.sleep(1 if len(block.lines) > 10 else 0)

    monkeypatch.setattr(writing, "_CHUNK_SECONDS", 0.01)
    xe.start(transport="telnet").enforce({"action": "deny", "source": B}, name="first")
    monkeypatch.setattr(writing, "configure", slowly)
    long = xe.api.apply(feed(hosts(900)), wait=0)
    eventually(lambda: hosts(1)[0] in xe.ios("show ip access-lists"))
    xe.enforce(DENY_A)
    assert (xe.status_of(long), passing(xe, A, hosts(1)[0])) == ("pending", [False, True])
    monkeypatch.undo()
    eventually(lambda: xe.status_of(long) == "enforced")
    assert passing(xe, A, B, *hosts(900)[::899]) == [False] * 4


@pytest.mark.parametrize("ignored", [False, True])
def test_many_removals_are_read_back_down_to_the_last_one(linux, monkeypatch, ignored):
    many = hosts(200)
    linux.enforce(*feed(many)["rules"])
    for kind in (NftTools, IptablesTools) if ignored else ():

        async def load(self, batch, questions=(), original=kind.load):
            await original(self, batch)
            if many[150] in " ".join(batch.lines) and batch.lines[-1].startswith("del"):
                linux.edit_set("add", many[150])
            return await self._running.ask(questions)

        monkeypatch.setattr(kind, "load", load)
    [result] = linux.api.apply(feed(many[:100], "test"))["deployment"]["devices"]
    assert (many[150] in (result["error"] or ""), result["status"] == "enforced") == (ignored, not ignored)


def test_a_block_and_its_read_back_share_a_round_trip(linux, monkeypatch):
    async def counted(self, request, *more, exchange=Shell.exchange):
        requests.extend([request] * ("/proc/stat" not in request))
        return await exchange(self, request, *more)

    monkeypatch.setattr(Linux, "check_seconds", 1000)
    linux.enforce({"action": "deny", "source": B}, name="first")
    assert linux.api.get(f"/devices/{linux.name}/rules")  # it takes its turn after the first check
    requests = []
    monkeypatch.setattr(Shell, "exchange", counted)
    linux.enforce(DENY_A)
    linux.withdraw("first")
    assert len(requests) == (2 if linux.device.platform == "linux_nftables" else 4)  # and iptables-save
    assert passing(linux, A, B) == [False, True]


def test_old_seals_do_not_pile_up_and_the_newest_counts(fleet):
    for port in range(1, 12):
        fleet.enforce({"action": "deny", "source": A, "service": f"tcp/{port}-80"}, targets="fw-ipt")
    assert 0 < fleet.run("iptables -t mangle -S agentsvc-seal", "fw-ipt").count("-A ") <= 8
    before = fleet.run("iptables -t mangle -S", "fw-ipt")
    fleet.start().enforce({"action": "deny", "source": B}, name="block")
    assert (fleet.run("iptables -t mangle -S", "fw-ipt"), fleet.events("drift")) == (before, [])
