"""Check, diff, trace and the optimiser, against trying every packet."""

import json
from collections import Counter
from random import Random

import pytest
from click.testing import CliRunner

from agentsvc.cli import main
from agentsvc_policies import composition, protection
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.analysis import index, optimiser, reports, space
from agentsvc_policies.analysis.difference import compare
from agentsvc_policies.errors import TooComplex
from agentsvc_policies.ios.compiler import count
from agentsvc_policies.packets import PacketDocument, written_index
from tests import reference
from tests.small_world import PACKETS, from_example, matched, random_rule, read


def deciders(sets, without=()):
    """For each packet, the first rule that matches it."""
    found = {}
    for rule, own in enumerate(sets):
        for place in () if rule in without else own:
            found.setdefault(place, rule)
    return found


def brute_force(rules):
    sets = list(map(matched, rules))
    first, kinds = deciders(sets), {}
    actions, verdicts = [r["action"] for r in rules], [(r["action"], "log" in r) for r in rules]
    for n, own in enumerate(sets):
        above = {first[place] for place in own}
        if n not in above:
            twin = any(sets[m] == own and actions[m] == actions[n] for m in range(n))
            shadowed = any(actions[m] != actions[n] for m in above)
            kinds[n] = "duplicate" if twin else "shadowed" if shadowed else "redundant"
        elif any((actions[m] == "permit") != (actions[n] == "permit") and not sets[m] <= own for m in above):
            kinds[n] = "conflict"
    for n in reversed(range(len(rules))):
        if kinds.get(n, "conflict") == "conflict":
            gone = {m for m in kinds if m > n and kinds[m] != "conflict" and verdicts[m] == verdicts[n]}
            after = deciders(sets, {n, *gone})
            if all(p in after and verdicts[after[p]] == verdicts[n] for p in sets[n] if first[p] == n):
                kinds[n] = "redundant"
    return sets, first, kinds


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def saved(folder, name, rules, **fields):
    (folder / name).write_text(json.dumps({"name": name, "rules": rules} | fields))
    return folder / name


def test_findings_agree_with_brute_force(monkeypatch):
    random, seen = Random(1), Counter()
    monkeypatch.setattr(index, "_LEAF", 2)
    monkeypatch.setattr(index, "_MOST_STEPS", 4)
    for _ in range(40):
        rules = [random_rule(random, ("permit", "deny", "deny", "reject")) for _ in range(9)]
        rules.insert(random.randrange(10), random.choice(rules) | {"action": "deny"})
        sets, first, expected = brute_force(rules)
        found = reports.findings(*read(rules), 60)
        assert {f["rule"]: f["kind"] for f in found} == expected, rules
        for f in found:
            example, blame = from_example(f["example"]), f["blame"]
            assert reference.matches(rules[f["rule"]], example)
            if f["kind"] in ("shadowed", "conflict"):
                _, decider, action = reference.decide([{"name": "", "rules": rules}], example)
                assert decider in blame and action != rules[f["rule"]]["action"]
            if f["kind"] != "conflict":
                own = {p for p in sets[f["rule"]] if blame[0] < f["rule"] or first[p] == f["rule"]}
                assert own <= set().union(*(sets[n] for n in blame))
            seen[f["kind"], len(blame) > 1] += 1
        gone = {f["rule"] for f in found if f["kind"] != "conflict" and random.random() < 0.7}
        after = deciders(sets, gone)
        assert {p: rules[n]["action"] for p, n in first.items()} == {
            p: rules[n]["action"] for p, n in after.items()
        }
    assert len(seen) == 7  # each kind, and each but a duplicate with several rules to blame


def test_diff_agrees_with_brute_force():
    random, outcomes = Random(2), Counter()
    for _ in range(25):
        old = [random_rule(random) for _ in range(6)]
        new = old.copy()
        new.insert(random.randrange(6), new.pop() if random.random() < 0.5 else random_rule(random))
        verdicts = [
            [rules[first[p]]["action"] if p in first else "unmatched" for p in range(len(PACKETS))]
            for rules in (old, new)
            for first in [deciders(list(map(matched, rules)))]
        ]
        (one, before), (other, after) = read(old), read(new)
        found = reports.changes([before], [after], ({"test": one}, {"test": other}), 60)
        expected = {pair for pair in zip(*verdicts, strict=True) if pair[0] != pair[1]}
        assert {(c["before"], c["after"]) for c in found["changes"]} == expected
        for change in found["changes"]:
            for side, rules in (("before", old), ("after", new)):
                decision = reference.decide([{"name": "", "rules": rules}], from_example(change["example"]))
                step = change[f"rule_{side}"]
                assert (step and step["rule"], change[side]) == (
                    decision[1:] if decision else (None, "unmatched")
                )
        outcomes[found["equivalent"]] += 1
    assert min(outcomes[True], outcomes[False]) > 2


def test_the_optimised_rules_treat_every_packet_alike():
    random, before, after = Random(3), 0, 0
    packets = [
        PacketDocument(
            **{
                key: getattr(p, key)
                for key in ("source", "destination", "protocol", "port", "source_port", "code")
            },
            tcp_flags=p.flag or "none",
            in_interface=p.enters,
        ).packet()
        for p in PACKETS
    ]
    for _ in range(25):
        rules = [random_rule(random, ("permit", "permit", "deny", "deny", "limit")) for _ in range(12)]
        document, policy = read(rules)
        shorter = optimiser.optimise(policy)
        for packet, written in random.sample(list(zip(packets, PACKETS, strict=True)), 200):
            one, other = (composition.trace([p], packet) for p in (policy, shorter))
            assert [(r.action, r.log) for _, r in one] == [(r.action, r.log) for _, r in other]
            if other and other[-1][1].action != "limit" and random.random() < 0.1:
                assert written_index(document, other[-1], packet) == reference.decide([document], written)[1]
        assert count(shorter) <= count(policy)
        before, after = before + count(policy), after + count(shorter)
    assert after < 0.9 * before


def test_a_wrong_optimisation_is_never_used(monkeypatch):
    monkeypatch.setattr(optimiser, "_needed", lambda _, rules: rules[1:])
    with pytest.raises(AssertionError, match="not equivalent"):
        optimiser.optimise(
            read([{"action": "permit", "service": "tcp/1"}, {"action": "deny", "source": "any"}])[1]
        )


def test_a_rule_that_carving_will_uncover_is_kept():
    rules = [
        {"action": "deny", "source": "192.0.2.0/24"},
        {"action": "deny", "source": "192.0.2.1", "service": "tcp/22"},
    ]
    policy, protected = read(rules)[1], parse_addresses(["192.0.2.1"])
    sides = ([protection.carve(each, protected)[0]] for each in (policy, optimiser.optimise(policy)))
    assert compare(*sides).changes == []
    assert len(optimiser.optimise(read(rules, protect=False)[1]).rules) == 1


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ({"in_interface": "tun*"}, {"in_interface": ["tun0", "tun"]}, {"in_interface": "tun1"}),
        ({"out_interface_except": "a"}, {"out_interface_except": ["a", "b"]}, {"out_interface": "b"}),
        ({"state": ["new", "related"]}, {"state": "new"}, {"state": "related"}),
        ({"established": True}, {"tcp_flags": "+ack"}, {"tcp_flags": "rst syn"}),
        ({"source": "2001:db8::/127"}, {"source": "2001:db8::1"}, {"source": "2001:db8::"}),
        ({"service": "icmpv6/1"}, {"service": "icmpv6/1/0-254"}, {"port": 1, "code": 255}),
    ],
)
def test_each_field_tells_packets_apart(one, other, expected):
    sides = ([read([{"action": "deny"} | rule])[1]] for rule in (one, other))
    assert expected.items() <= reports.changes(*sides, ({}, {}), 60)["changes"][0]["example"].items()


def test_an_analysis_that_would_blow_up_is_stopped(monkeypatch, tmp_path):
    crossed = [
        {"action": "deny", "source": f"{address}/{address}", "destination": f"{address}/{address}"}
        for address in (".".join(map(str, (1 << bit).to_bytes(4))) for bit in range(1, 31))
    ]
    monkeypatch.setattr(space, "MAX_NODES", 50_000)
    with pytest.raises(TooComplex, match="decision nodes"):
        compare([read(crossed)[1]], [])
    result = run("check", saved(tmp_path, "p", crossed), "--max-seconds", "0.000001")
    assert (result.exit_code, "analysis was stopped" in result.stderr) == (1, True)


@pytest.mark.parametrize("rest", ["any", "0.0.0.0/0"])
def test_a_catch_all_does_not_have_a_long_list_read_rule_by_rule(rest):
    rules = [{"action": "deny", "source": source} for source in ("192.0.2.1", "192.0.2.3", rest)]
    policy = read(rules)[1]
    assert (policy.rules[0].written, policy.ends_in_catch_all) == (range(2), True)


def test_the_commands(tmp_path):
    halves = [{"action": "deny", "source": f"192.0.2.{start}/25"} for start in (0, 128)]
    web = {"action": "permit", "source": "192.0.2.0/24", "service": "tcp/80"}
    old, new = saved(tmp_path, "old", [*halves, web]), saved(tmp_path, "new", [web, *halves])
    checked = run("check", old)
    assert checked.exit_code == 1
    assert "rules[2]: is shadowed: no packet gets past rules[0], rules[1]" in checked.stdout
    example = checked.stdout.split("example: ")[1].splitlines()[0].split()
    assert run("trace", old, *example).stdout == "deny: old rules[0]\n"
    assert run("trace", new, *example).stdout == "permit: new rules[0]\n"
    changed = run("diff", old, new)
    assert changed.exit_code == 1
    assert "deny -> permit\n  from 192.0.2.0/24; to any; service tcp/80\n" in changed.stdout
    assert run("diff", old, old).exit_code == run("check", saved(tmp_path, "fine", halves)).exit_code == 0
    assert "inbound" not in run(
        "diff", old, saved(tmp_path, "in", halves, direction="inbound")
    ).stdout.replace("--direction", "")
    compiled = json.loads(run("compile", old, "--platform", "cisco_ios", "--optimize", "--json").stdout)
    assert compiled["commands"][1:-1] == [" deny ip 192.0.2.0 0.0.0.255 any", " permit ip any any"]
    assert (
        run("check", old, "--device", "fw").exit_code
        == run("trace", old, "--device", "fw", *example).exit_code
        == 2
    )
    assert run("trace", old, "--source", "192.0.2.1", "--destination", "::1").exit_code == 2
