"""The benchmarks' method, with no lab: statistics, the search, the runner, captures and the report."""

import asyncio
import csv
import gzip
import io
import json
import os
import random
import socket
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import Mock

import dpkt
import pytest
from click.testing import CliRunner

from agentsvc.cli import bench_common, main
from agentsvc_benchmarks.estimates import differ, estimate
from agentsvc_benchmarks.firewall import capture, runner, tools
from agentsvc_benchmarks.firewall.capacity import bottleneck
from agentsvc_benchmarks.firewall.hosts import ProbeHost
from agentsvc_benchmarks.firewall.knee import Search, last_that_holds
from agentsvc_benchmarks.report import files
from agentsvc_benchmarks.report.model import GENERATOR, Figure, Reading, Report, Sweep
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.probes import ProbeFailed
from tests.conftest import eventually

SWEEP = Sweep("s", "A sweep", "Load", (Figure("mbps", "Rate", "Mbit/s"),), "")
WAY = capture.Route("eth0", "198.18.1.2", "198.19.1.2", "02:00:00:00:00:01", "02:00:00:00:00:02")


def empty():
    return Report("test", "Title", "a study", {"Date": "today"})


def test_the_highest_and_lowest_run_are_left_out():
    assert estimate([1000, 9, 10, 11, 0])[:2] == (10, 1)
    assert estimate([1, 2, 6]).mean == 3
    assert differ(estimate([1]), estimate([9, 9])) is None
    assert not differ(estimate([1, 1]), estimate([2, 2]), resolution=1)


@pytest.mark.parametrize("runs", [3, 5, 10])
def test_noise_is_seldom_taken_for_a_difference_and_a_real_one_is_found(runs):
    chance = random.Random(runs)

    def share(shift):
        draw = lambda mean: estimate([chance.gauss(mean, 1) for _ in range(runs)])  # noqa: E731
        return sum(differ(draw(0), draw(shift)) for _ in range(300)) / 300

    assert share(0) < 0.07
    assert share(6) > 0.9


def test_bisection_finds_every_knee_from_every_guess():
    for knee in range(-1, 40):
        for guess in (None, *range(-1, 40)):
            holds = Mock(side_effect=knee.__ge__)
            assert last_that_holds(40, holds, guess) == knee
            assert holds.call_count <= (2 if guess == knee else 6 if guess is None else 11)


def test_a_search_names_its_limit_and_fails_if_nothing_holds():
    def search(most):
        trial = lambda load: Reading(limit="memory" if load > most else None)  # noqa: E731
        return Search(empty(), SWEEP, trial, (10, 1000), 0.05)("arm", None)

    assert 380 <= search(400).values["knee"] <= 400
    assert (search(400).limit, search(5000).limit) == ("memory", "end of the range")
    with pytest.raises(ProbeFailed, match="too much"):
        search(5)


def test_the_bottleneck_is_named():
    loads = [(70, 25, 0.5), (20, 75, 0.5), (20, 30, 0.5), (20, 30, 0.01)]
    assert [bottleneck(*each) for each in loads] == ["user CPU", "kernel CPU", GENERATOR, "memory"]


def test_runs_are_interleaved_and_a_failure_stays_a_failure_and_text(tmp_path):
    order, words = [], "=1+1 <script>$\\frac$"

    @contextmanager
    def refusing():
        raise Refused("no room")
        yield

    def measure(arm, x):
        order.append(arm)
        if arm == words:
            raise ProbeFailed(words)
        return Reading({"mbps": x})

    arms = [runner.BASELINE, runner.Arm(words, nullcontext), runner.Arm("refused", refusing)]
    plan = runner.Plan([runner.Task(SWEEP, [5], measure, 0, arms)], 3)
    plan.findings = {"claim": lambda points: (str(points.at("s", words, 5, "mbps")), "holds")}
    runner.run(plan, report := empty(), runner.Options(), Mock())
    assert order == ["no rules", words, words, "no rules", "no rules", words]
    files.write_all(report, tmp_path)
    data = json.loads((tmp_path / "results.json").read_text())
    assert [(row["mean"], row["runs"], row["failed"]) for row in data["results"]] == [
        (5, 3, 0),
        *[(None, 0, 3)] * 2,
    ]
    assert data["findings"][0]["verdict"] == "undecided"
    assert list(data["checks"].values()) == [False]
    assert data["remarks"] == ["With refused, the rules were not applied: no room"]
    row = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))[1]
    assert (row["mean"], row["failure"]) == ("", f"'{words}")
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "no room" in page


def test_an_interruption_ends_the_load_on_the_probe_host(tmp_path):
    load = f"echo $BASHPID >{tmp_path}/pid; sleep 0.1; kill -TERM {os.getpid()}; exec sleep 60"
    with asyncio.Runner() as loop, ProbeHost.open(loop, None) as host:
        with bench_common.interruptible():
            tools.together(host, [load], 60)
        alive = Path("/proc", (tmp_path / "pid").read_text().strip(), "cwd")  # which a zombie lacks
        eventually(lambda: not alive.exists(), 5)


def test_hping_counts_a_gap_as_loss_and_silence_as_failure():
    said = "".join(f"len=44 sport=80 flags=SA seq={n} win=1 rtt={n}.0 ms\n" for n in (0, 1, 3))
    assert tools.round_trips(f"ICMP Port Unreachable from ip=198.19.1.2\n{said}") == (1, 25)
    with pytest.raises(ProbeFailed, match="no answer"):
        tools.round_trips("9 packets transmitted, 0 packets received")


def recorded(writer=dpkt.pcap.Writer, link=1, snap=9000):
    """A small packet, one of IPv6, and one above the MTU."""
    secret = lambda size: dpkt.tcp.TCP(dport=22, data=b"secret".ljust(size))  # noqa: E731
    packets = [
        dpkt.ip.IP(src=b"\xc0\0\2\1", dst=b"\xc0\0\2\2", p=6, data=secret(60)),
        dpkt.ip6.IP6(src=bytes(16), dst=bytes(16), nxt=6, plen=160, data=secret(140)),
        dpkt.ip.IP(p=6, data=secret(1960)),
    ]
    out = writer(file := io.BytesIO(), linktype=link)
    for time, packet in enumerate(packets):
        kind = b"\x08\0" if packet.v == 4 else b"\x86\xdd"
        head = {1: bytes(12) + b"\x81\0\0\7" + kind, 113: bytes(14) + kind, 276: kind + bytes(18), 101: b""}
        out.writepkt((head[link] + bytes(packet))[:snap], 100 + time)
    if link == 1:
        out.writepkt(bytes(12) + b"\x08\x06" + bytes(dpkt.arp.ARP()), 104)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.pcap", recorded()),
        ("a.pcapng", recorded(dpkt.pcapng.Writer)),
        ("a.pcap.GZ", gzip.compress(recorded())),
        ("headers.pcap", recorded(snap=68)),
        ("cut.pcap", recorded() + bytes(5)),
        ("cut.pcapng", recorded(dpkt.pcapng.Writer)[:-9]),
        *((f"{link}.pcap", recorded(link=link)) for link in (101, 113, 276)),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_capture_keeps_only_its_sizes_and_times(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    rewritten = capture.rewritten(capture.read(tmp_path / name).packets, WAY)
    sent = [
        (time, dpkt.ethernet.Ethernet(frame).data) for time, frame in dpkt.pcap.Reader(io.BytesIO(rewritten))
    ]
    assert [(time, ip.len) for time, ip in sent] == [(1, 100), (2, 200), (3, 1500), (3, 500)]
    ends = {(socket.inet_ntoa(ip.src), socket.inet_ntoa(ip.dst), ip.udp.dport) for _, ip in sent}
    assert ends == {(WAY.source, WAY.target, 9)}
    assert b"secret" not in rewritten


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ("placement --pcap FILE", b"time,size\n" * 9, "not a pcap or pcapng file"),
        ("placement --pcap FILE", b"", "not a pcap or pcapng file"),
        ("placement --pcap FILE", recorded()[:24], "fewer than two IP packets"),
        ("placement --pcap FILE", recorded()[:20] + b"\x69\0\0\0", "link type 105"),
        ("placement --link 5", b"", "--link"),
        ("levels --pcap FILE", b"", "levels has no --pcap"),
        ("capacity --device fw", b"", "capacity has no --device"),
        ("bandwidth --device fw", b"", "--device needs --inventory"),
        ("bandwidth --source 192.0.2.1:5202", b"", "--source needs --device"),
        ("bandwidth --device fw --source ;ls:5202", b"", "--source"),
        (
            "placement --device fw --inventory FILE",
            b"devices: {fw: {platform: linux_nftables, host: 198.18.0.1}}",
            "fw has no probes",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, arguments, data, message):
    (path := tmp_path / "input").write_bytes(data)
    words = [str(path) if word == "FILE" else word for word in arguments.split()]
    done = CliRunner().invoke(main, ["bench-firewall", *words, "--out", str(tmp_path / "out")])
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out").exists()
