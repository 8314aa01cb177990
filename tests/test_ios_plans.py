"""Plans for long lists: small ones from the change alone, and edits that never run out of numbers."""

import random

import pytest

from agentsvc_policies.ios import edits, planner
from agentsvc_policies.ios.held import Held, ListId, Listing, Site
from agentsvc_policies.ios.layout import Layout
from agentsvc_policies.ios.output import Slot
from tests.test_ios_long_lists import FAMILIES, hosts, policy


class Router:
    """Takes plans in memory."""

    checks = True  # each plan against one that looks at everything

    def __init__(self, family, adopted=()):
        self.family, self.layout, self.held = family, Layout(), Held()
        slots = {Slot("outside", family, "in"): "inbound", Slot("inside", family, "in"): "outbound"}
        self.site = Site("agentsvc", slots, True, 10**6)
        if adopted:
            self.held = Held(
                {Slot("outside", family, "in"): "THEIRS"}, {}, {ListId(family, "THEIRS"): adopted}
            )

    def plan(self, in_step=True):
        return planner.plan(
            self.site, self.layout, self.held, {self.family}, {self.family} if in_step else ()
        )

    def put(self, name, version):
        self.layout.put(name, version)
        plan, held = self.plan(), self.held
        whole = self.plan(in_step=False) if self.checks else plan
        assert (plan.added, plan.removed, plan.entries) == (whole.added, whole.removed, whole.entries)
        held.lists |= {each: draft.whole for each, draft in plan.builds.items()}
        for each, steps in plan.edits.items():
            for edit in steps:
                listing = edits.Edit(renumber_by=edit.renumber_by).applied_to(held.lists[each])
                assert list(edit.inserts) == sorted(edit.inserts)
                assert not any(n in listing.entries or listing.find(e) for n, e in edit.inserts.items())
                held.lists[each] = edit.applied_to(held.lists[each])
        held.bindings |= plan.swaps | plan.merges
        for each in plan.retired:
            del held.lists[each]
        self.layout.settle({self.family})
        assert not self.checks or self.plan(in_step=False).is_empty
        return plan


@FAMILIES
@pytest.mark.parametrize("short_list", [0, 1000], ids=["moves", "swaps"])
def test_a_plan_from_the_change_alone_leaves_nothing_for_a_full_one(family, short_list, monkeypatch):
    monkeypatch.setattr(edits, "_SHORT_LIST", short_list)
    dice, pool, ip = random.Random(family), hosts(40, family), "ip" if family == 4 else "ipv6"
    for round in range(12):
        router = Router(family, [f"permit {ip} host {pool[0]} any", "permit tcp any any"] * (round % 3 == 0))
        for _ in range(60):
            name = f"p{dice.randrange(8)}"
            version = policy(
                name,
                dice.sample(pool, dice.randint(1, 3)),
                dice.choice(["deny", "deny", "deny", "permit"]),
                {"log": dice.random() < 0.1},
                priority=dice.choice([100, 100, 200]),
                direction=dice.choice(["both"] * 6 + ["inbound", "outbound"]),
            )
            router.put(name, version if dice.random() < 0.7 else None)


@FAMILIES
def test_a_small_change_does_not_walk_the_list(family, monkeypatch):
    router, many = Router(family), hosts(3000, family)
    router.put("many", policy("many", many))
    router.checks = False
    monkeypatch.delattr(Layout, "runs")
    [one, other] = hosts(2, family, start=5000)
    for name, version, lines in (
        ("one", policy("one", one), 1),
        ("twice", policy("twice", many[7]), 0),
        ("permit", policy("permit", other, "permit", priority=200), 1),
        ("many", policy("many", many[1:]), 1),
        ("one", None, 1),
    ):
        plan = router.put(name, version)
        assert sum(len(block.lines) for block in plan.blocks(router.held)) == lines


@FAMILIES
@pytest.mark.parametrize("rising", [True, False])
def test_inserts_at_one_spot_go_on_without_a_swap(family, rising):
    router = Router(family)
    router.put("many", policy("many", hosts(1100, family)))
    for count, host in enumerate(hosts(70, family, start=5000)):
        priority = 500 + count if rising else 500 - count
        plan = router.put(f"p{count}", policy(f"p{count}", host, "permit", priority=priority))
        assert not plan.builds


@FAMILIES
def test_blocks_use_every_free_number_of_their_run(family):
    router = Router(family)
    router.put("many", policy("many", hosts(50, family)))
    [listing] = router.held.lists.values()
    listing.renumber(10)
    for host in hosts(440, family, start=5000):
        router.checks = False
        [[edit]] = router.put(host, policy(f"p-{host.replace(':', '-')}", host)).edits.values()
        assert (len(edit), edit.renumber_by) == (1, None)


def test_the_next_free_number():
    listing = Listing({number: f"deny {number}" for number in (1, 2, 3, 5, 6, 9)})
    assert [listing.free_after(number) for number in range(11)] == [4, 4, 4, 4, 7, 7, 7, 8, 10, 10, 11]
