"""Policies for delivered, forwarded or originated packets alone."""

import select
import socket
from contextlib import ExitStack, suppress
from itertools import combinations, product

import pytest

from agentsvc_policies.analysis import reports
from agentsvc_policies.errors import InputError
from tests.conftest import WIPE, refusal
from tests.small_world import read
from tests.test_analysis import run, saved
from tests.test_import import imported

PATHS = ("delivered", "forwarded", "originated")
PORT, PUBLISHED = 4000, 4001
DENY = {"action": "deny", "service": "udp"}


def passing(site, family=4, mark=0):
    """Which of some datagrams arrive. `published` is sent to the device, whose NAT may send it on."""
    inside, own = site.device.address("inside", family), site.device.address("outside", family, 1)
    trips = {
        "delivered": ("outside", own, PORT),
        "forwarded": ("outside", inside, PORT),
        "originated": (site.name, inside, PORT),
        "published": ("outside", own, PUBLISHED),
    }
    with ExitStack() as stack:

        def opened(node):
            with site.lab.entered(node):
                kind = socket.AF_INET if family == 4 else socket.AF_INET6
                return stack.enter_context(socket.socket(kind, socket.SOCK_DGRAM))

        listeners, seen = [opened(site.name), opened("inside")], set()
        for listener in listeners:
            listener.bind(("", PORT))
        for name, (node, address, port) in trips.items():
            sender = opened(node)
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
            with suppress(PermissionError):  # a sender hears of a drop on its own host
                sender.sendto(name.encode(), (address, port))
        while ready := select.select(listeners, [], [], 0.04)[0]:
            seen.add(ready[0].recv(100).decode())
    return seen


def test_each_choice_of_paths_stops_those_packets_alone(linux):
    for placement in ("egress", "ingress"):
        linux.start(placement=placement)
        for paths in (*combinations(PATHS, 1), *combinations(PATHS, 2)):
            if placement == "ingress" and ("delivered" in paths) != ("forwarded" in paths):
                found = refusal(linux.enforce, DENY, path=list(paths))
                assert "path: on fw-" in found and "placement egress" in found
                continue
            linux.enforce(DENY | {"log": len(paths) == 2}, path=list(paths))
            assert [passing(linux, family) for family in (4, 6)] == [set(PATHS) - set(paths)] * 2, paths
        linux.withdraw()
        assert passing(linux) == set(PATHS)


def test_imported_chains_stop_what_the_originals_did_behind_nat(linux):
    inside = linux.device.address("inside")
    nat = f"*nat\n-A PREROUTING -p udp --dport {PUBLISHED} -j DNAT --to {inside}:{PORT}\nCOMMIT\n"
    left = {
        "INPUT": {"forwarded", "originated", "published"},
        "FORWARD": {"delivered", "originated"},
        "OUTPUT": {"delivered", "forwarded", "published"},
    }
    dumps = {chain: f"{nat}*filter\n-A {chain} -p udp --dport {PORT} -j DROP\nCOMMIT\n" for chain in left}
    for chain, dump in dumps.items():
        linux.run(f"iptables-restore <<'END'\n{dump}END")
        assert passing(linux) == left[chain]
    linux.run(f"{WIPE}; iptables-restore <<'END'\n{nat}END")
    linux.start(placement="egress")
    for chain, dump in dumps.items():
        policy = imported(dump, targets=[linux.name]) | {"name": "test"}
        linux.enforce(*policy.pop("rules"), **policy)
        assert passing(linux) == left[chain], policy
    assert linux.start(placement="egress").events("drift") == []


def test_other_programs_marks_neither_mislead_it_nor_are_lost(linux):
    linux.start(placement="egress")
    for path, action in zip(PATHS, ("deny", "reject", "deny"), strict=True):
        linux.enforce(DENY | {"action": action}, {"action": "permit", "source": "any"}, path=path)
        for mark in (0x7, 0x10007, 0x20007, 0x30007):
            checks = (f"{{ type filter hook {hook} priority 10; }}" for hook in ("input", "postrouting"))
            script = ["add table ip other", "delete table ip other", "add table ip other"]
            script += ["add chain ip other first { type filter hook prerouting priority -300; }"]
            script += [f"add rule ip other first meta mark set {mark}"]
            for number, check in enumerate(checks):
                script += [f"add chain ip other c{number} {check}"]
                script += [f"add rule ip other c{number} udp dport {PORT} meta mark != {mark} drop"]
            linux.run("nft -f - <<'END'\n" + "\n".join(script) + "\nEND")
            assert passing(linux, mark=mark) == set(PATHS) - {path}, (path, mark)


def test_a_router_refuses_it_by_name(xe):
    assert "path: on rt-xe" in refusal(xe.start().enforce, DENY, path="forwarded")


@pytest.mark.parametrize(
    ("rule", "fields", "cause"),
    [
        ({}, {"path": "input"}, "path: 'input' is not one of"),
        ({}, {"path": "originated", "direction": "inbound"}, "never inbound"),
        ({"in_interface": "eth0"}, {"path": "originated"}, "has no in_interface"),
        ({"out_interface": "eth0"}, {"path": "delivered"}, "has no out_interface"),
    ],
)
def test_what_could_match_nothing_is_refused(rule, fields, cause):
    with pytest.raises(InputError, match=cause):
        read([DENY | rule], **fields)


def test_a_catch_all_stays_one():
    assert read([DENY, {"action": "deny", "source": "any"}], path="delivered")[1].ends_in_catch_all


def test_diff_names_the_paths_that_change():
    def changed(rule, old, new, **fields):
        sides = ([read([DENY | rule], path=list(paths), **fields)[1]] for paths in (old, new))
        return {c["example"]["path"] for c in reports.changes(*sides, ({}, {}), 60)["changes"]}

    choices = [paths for size in (1, 2, 3) for paths in combinations(PATHS, size)]
    for old, new in product(choices[::2], choices[1::2]):
        assert changed({}, old, new) == set(old) ^ set(new)
    assert changed({"in_interface": "eth0"}, PATHS, PATHS[:2]) == set()
    assert changed({}, PATHS, PATHS[:2], direction="inbound") == set()


def test_trace_asks_for_the_path_only_where_it_is_in_doubt(tmp_path):
    packet = ["--source", "192.0.2.1", "--destination", "192.0.2.2", "--protocol", "udp"]
    mine, out = (saved(tmp_path, path, [DENY, DENY], path=path) for path in ("delivered", "originated"))
    assert run("trace", out, *packet).stdout == "deny: originated rules[0]\n"
    assert "unmatched" in run("trace", mine, *packet, "--path", "forwarded").stdout
    assert "path: delivered holds only for delivered packets" in run("trace", mine, out, *packet).stderr
    example = run("check", out).stdout.split("example: ")[1].splitlines()[0].split()
    assert run("trace", mine, out, *example).stdout == "deny: originated rules[0]\n"
