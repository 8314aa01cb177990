"""bench-deploy. These check what it reports, never how fast it was."""

import json
import os
import subprocess
import sys
import sysconfig

import pytest
from click.testing import CliRunner

from agentsvc import state
from agentsvc.cli import main
from agentsvc_benchmarks.lab import Lab
from agentsvc_benchmarks.lab.sandbox import LabError
from tests.conftest import ROOT, cli, hosts
from tests.test_cli import serving
from tests.wire import Packet

FIELDS = {"platform", "transport", "agent", "emulated", "rules", "seconds", "bytes_sent", "bytes_total"}
FIELDS |= {"mean_packet_bytes", "cpu_percent", "verified", "probes"}


def results(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["results"]


def test_a_verified_row_for_each_platform_on_a_shaped_link(root):
    rows = results(cli("bench-deploy", "--rules", 1000, "--link", "10M", "--rounds", 3, "--json"))
    assert [(row["platform"], row["transport"], row["emulated"]) for row in rows] == [
        ("linux_nftables", "ssh", False),
        ("linux_iptables", "ssh", False),
        *(("cisco_ios", transport, True) for transport in ("telnet", "ssh", "http")),
    ]
    for row in rows:
        assert row.keys() >= FIELDS
        assert row["verified"]
        assert 10_000 < row["bytes_sent"] < row["bytes_total"] <= 380_000
        assert 66 < row["mean_packet_bytes"] < 1514
        assert row["cpu_percent"]["mean"] >= 0
        for reading in row["probes"].values():
            assert reading["latency_ms"] > 0
            assert 0 < reading["throughput_mbps"] < 10


@pytest.mark.parametrize("bind", [[], ["--bind"]])
def test_a_users_device_is_left_as_it_was_found(linux, bind):
    linux.enforce({"action": "deny", "source": "192.0.2.7"})
    linux.stop()
    before = linux.run("nft --stateless list ruleset; ipset list -n")
    arguments = ("--rules", 20, "--rounds", 1, "--baselines", "--json", *bind)
    rows = results(cli("bench-deploy", "--inventory", linux.inventory(), "--device", linux.name, *arguments))
    assert [(row["agent"], row["verified"]) for row in rows] == [("agentsvc", True), ("netmiko", True)]
    assert linux.run("nft --stateless list ruleset; ipset list -n") == before


@pytest.mark.parametrize(
    ("transport", "other"), [("telnet", "telnet-2006"), ("http", "http-2006"), ("ssh", "netmiko")]
)
def test_a_users_router_is_left_as_it_was_found(xe, transport, other):
    xe.configure(
        "access-list 101 permit ip any any",
        "interface Gi0/1",
        "ip access-group 101 in",
        "interface Gi0/0",
        "ip access-group 102 in",
    )
    before = xe.ios("show running-config"), xe.ios("show startup-config")
    arguments = ("--device", xe.name, "--rules", 20, "--rounds", 1, "--baselines", "--json")
    rows = results(
        cli("bench-deploy", "--inventory", xe.inventory(transport=transport, save=True), *arguments)
    )
    assert [(row["agent"], row["verified"]) for row in rows] == [("agentsvc", True), (other, True)]
    assert (xe.ios("show running-config"), xe.ios("show startup-config")) == before


def test_a_run_on_a_users_device_seeds_its_forecast(nft):
    def predicted():
        policy = {"name": "p", "rules": [{"action": "deny", "source": hosts(20)}]}
        return nft.api.apply(policy, dry_run=True)["deployment"]["devices"][0]["predicted_ms"]

    (nft.folder / "store.db").symlink_to(state.STORE)
    arguments = ("--device", nft.name, "--rules", 20, "--rounds", 2, "--state", nft.folder, "--json")
    [row] = results(cli("bench-deploy", "--inventory", nft.inventory(), *arguments))
    nft.start()
    assert row["verified"]
    assert 0 < predicted()["low"] < predicted()["high"]


def test_without_the_labs_packages_the_router_runs_alone(monkeypatch):
    def refuse(self):
        raise LabError("no namespaces here")

    monkeypatch.setattr(Lab, "__enter__", refuse)
    done = CliRunner().invoke(main, ["bench-deploy", "--rules", "50", "--rounds", "1", "--json"])
    report = json.loads(done.stdout)
    assert [(row["transport"], row["verified"]) for row in report["results"]] == [
        ("telnet", True),
        ("ssh", True),
        ("http", True),
    ]
    assert "no namespaces here" in report["remarks"][0]
    assert all(row["probes"] is None and row["not_measured"]["probes"] for row in report["results"])


def test_a_managed_device_is_measured_through_its_service(fleet):
    fleet.enforce({"action": "deny", "source": "any"}, direction="inbound", priority=0)
    arguments = ("--inventory", fleet.inventory(), "--device", fleet.name, "--bind", "--rounds", 1, "--json")
    assert results(fleet.cli("bench-deploy", *arguments))[0]["verified"]
    assert len(fleet.api.get("/deployments")["deployments"]) == 3
    assert [policy["name"] for policy in fleet.api.get("/policies")["policies"]] == ["test"]
    assert fleet.wire.passes(Packet("192.0.2.7", "203.0.113.1")) == [False]


def test_the_wheel_runs_outside_the_checkout(root, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True
    )
    command = [sys.executable, "-S", "-m", "agentsvc"]  # -S: without the editable install
    where = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": f"{tmp_path}/site:{sysconfig.get_path('purelib')}"},
    }
    bench = [
        *command,
        "bench-deploy",
        "--rules",
        "10",
        "--rounds",
        "1",
        "--platform",
        "linux_nftables",
        "--json",
    ]
    assert results(subprocess.run(bench, capture_output=True, text=True, **where))[0]["verified"]
    with serving(command, "--lab", **where) as (_, ready):
        assert cli("block", "192.0.2.7", "--url", ready["url"]).returncode == 0
