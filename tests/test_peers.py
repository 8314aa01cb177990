"""The comparison with other tools: its inputs and verdicts, and rows at a tiny size."""

import json
import subprocess
import sys
from ipaddress import IPv4Network
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from peers import figures
from peers.figures import Case, Figure
from peers.trial import Trial


@pytest.mark.parametrize(("shape", "lengths"), [("hosts", 1), ("mixed", 13)])
def test_addresses_are_reserved_and_cannot_be_merged(tmp_path, shape, lengths):
    networks = sorted(map(IPv4Network, Trial("", shape, tmp_path).addresses(5000)))
    assert len({each.prefixlen for each in networks}) == lengths
    assert all(each.is_reserved for each in networks)
    assert all(a.broadcast_address + 1 < b.network_address for a, b in pairwise(networks))


@pytest.mark.parametrize(
    ("kind", "target", "verdict"),
    [
        ("faster", 2, "met"),
        ("faster", 5, "MISSED"),
        ("within", 0.2, "MISSED"),
        ("within", 1, "met"),
        ("share", 0.3, "MISSED"),
    ],
)
def test_a_verdict_follows_its_kind_of_target(kind, target, verdict):
    case = Case("row", "linux_nftables", "hosts", [Figure("work", 1, "peer", 4, kind, target)], None, {})
    assert figures.table([case]).split("|")[-2].strip() == verdict


def test_rows_run_and_their_figures_gather(root, tmp_path):
    pytest.importorskip("aerleon", reason="the comparison needs the extra `peers`")
    runs = {"linux_nftables": ["block", "million", "compile"], "linux_iptables": ["1000", "among-policies"]}
    for platform, rows in runs.items():
        options = ["--tiny", "--shape=mixed", f"--platform={platform}", f"--out={tmp_path}"]
        command = [sys.executable, "-m", "peers", *options, *(f"--only={row}" for row in rows)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
    cases = json.loads((tmp_path / "tiny.json").read_text())["cases"]
    assert [case["row"] for case in cases] == ["block", "among-policies", "1000", "million", "compile"]
    dots = ElementTree.parse(tmp_path / "tiny.svg").findall("{*}circle")
    assert len(dots) == 3 + sum(len(case["figures"]) for case in cases)
