"""A tiny form of each study, with the real tools on the lab. Only planted rates are held to a figure."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import LINUX, Places, eventually, open_site
from tests.test_bench_method import recorded

TINY = ("--quick", "--repetitions", "1")


def reported(folder):
    page = (folder / "report.html").read_text()
    assert "<svg" in page
    assert not re.search(r'(src|href)="(?!#|data:)', page), "the page needs another file"
    assert (folder / "results.csv").read_text().startswith("sweep,series,x,figure,unit,mean,spread")
    report = json.loads((folder / "results.json").read_text())
    report["means"] = {(r["sweep"], r["series"], r["x"], r["figure"]): r["mean"] for r in report["results"]}
    return report


def started(folder, *arguments):
    command = [sys.executable, "-m", "agentsvc", *map(str, arguments), "--json", "--out", folder]
    command[:0] = ["nice", "-n", "-5"] * ("bandwidth" in arguments)  # other tests must not starve its links
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--state", folder], **pipes)


def run(folder, *arguments):
    process = started(folder, *arguments)
    printed, said = process.communicate(timeout=200)
    assert (folder / "results.json").exists(), said
    report = reported(folder)
    assert (process.returncode, report["complete"]) == (0, True), (
        said,
        report["checks"],
        report["conclusions"],
    )
    assert json.loads(printed)["results"]
    return report


def levels_close_ports_and_let_the_inside_out(folder):
    report = run(folder, "bench-firewall", "levels", *TINY)
    found = lambda scanner: [m for key, m in report["means"].items() if key[2] == scanner]  # noqa: E731
    assert found("unknown host") == [10, 10, 7, 7, 7, 5, 2, 2]
    assert found("known intruder") == [10, 10, 7, 7, 7, 5, 2, 0]
    assert not [row for row in report["results"] if row["failed"]]


def bench_deploy_reports_time_against_rules(folder):
    arguments = ("--platform", "linux_nftables", "--transport", "local", "--rules", 20, "--rounds", 2)
    means = run(folder, "bench-deploy", *arguments)["means"]
    assert [
        x for sweep, series, x, _ in means if (sweep, series) == ("time", "agentsvc, nftables over local")
    ] == [
        1,
        10,
        20,
    ]
    assert means["time", "telnet-2006, published", 1000, "seconds"] == 56


def placement_replays_a_capture_through_every_list(folder):
    (pcap := folder / "own.pcap").write_bytes(recorded())
    report = run(
        folder, "bench-firewall", "placement", *TINY, "--rules", 50, "--seconds", 0.1, "--pcap", pcap
    )
    assert len(report["checks"]) == 4
    assert report["setup"]["Background load"].startswith("own.pcap: 3 packets")
    assert report["answers"] == {"placement": None}  # one run cannot tell
    for series in ("no rules", "linear, ingress", "linear, egress", "agentsvc, ingress", "agentsvc, egress"):
        assert report["means"]["latency-100M", series, "50%", "load_mbps"] > 0
        assert 0 < report["means"]["throughput-100M", series, "25%", "mbps"] < 100


def bandwidth_finds_planted_faults_and_a_quota_holds(folder):
    try:
        check_bandwidth(folder / "first")
    except AssertionError:  # other tests can starve a shaped link for a moment
        check_bandwidth(folder / "second")


def check_bandwidth(folder):
    folder.mkdir()
    report = run(folder, "bench-firewall", "bandwidth", *TINY)
    means, answers = report["means"], report["answers"]
    assert (answers["planted shaped link"], answers["planted cap"]) == ("total", "per host")
    assert 180 <= means["planted", "shared link", 4, "mbps"] <= 220
    assert 18 <= means["planted", "cap for each host", 4, "mbps"] / 4 <= 22
    greedy, other = (means["quota", "shared link, limit rule", "shares", who] for who in ("greedy", "other"))
    assert greedy < 48
    assert other > 100
    assert not [row for row in report["results"] if row["failed"]]


def test_capacity_finds_knees_and_shows_that_modsecurity_blocks(root, tmp_path):
    report = run(tmp_path, "bench-firewall", "capacity", *TINY, "--rules", 50, "--seconds", 0.05)
    assert report["checks"]["A request with an SQL injection gets 403 (ModSecurity)"]
    assert report["checks"]["A request with an SQL injection gets 200 (no rules)"]
    assert len(report["answers"]) == 12
    named = set(report["answers"].values()) - {None}  # a busy machine can fail even the lowest load
    assert named
    assert named <= {"user CPU", "kernel CPU", "load generator"}


def test_bandwidth_and_beside_it_the_lighter_studies(root, tmp_path_factory):
    """Bandwidth mostly waits on shaped links. Capacity would disturb those, so it runs apart."""
    studies = (
        bandwidth_finds_planted_faults_and_a_quota_holds,
        levels_close_ports_and_let_the_inside_out,
        placement_replays_a_capture_through_every_list,
        bench_deploy_reports_time_against_rules,
    )
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(study, tmp_path_factory.mktemp("study")) for study in studies]
    for each in runs:
        each.result()


@pytest.fixture
def own(lab, tmp_path):
    """The lab's iptables firewall, standing in for a user's."""
    yield from open_site(lab, LINUX[1:], Places(tmp_path))


def test_an_interrupted_run_keeps_its_figures_and_restores_the_users_device(own, tmp_path):
    def rules():
        return own.run("iptables -t mangle -S; ipset list -n")

    own.run("iptables -t mangle -A FORWARD -s 192.0.2.7 -j DROP")
    before, out, inventory = rules(), tmp_path / "out", own.inventory(probes=True)
    settings = json.loads(inventory.read_text())
    del settings["devices"][own.name]["probes"]["throughput"]
    inventory.write_text(json.dumps(settings))
    arguments = (
        "--inventory",
        inventory,
        "--device",
        own.name,
        "--link",
        "10M",
        "--rules",
        50,
        "--seconds",
        0.1,
    )
    with started(out, "bench-firewall", "placement", "--quick", *arguments) as process:
        try:
            eventually(lambda: "agentsvc_bench-linear" in rules(), 60)
        finally:
            process.terminate()
        eventually(lambda: rules() == before, 60)
        while process.poll() is None and not (out / "report.html").exists():  # an impatient user
            process.terminate()
            time.sleep(0.05)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode != 0, "Interrupted" in said, "Traceback" in said) == (True, True, False), said
    assert rules() == before
    report = reported(out)
    assert (report["complete"], report["conclusions"]) == (False, [])
    assert report["means"]["latency-10M", "no rules", "0%", "latency_ms"] is not None
