"""The rows about IOS. They run on the emulated router, over SSH."""

import asyncio
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path
from statistics import median
from typing import Any

import scrapli
from napalm.ios import IOSDriver

from agentsvc_drivers.device import Device
from agentsvc_drivers.ios.cli import Terminal
from agentsvc_drivers.transports import netmiko_login
from agentsvc_policies.ios.planner import Block
from peers.figures import Figure, compare, limit
from peers.rig import OURS, THEIRS, Client, Rig, denying, rig_for
from peers.trial import Trial, expect, timed

_ROUND_TRIP_SECONDS, _LINE_MS = 0.02, 2
_HEADER = "ip access-list extended PEER"
_BINDING = Block("interface GigabitEthernet0/0", ["ip access-group PEER in"])
_OWN_TIME, _UNCHECKED = "the device's own time", "netmiko, checking no line"


def thousand(trial: Trial) -> Iterator[Figure]:
    """The peers, logged in already, write a list and bind it, with no read-back and no revert timer."""
    draw = partial(trial.addresses, trial.size(1000))
    with rig_for(trial, OURS, THEIRS) as rig, asyncio.Runner() as runner:
        consoles = {}  # our own way in, with no delay
        for name in (OURS, THEIRS):
            consoles[name] = runner.run(Terminal.open(rig.device(name)))
            runner.run(consoles[name].show(f"emulator set line_cost_ms {_LINE_MS}"))
            _put_far_away(rig, name)
        client, console = Client(rig.serve(OURS)), consoles[THEIRS]

        def ours(number: int) -> dict[str, float]:
            answer = client.apply(denying("list", draw(number), each=True))
            client.withdraw("list")
            return answer.named(OURS)

        def theirs(name: str, send: Callable[[list[Block]], object], number: int) -> dict[str, float]:
            lines = [*map(_deny, draw(number)), "permit ip any any"]
            seconds = timed(send, [Block(_HEADER, lines), _BINDING])
            shown = runner.run(console.show("show ip access-lists PEER"))
            expect(shown.count("deny") == len(lines) - 1, f"{name} did not load the list")
            undo = [Block(_BINDING.header, [f"no {_BINDING.lines[0]}"]), Block(None, [f"no {_HEADER}"])]
            runner.run(console.configure(undo))
            return {name: seconds}

        senders = _senders(rig, rig.device(THEIRS), trial.tiny)
        senders[_OWN_TIME] = lambda blocks: runner.run(console.configure(blocks))
        samples = trial.alternate(
            ours, *(partial(theirs, *each) for each in senders.items()), rounds=3, seconds=16
        )
        for each in consoles.values():
            runner.run(each.close())
    against = partial(compare, "IOS, 1,000 rules, 20 ms away, 2 ms a line", samples, OURS)
    yield against("netmiko", "faster", 5)
    faster, slower = sorted(("scrapli", "napalm"), key=lambda name: median(samples[name]))
    either = against(faster, "faster", 2), against(_OWN_TIME, "within", 1.15)
    if max(each.margin or 0 for each in either) >= 1:  # one of the two is enough
        min(either, key=lambda each: each.margin or 0).target = None
    yield from either
    yield from (against(name, "faster", None) for name in (slower, _UNCHECKED) if name in samples)


def one_change(trial: Trial) -> Iterator[Figure]:
    """Blocks, and then permits that all belong in one gap, in a list of each family."""
    count, inserts = trial.size(65_000), 2 if trial.tiny else 24
    crowd, fresh = trial.crowd(count, 100)
    six = [f"2001:db8:{n >> 12:x}:{(n & 4095) * 2:x}::/64" for n in range(count + 100)]
    with rig_for(trial, OURS) as rig:
        client = Client(rig.serve(OURS))
        for family, listed, spare in (("IPv4", crowd, fresh), ("IPv6", six[100:], iter(six[:100]))):
            work = f"IOS, one change in 65,000, {family}"
            whole = client.apply(denying(family, listed))
            planned = client.call("POST", "/policies?dry_run=true", denying("block", [next(spare)]))
            yield limit(f"{work}, 10 lines", len(planned.device["commands"]), 10, "lines")
            blocks = [client.apply(denying(f"{family}-{n}", [next(spare)])) for n in range(min(inserts, 5))]
            seconds = median(each.seconds for each in blocks)
            yield Figure(
                work, seconds, "loading the list", whole.seconds, "faster", None, runs=(len(blocks), 1)
            )
            received = (
                max(each.device["bytes"]["received"] for each in blocks),
                whole.device["bytes"]["received"],
            )
            yield Figure(f"{work}, read", received[0], "the whole list", received[1], "within", 0.01, "bytes")
            sent = []
            for number in range(inserts):
                rules = [{"action": "permit", "source": next(spare)}]
                policy = {"name": f"{family}-p{number}", "priority": 500 - number, "rules": rules}
                sent.append(client.apply(policy).device["bytes"]["sent"])
            what = f"IOS, inserts at one spot, {family}, most sent"
            yield Figure(
                what, max(sent), "the whole list", whole.device["bytes"]["sent"], "within", 0.01, "bytes"
            )


def _put_far_away(rig: Rig, name: str) -> None:
    """From now on the device is reached through a relay, on the loopback of the lab's `service` host."""
    settings = rig.settings[name]
    near = f"127.0.0.{settings['host'].rpartition('.')[2]}"
    command = [sys.executable, "-m", "peers.relay", near, settings["host"], "22", str(_ROUND_TRIP_SECONDS)]
    relay = rig.start(command, stdout=subprocess.PIPE)
    expect(relay.stdout and relay.stdout.readline(), "the relay did not start")
    known = Path(settings["known_hosts"])
    keys = known.read_text()
    known.write_text(f"{keys}{near} {keys.splitlines()[0].partition(' ')[2]}\n")
    settings["host"] = near


def _senders(rig: Rig, device: Device, tiny: bool) -> dict[str, Callable[[list[Block]], object]]:
    netmiko = netmiko_login.connect(device, "cisco_ios")
    rig.stack.callback(netmiko.disconnect)
    options = netmiko_login.options(device)
    host, username, password = (options.pop(key) for key in ("host", "username", "password"))
    napalm: Any = rig.stack.enter_context(IOSDriver(host, username, password, optional_args=options))
    enable = scrapli.LookupKeyValue("enable", options["secret"])
    session = scrapli.Cli(
        host,
        definition_file_or_name="cisco_iosxe",
        auth_options=scrapli.AuthOptions(username=username, password=password, lookups=[enable]),
        session_options=scrapli.SessionOptions(operation_timeout_s=120),
        transport_options=scrapli.TransportSsh2Options(),
    )
    session.open()
    rig.stack.callback(session.close)

    def by_napalm(blocks: list[Block]) -> None:
        napalm.load_merge_candidate(config="\n".join([*_lines(blocks), "end", ""]))
        napalm.commit_config()

    senders: dict[str, Callable[[list[Block]], object]] = {
        "netmiko": lambda blocks: netmiko.send_config_set(_lines(blocks)),
        "scrapli": lambda blocks: session.send_inputs(_lines(blocks), requested_mode="configuration"),
        "napalm": by_napalm,
    }
    if not tiny:  # it ends by waiting for two seconds of silence
        senders[_UNCHECKED] = lambda blocks: netmiko.send_config_set(_lines(blocks), cmd_verify=False)
    return senders


def _lines(blocks: list[Block]) -> list[str]:
    return [line.strip() for block in blocks for line in block.script()]


def _deny(address: str) -> str:
    network = IPv4Network(address)
    return (
        f"deny ip {network.network_address} {network.hostmask} any"
        if "/" in address
        else f"deny ip host {address} any"
    )
