"""Changing the inventory of a running service."""

import json
import signal

import pytest

from agentsvc.client import Client
from tests.conftest import TOKEN, eventually, hosts, refusal
from tests.instances import Instances
from tests.test_changes import DENY_A, DENY_B, FROM_A, FROM_B, A


@pytest.fixture(params=["sqlite", "postgresql"])
def store_kind(request):
    return request.param


def reload(site):
    return site.api.call("POST", "/inventory/reload")


def edit(site, name, **settings):
    path = site.folder / "inventory.yaml"
    inventory = json.loads(path.read_text())
    inventory["devices"][name] |= settings
    path.write_text(json.dumps(inventory))


def test_a_device_gets_the_policies_of_its_groups_and_keeps_them_when_it_is_removed(fleet):
    both, added = fleet.devices, fleet.lab.wires["fw-ipt"]
    fleet.devices = both[:1]
    fleet.start(groups=["lab", "edge"])
    fleet.enforce(DENY_A, targets="lab")
    fleet.enforce(DENY_B, name="edge", targets="edge")
    fleet.devices = both
    fleet.inventory(groups=["lab", "edge"])
    edit(fleet, "fw-ipt", groups=["lab"])
    assert fleet.cli("reload").stdout == "added: fw-ipt\n"
    eventually(lambda: added.passes(FROM_A, FROM_B) == [False, True])
    assert fleet.api.get("/policies/test")["devices"] == ["fw-nft", "fw-ipt"]

    edit(fleet, "fw-ipt", groups=["edge"])
    assert reload(fleet) == {"added": [], "changed": ["fw-ipt"], "removed": []}
    eventually(lambda: added.passes(FROM_A, FROM_B) == [True, False])

    fleet.devices = both[:1]
    fleet.inventory(groups=["lab", "edge"], protected=[A])
    assert reload(fleet) == {"added": [], "changed": ["fw-nft"], "removed": ["fw-ipt"]}
    eventually(lambda: fleet.wire.passes(FROM_A, FROM_B) == [True, False])
    assert [each["device"] for each in fleet.api.withdraw("edge")["deployment"]["devices"]] == ["fw-nft"]
    assert added.passes(FROM_B) == [False]
    assert not fleet.events("drift")


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_an_inventory_that_is_at_fault_or_would_lift_a_policy_changes_nothing(nft):
    nft.enforce(DENY_A, targets="lab", direction="inbound")
    for settings, message in (
        ({"prot": 22}, "inventory.yaml: line 1: devices.fw-nft.prot"),
        ({"groups": ["lba"]}, "409 fw-nft would lose the stored policy test"),
        ({"interfaces": None}, "409 the stored policy test does not suit the device fw-nft"),
    ):
        nft.inventory(**settings)
        assert message in refusal(reload, nft)
    assert nft.enforce(DENY_B, name="other", targets="lab")["added"] == 1
    assert nft.wire.passes(FROM_A) == [False]


@pytest.mark.parametrize("store_kind", ["sqlite"], indirect=True)
def test_a_new_device_is_not_filled_past_its_capacity(fleet):
    both, fleet.devices = fleet.devices, fleet.devices[:1]
    fleet.enforce({"action": "deny", "source": hosts(100)})
    fleet.devices = both
    fleet.inventory()
    edit(fleet, "fw-ipt", capacity=50)
    assert "fw-ipt would come to about 100 entries, and its capacity is 50" in refusal(reload, fleet)
    fleet.stop()
    api = Client(fleet.serve("again", fleet.folder / "inventory.yaml")[1], TOKEN)
    eventually(lambda: "its capacity is 50" in (api.get("/devices/fw-ipt")["error"] or ""))


@pytest.mark.parametrize("store_kind", ["postgresql"], indirect=True)
def test_instances_whose_inventories_differ_for_a_while(fleet):
    both, wire = fleet.devices, fleet.lab.wires["fw-ipt"]
    ahead = fleet.start().api
    fleet.devices = both[:1]
    behind = Client(fleet.serve("behind", fleet.inventory(file="behind.yaml"))[1], TOKEN)
    for change, passes in (
        (lambda: behind.apply({"name": "p", "rules": [DENY_A]}), False),
        (lambda: behind.withdraw("p"), True),
    ):
        assert (change()["deployment"]["status"], wire.passes(FROM_A)) == ("enforced", [passes])
    ahead.act_on("fw-ipt", "pause")
    waiting = behind.apply({"name": "p", "rules": [DENY_B]})
    assert waiting["deployment"]["status"] == "pending"
    fleet.inventory()
    assert reload(fleet)["removed"] == ["fw-ipt"]
    assert behind.wait(waiting)["status"] == "enforced"
    eventually(lambda: not ahead.get("/deployments", status="pending")["deployments"])


@pytest.mark.parametrize("store_kind", ["postgresql"], indirect=True)
def test_a_signal_to_one_instance_reloads_them_all(fleet):
    both, fleet.devices = fleet.devices, fleet.devices[:1]
    with Instances(fleet, "ab") as instances:
        instances.client("b").block([A])
        fleet.devices = both
        fleet.inventory()
        instances.processes["a"].send_signal(signal.SIGHUP)
        eventually(lambda: instances.drivers("b").get("fw-ipt"))
        eventually(lambda: fleet.lab.wires["fw-ipt"].passes(FROM_A) == [False])
