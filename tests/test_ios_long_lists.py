"""Long lists, at the level of the IOS driver, on an emulated router on loopback."""

import random
import re
from contextlib import asynccontextmanager

import pytest

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.errors import Interrupted, Refused, Unreachable
from agentsvc_drivers.ios import driver as ios_driver
from agentsvc_drivers.ios import filters, scan, writing
from agentsvc_drivers.ios.cli import Terminal
from agentsvc_drivers.ios.platform import Ios
from agentsvc_policies.parsing import check_document, parse_policy
from tests.router.harness import running, session

FAMILIES = pytest.mark.parametrize("family", [4, 6])
HEADER = {4: "ip access-list extended agentsvc-1", 6: "ipv6 access-list agentsvc-1"}


def hosts(count, family=4, start=0):
    numbers = range(start, start + count)
    return [f"240.0.{n >> 7}.{n % 128 * 2}" if family == 4 else f"2001:db8::{2 * n + 2:x}" for n in numbers]


def policy(name, sources, action="deny", more=(), **fields):
    rule = {"action": action, "source": sources, **dict(more)}
    return parse_policy(check_document({"name": name, "rules": [rule], **fields}))


@pytest.fixture(scope="module")
def emulator():
    with running(profile="iosxe17") as router:
        yield router


@pytest.fixture
def console(emulator):
    with session(emulator) as console:
        yield console
        for name in ("upload_bytes", "refuse", "drop", "cut_after"):
            console.run(f"emulator set {name}")
        console.configure("ip scp server enable")


@pytest.fixture
def said(monkeypatch):
    """Each exec command of the driver, with its output."""
    log, run = [], Terminal.run

    async def logged(self, command):
        log.append((command, output := await run(self, command)))
        return output

    monkeypatch.setattr(Terminal, "run", logged)
    return log


@pytest.fixture
async def driver(emulator, console, tmp_path):
    async with connected(emulator, tmp_path) as driver:
        yield driver
        await driver.release()


@asynccontextmanager
async def connected(router, folder, **settings):
    (folder / "known_hosts").write_text(f"[{router.host}]:{router.ssh_port} {router.ssh_public_key}\n")
    device = Device(
        platform="cisco_ios",
        host=router.host,
        port=router.ssh_port,
        known_hosts=folder / "known_hosts",
        interfaces={"outside": "Gi0/0", "inside": "Gi0/1"},
        capacity=10**6,
        **dict.fromkeys(("username", "password", "enable_password"), "lab") | settings,
    )
    driver = Ios().driver(device, Scope())
    await driver.connect()
    try:
        await driver.facts()
        await driver.read(thorough=True)
        yield driver
    finally:
        await driver.close()


async def sync(driver, *policies):
    """Returns the lines that it took."""
    for each in policies:
        driver.put(each.name, each)
    plan = driver.plan()
    commands = driver.commands(plan)
    await driver.push(plan)
    await driver.verify(plan)
    return commands


def longest_answer(said):
    return max(output.count("\n") for _, output in said)


def test_filters_match_exactly_their_numbers():
    dice = random.Random(1)
    for _ in range(300):
        start, stop = sorted(dice.randrange(1, 10 ** dice.randint(1, 10)) for _ in range(2))
        patterns = filters.patterns(6, (start, stop + 1))
        assert max(map(len, patterns)) < 170
        near = [edge + dice.randint(-(10**n), 10**n) for edge in (start, stop) for n in range(10)]
        for number in (n for n in (*near, start - 1, start, stop, stop + 1) if n > 0):
            found = any(re.search(pattern, f"deny ipv6 any any sequence {number}") for pattern in patterns)
            assert found == (start <= number <= stop)


@FAMILIES
async def test_checks_read_a_slice_each_and_find_any_drift_within_a_round(
    driver, console, said, monkeypatch, family
):
    monkeypatch.setattr(scan, "ENTRIES_A_CHECK", 100)
    await sync(driver, policy("many", hosts(350, family)))
    said.clear()
    for _ in range(5):
        await driver.read(thorough=False)
        assert await sync(driver) == []
    assert longest_answer(said) == 100
    row = console.run(f"show access-lists agentsvc-1 | include {hosts(300, family)[-1].upper()}_").split()
    number, prefix, ip = (int(row[0]), "", "ip") if family == 4 else (int(row[-1]), "sequence ", "ipv6")
    for line in (
        f"no {prefix}{number}",
        f"{prefix}{number + 7} deny {ip} any any",
        f"{prefix}1 deny tcp any any",
        f"{prefix}2147483647 deny tcp any any",
    ):
        console.configure(HEADER[family], line)
        for _ in range(4):
            await driver.read(thorough=False)
        assert len(await sync(driver)) == 3, line


def names(console):
    return re.findall(r"list (agentsvc\S+)", console.run("show access-lists | include agentsvc"))


def copies(said):
    return sum(command.startswith("copy") for command, _ in said)


def bound_hosts(console):
    name = console.run("show running-config interface Gi0/0 | include access-group|traffic-filter").split()[2]
    return sorted(re.findall(r"deny \w+ host (\S+) any", console.run(f"show access-lists {name}").lower()))


@FAMILIES
async def test_a_large_list_is_uploaded_and_one_change_reads_little_back(driver, console, said, family):
    many, [one] = hosts(1200, family), hosts(1, family, start=5000)
    await sync(driver, policy("many", many))
    assert (copies(said), bound_hosts(console)) == (1, sorted(many))
    assert "upload" not in console.run("dir")
    said.clear()
    assert len(await sync(driver, policy("one", one))) == 3
    assert (
        len(await sync(driver, policy("permit", hosts(1, family, start=6000), "permit", priority=200))) == 3
    )
    assert len(await sync(driver, policy("moved", many[600], priority=300))) == 14
    assert longest_answer(said) < 20
    assert bound_hosts(console) == sorted([*many, one])
    rows = console.run("show access-lists agentsvc-1 | include host").lower()
    assert rows.index(f"{many[600]} any") < rows.index(hosts(1, family, start=6000)[0])


@pytest.mark.parametrize(
    "fault",
    [
        "no ip scp server enable",
        "do emulator set upload_bytes 9000",
        "do emulator set refuse ^delete",
        "do emulator set refuse ^verify",
        "do emulator set refuse ^copy",
    ],
)
async def test_lines_are_typed_where_an_upload_fails_and_no_part_of_it_is_read(driver, console, said, fault):
    console.configure(fault)
    await sync(driver, policy("many", hosts(600)))
    assert not any("bytes copied" in output for _, output in said)
    assert bound_hosts(console) == sorted(hosts(600))
    assert "upload" not in console.run("dir")


async def test_scp_can_be_turned_off(emulator, tmp_path, said):
    async with connected(emulator, tmp_path, scp=False) as driver:
        await sync(driver, policy("many", hosts(600)))
        await driver.release()
    assert not any(command.startswith(("copy", "verify", "delete")) for command, _ in said)


@pytest.mark.parametrize(
    ("fault", "message"), [("refuse", "refused `.*240.0.1.2 any`"), ("drop", "read-back")]
)
async def test_a_bad_line_in_an_upload_binds_nothing(driver, console, fault, message):
    console.run(f"emulator set {fault} 240.0.1.2.any")
    with pytest.raises(Refused, match=message):
        await sync(driver, policy("many", hosts(600)))
    assert "agentsvc" not in console.run("show running-config | include access-group")
    assert "upload" not in console.run("dir")


async def test_a_file_that_a_cut_connection_left_is_deleted(driver, console):
    console.run("emulator set cut_after 100")
    with pytest.raises(Unreachable):
        await sync(driver, policy("many", hosts(600)))
    assert "upload" in console.run("dir")
    await driver.close()
    await driver.connect()
    await driver.read(thorough=True)
    driver.put("many", None)
    assert await sync(driver) == ["delete /force flash:agentsvc-upload.cfg", "no " + HEADER[4]]
    assert "upload" not in console.run("dir")


async def interrupt(driver, large):
    """As the reconciler does: the long change is taken out again while another goes first."""
    driver.wants_turn = lambda: True
    with pytest.raises(Interrupted):
        await sync(driver, large)
    driver.wants_turn = lambda: False
    driver.put(large.name, None)


@FAMILIES
@pytest.mark.parametrize("has_list", [True, False])
@pytest.mark.parametrize("count", [400, 1200], ids=["typed", "uploaded"])
async def test_a_block_overtakes_a_long_build_which_then_goes_on(
    driver, console, monkeypatch, family, has_list, count
):
    monkeypatch.setattr(writing, "FIRST_UPLOADED", 200)
    many, [first, new] = hosts(count, family), hosts(2, family, start=5000)
    earlier = [first] * has_list
    await sync(driver, *(policy("first", host) for host in earlier))
    await interrupt(driver, policy("many", many))
    draft = names(console)[-1]
    lines = await sync(driver, policy("block", [new, many[5]], priority=200))
    assert draft not in " ".join(lines)
    assert bound_hosts(console) == sorted([*earlier, new, many[5]])
    for thorough in (False, True):
        await driver.read(thorough)
        assert await sync(driver) == []
    lines = await sync(driver, policy("many", many))
    assert sum("deny" in line for line in lines) < count - 190
    assert names(console) == [draft]
    assert bound_hosts(console) == sorted([*earlier, new, *many])


@pytest.mark.parametrize("fate", ["forgotten", "replaced", "released", "deleted"])
async def test_a_build_that_nobody_goes_on_with_is_removed(driver, console, monkeypatch, fate):
    await interrupt(driver, policy("many", hosts(400)))
    assert names(console) == ["agentsvc-1"]
    if fate == "forgotten":
        monkeypatch.setattr(ios_driver, "_DRAFT_SECONDS", 0)
        await driver.read(thorough=False)
        await sync(driver)
    elif fate == "replaced":
        await sync(driver, policy("many", hosts(400, start=1000)))
    elif fate == "released":
        await driver.release()
    else:
        console.configure(f"no {HEADER[4]}")
        with pytest.raises(Refused):
            await sync(driver, policy("many", hosts(400)))
    assert "agentsvc-1" not in names(console)
