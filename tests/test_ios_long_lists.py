"""Long lists, at the level of the IOS driver, on an emulated router on loopback."""

import random
import re
from contextlib import asynccontextmanager

import pytest

from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.ios import filters, scan
from agentsvc_drivers.ios.cli import Terminal
from agentsvc_drivers.ios.platform import Ios
from agentsvc_policies.parsing import check_document, parse_policy
from tests.router.harness import running, session

FAMILIES = pytest.mark.parametrize("family", [4, 6])
HEADER = {4: "ip access-list extended agentsvc-1", 6: "ipv6 access-list agentsvc-1"}


def hosts(count, family=4, start=0):
    numbers = range(start, start + count)
    return [f"240.0.{n >> 7}.{n % 128 * 2}" if family == 4 else f"2001:db8::{2 * n + 2:x}" for n in numbers]


def policy(name, sources, action="deny", **fields):
    return parse_policy(
        check_document({"name": name, "rules": [{"action": action, "source": sources}], **fields})
    )


@pytest.fixture(scope="module")
def emulator():
    with running(profile="iosxe17") as router:
        yield router


@pytest.fixture
def console(emulator):
    with session(emulator) as console:
        yield console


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
async def driver(emulator, tmp_path):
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
