"""Reading what real routers have printed, and planning edits."""

import random
import re

import pytest

from agentsvc_policies.ios import edits, output
from agentsvc_policies.ios.compiler import Run
from agentsvc_policies.ios.held import Listing
from agentsvc_policies.ios.output import Slot
from tests.conftest import ROOT, cli
from tests.router.harness import RECORDINGS, recording, running, session

LISTINGS = sorted(
    p.name for p in RECORDINGS.glob("show_*") if re.search("access-list|running-config", p.name)
)


@pytest.mark.parametrize("name", LISTINGS or ["absent"])
def test_every_recorded_entry_is_read_and_has_no_names_left(name):
    text = recording(name)
    written = re.findall(
        r"(?m)^\s*(?:access-list \d+ |\d+ )?(?:permit|deny) ", text.partition("MAC access list")[0]
    )
    entries = [entry.text for each in output.parse_lists(text) for entry in each.entries]
    assert len(entries) == len(written) > 0
    assert [
        entry for entry in entries if re.search(r" (n?eq|range) [a-z]|\(|  |wildcard|[A-F]:", entry)
    ] == []


@pytest.mark.parametrize(
    ("name", "acl", "sequence", "entry", "hits"),
    [
        ("access-lists__empty_acl_and_prompt", "1", 10, "deny ip host 10.9.3.4 any log", 18),
        ("access-lists__standard_noncontiguous", "2", 10, "permit ip 0.0.0.0 255.255.255.252 any log", 4556),
        ("access-lists__ipv4_ipv6_mac", "test22", 40, "permit tcp any range 20 179 any", 0),
        ("access-lists__ipv4_ipv6_mac", "test1", 10, "permit 103 any any dscp default option 222 log", 0),
        ("access-lists__ipv4_ipv6_mac", "ipv6_acl", 30, "permit tcp any eq 80 8443 host 2001:2::2", 0),
        ("ip_access-lists__many_options", "101", 50, "permit ip any host 10.1.10.11 log time-range test2", 0),
        ("ip_access-lists__old_no_sequence", "34", 20, "permit ip host 10.34.56.34 any", 0),
        ("ip_access-lists__port_names__iosxe17.18", "NETOPS-G82-V4", 140, "permit udp any any eq 514", 0),
        ("ipv6_access-list__several", "ACL2_IPv6", 10, "deny ipv6 2a01:728::/29 any", 0),
        ("running-config__acl_sequence_numbers", "filter01", 400, "permit icmp any host 113.17.12.114 0", 0),
        ("running-config__ios15.2", "102", 20, "permit ip host 2.128.1.0 host 255.255.255.0", 0),
    ],
)
def test_recorded_entries_in_our_spelling(name, acl, sequence, entry, hits):
    [found] = [each for each in output.parse_lists(recording(f"show_{name}.txt")) if each.name == acl]
    assert (sequence, entry, hits) in found.entries


@pytest.mark.parametrize(
    ("name", "load"),
    [("__classic", 4), ("__iosxe16.6_c3850", 29), ("__per_core", 8.5), ("_platform__iosxe", 43)],
)
def test_recorded_cpu_loads(name, load):
    assert output.parse_cpu(recording(f"show_processes_cpu{name}.txt")) == load


@pytest.mark.parametrize(
    ("line", "copied"),
    [
        ("10 permit ip any any log (tag = mine) (3 matches)", True),
        ("   permit ip host 192.0.2.1 any (time left 59)", False),
        ("10 Dynamic visitors permit ip any any", False),
        ("10 something new", False),
    ],
)
def test_lines_that_cannot_be_adopted_are_noticed(line, copied):
    [found] = output.parse_lists(f"Extended IP access list A\n    {line}\n")
    assert (found.uncopyable is None) == copied


def test_recorded_bindings():
    assert output.parse_bindings(recording("show_running-config__iosxe16.4.txt")) == {
        Slot("GigabitEthernet2", 4, "in"): "CONNECTIVITY_TEST_IN",
        Slot("GigabitEthernet2", 4, "out"): "CONNECTIVITY_TEST_OUT",
    }


def test_random_edits_keep_the_order_of_runs_and_reuse_no_number():
    dice, made = random.Random(1), 0
    for _ in range(2000):
        runs = [Run("", [f"e{r}.{n}" for n in range(6) if dice.random() < 0.5]) for r in range(5)]
        old = [f"e{r}.{n}" for r in range(5) for n in dice.sample(range(6), dice.randrange(6))]
        step = dice.choice([1, 10, 2**31 // 31])
        held = {step * n: entry for n, entry in enumerate(old, 1)}
        steps = edits.edit(Listing(held), [run for run in runs if run.entries], 4)
        [edit] = steps or [edits.Edit()]
        made += bool(edit.renumber_by)
        assert (
            not edit.inserts.keys()
            & edits.Edit(renumber_by=edit.renumber_by).applied_to(Listing(held)).entries.keys()
        )
        result = edit.applied_to(Listing(held))
        assert all(0 < number < 2**31 for number in result.numbers)
        after = list(result.ordered().values())
        assert sorted(after) == [entry for run in runs for entry in run.entries]
        assert [entry[:2] for entry in after] == sorted(entry[:2] for entry in after)
    assert made > 100


def test_compiled_lines_are_taken_by_a_router():
    done = cli("compile", ROOT / "policies/examples/ssh-scanners.yaml", "--platform", "cisco_ios")
    with running() as router, session(router) as console:
        console.configure(*done.stdout.splitlines())
        shown = console.run("show access-lists")
    assert "deny tcp host 198.51.100.7 any eq 22" in shown
    assert "deny tcp 2001:DB8::/48 any eq 22" in shown
