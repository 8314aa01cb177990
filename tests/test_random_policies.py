"""Seeded random policies in the kernel, against a plain first-match evaluator."""

import random

import pytest

from agentsvc.client import ApiError
from agentsvc_drivers.ios.cli import Terminal
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_policies.ios import planner as ios_planner
from agentsvc_policies.linux import planner
from tests import reference


def dice_for(site, seed):
    if site.device.profile:
        return reference.Dice(
            random.Random(seed), actions=("permit", "deny"), masks=(4,), sizes=(1, 1, 1, 2, 4)
        )
    return reference.Dice(random.Random(seed))


def changes(site, dice, policies, count):
    """Make random changes through the API, and yield after each."""
    for _ in range(count):
        name, chance = dice.random.choice("abcdefgh"), dice.random.random()
        if name in policies and chance < 0.2:
            del policies[name]
            site.withdraw(name)
        else:
            policy = dice.edit(policies[name]) if name in policies and chance < 0.6 else dice.policy(name)
            try:
                deployment = site.api.apply(policy)["deployment"]
            except ApiError as error:
                assert "leaves no" in str(error) or "can match no packet" in str(error)
                continue
            assert deployment["status"] == "enforced", (deployment, policy)
            policies[name] = policy
        yield


def wrong(site, policies, packets):
    found = site.wire.passes(*packets)
    return [
        p
        for p, passed in zip(packets, found, strict=True)
        if passed != reference.passes(policies.values(), p)
    ]


@pytest.mark.parametrize(("seed", "placement"), [(1, "ingress"), (2, "egress")])
def test_the_kernel_agrees_with_the_reference(site, seed, placement):
    dice, policies = dice_for(site, seed), {}
    site.start(placement=placement)
    verdicts = set()
    for _ in changes(site, dice, policies, 25 if site.device.profile else 50):
        packets = [dice.packet() for _ in range(250)]
        assert wrong(site, policies, packets) == [], policies
        verdicts |= {reference.passes(policies.values(), packet) for packet in packets[:20]}
    assert verdicts == {True, False}

    site.start(placement=placement)  # the same policies, loaded in another order, need no change
    name = next(iter(policies))
    assert site.api.apply(policies[name], dry_run=True)["deployment"]["devices"][0]["commands"] == []
    assert site.events("drift") == []


@pytest.mark.parametrize("most_edits", [500, 0], ids=["edited", "refilled"])
def test_no_step_of_a_change_gives_a_third_verdict(site, monkeypatch, most_edits):
    """After every batch that the device takes, a packet on which old and new agree gets that verdict."""
    dice, policies, seen = dice_for(site, 4), {}, []
    packets = [dice.packet() for _ in range(300)]
    monkeypatch.setattr(planner, "_MOST_EDITS", most_edits)
    for kind in (NftTools, IptablesTools):

        async def load_and_look(self, batch, *more, load=kind.load):
            answers = await load(self, batch, *more)
            seen.append(site.wire.passes(*packets))
            return answers

        monkeypatch.setattr(kind, "load", load_and_look)
    monkeypatch.setattr(ios_planner, "_SMALL_EDIT", most_edits)

    async def type_and_look(self, blocks, configure=Terminal.configure):
        for header, lines in blocks:
            pieces = 1 + len(lines) // 3
            for start in range(0, len(lines), pieces):
                await configure(self, [ios_planner.Block(header, lines[start : start + pieces])])
                seen.append(site.wire.passes(*packets))

    monkeypatch.setattr(Terminal, "configure", type_and_look)
    site.start()
    old, steps = [True] * len(packets), 0
    for _ in changes(site, dice, policies, 10 if site.device.profile else 30):
        new = [reference.passes(policies.values(), packet) for packet in packets]
        for during in seen:
            assert [p for p, a, b, c in zip(packets, old, new, during, strict=True) if a == b != c] == []
        old, steps = new, steps + len(seen)
        seen.clear()
    assert steps > 30


def test_trace_names_the_rule_that_the_reference_does(fleet):
    dice, policies = reference.Dice(random.Random(5)), {}
    fleet.start()
    for _ in changes(fleet, dice, policies, 15):
        for packet in (dice.packet() for _ in range(20)):
            body = packet._asdict() | {
                "direction": "inbound" if packet.enters == "outside" else "outbound",
                "established": packet.protocol == "tcp" and packet.flag in ("ack", "rst"),
            }
            del body["flag"], body["enters"]
            step = fleet.api.call("POST", f"/devices/{fleet.name}/trace", json=body)["decided_by"]
            found = step and (step["policy"], step["rule"], step["action"])
            assert found == reference.decide(policies.values(), packet)
