"""The revert timer, drift in long lists, and least privilege, on Linux."""

import asyncio
import re

import pytest

from agentsvc_drivers.errors import Refused, Unreachable
from agentsvc_drivers.inventory import read_inventory
from agentsvc_drivers.linux import driver, revert, scan
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_drivers.linux.platform import Linux
from agentsvc_drivers.lockouts import Lockouts
from agentsvc_drivers.shell import Shell
from agentsvc_drivers.transports import ssh
from agentsvc_policies import composition
from tests.conftest import ROOT, eventually, hosts
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, FROM_A, FROM_B = {"action": "deny", "source": A}, Packet(A, SERVER), Packet(B, SERVER)
TIMERS = "ls -d /tmp/agentsvc-revert-$(readlink /proc/self/ns/net | tr -dc 0-9).* 2>/dev/null || true"


def mixed(first):
    return [
        {"action": "permit", "source": hosts(12, first), "service": "tcp/22"},
        {"action": "reject", "source": [*hosts(12, first), "2001:db8::/32"], "log": True},
        {"action": "limit", "rate": "1Mbps", "service": f"udp/{first}"},
        {"action": "permit", "state": "established", "service": ["icmp/8", "tcp/1-9"]},
        {"action": "deny", "established": True, "source": f"{first}.0.0.1/255.0.255.255"},
    ]


def held(site):
    """All that the device holds but unused sets, which no packet meets."""
    if site.device.platform == "linux_nftables":
        text = site.run("nft --stateless list ruleset")
        sets = {
            n: sorted(re.findall(r"[\w.:]+", body))
            for n, body in re.findall(r"set (\S+) {(.*?)\n\t}", text, re.S)
        }
        rules = [
            c for c in re.findall(r"chain .*?\n\t}", text, re.S) if not re.match("chain (log_|refuse)", c)
        ]
    else:
        saved = site.run("iptables-save; ip6tables-save").splitlines()
        rules = [
            row
            for row in saved
            if row.startswith("-A") and not re.search("-A \\S+-log_|refuse$|-A \\S+-refuse", row)
        ]
        members = [row.split() for row in site.run("ipset save").splitlines() if row.startswith("add")]
        sets = {name: sorted(row[2] for row in members if row[1] == name) for _, name, _ in members}
    return sorted(rules, key=lambda rule: rule.split()[1]), {
        name: members for name, members in sets.items() if name in str(rules)
    }


@pytest.mark.parametrize("change", ["first", "rules", "placement"])
def test_the_timer_brings_back_exactly_what_was_there_if_the_service_never_returns(
    linux, monkeypatch, change
):
    async def vanish(*_):
        monkeypatch.setattr(driver.LinuxDriver, "connect", vanish)
        gone.append(True)
        raise Unreachable("gone")

    gone = []
    if change != "first":
        linux.enforce(*mixed(240))
        linux.enforce(DENY_A, name="block")
    before = held(linux)
    monkeypatch.setattr(revert, "TIMER_SECONDS", 3.5)
    monkeypatch.setattr(revert.RevertTimer, "confirm", vanish)
    linux.start(placement="egress" if change == "placement" else "ingress", wait=change != "placement")
    if change != "placement":
        linux.api.apply({"name": "test", "rules": mixed(241)}, wait=0)
    eventually(lambda: gone)
    assert held(linux) != before
    eventually(lambda: linux.run(f"ls $({TIMERS})").split() == ["reverted", "undo"])
    after = held(linux)
    assert after == before or (change == "first" and not any(re.search("-A [A-Z]|hook", r) for r in after[0]))
    monkeypatch.undo()
    linux.start().enforce(DENY_A, name="block")
    assert linux.run(TIMERS) == ""


def test_rules_that_stop_new_logins_are_taken_back_at_once(linux, monkeypatch):
    linux.enforce(DENY_A)
    monkeypatch.setattr(composition, "exemptions", lambda _: composition.Policy(composition.EXEMPT, ()))
    monkeypatch.setattr(ssh, "CONNECT_SECONDS", 3)
    rules = [{"action": "permit", "established": True}, {"action": "deny", "service": "tcp/22"}]
    reply = linux.start().api.apply({"name": "test", "rules": rules})["deployment"]
    assert (reply["status"], reply["devices"][0]["error"][:27]) == ("failed", "the rules would lock us out")
    assert linux.wire.passes(FROM_A, FROM_B._replace(port=22)) == [False, True]
    assert linux.cli("device", "check", linux.name, "--inventory", linux.inventory()).returncode == 0


def test_rules_that_cut_us_off_are_reverted_and_not_tried_for_ever(nft, monkeypatch):
    nft.enforce(DENY_A)
    monkeypatch.setattr(composition, "exemptions", lambda _: composition.Policy(composition.EXEMPT, ()))
    monkeypatch.setattr(revert, "TIMER_SECONDS", 1.5)
    monkeypatch.setattr(ssh, "CONNECT_SECONDS", 2)
    monkeypatch.setattr("agentsvc_drivers.shell.SILENCE_SECONDS", 2)
    monkeypatch.setattr("agentsvc.reconciler._LONGEST_BACKOFF_SECONDS", 0.3)
    reply = nft.start().api.apply({"name": "test", "rules": [{"action": "deny", "service": "tcp/22"}]})
    assert "twice cut our connection" in reply["deployment"]["devices"][0]["error"]
    nft.enforce({"action": "deny", "source": B}, name="later")
    assert nft.wire.passes(FROM_A, FROM_B) == [False, False]


def test_a_refused_rule_leaves_no_timer_to_take_a_block_away(linux, monkeypatch):
    for kind in (NftTools, IptablesTools):

        async def spoil(self, batch, *more, load=kind.load):
            lines = [line.replace(" 3003 ", " 3003x ") for line in batch.lines]
            return await load(self, batch._replace(lines=lines), *more)

        monkeypatch.setattr(kind, "load", spoil)
    linux.enforce({"action": "deny", "source": B}, name="first")
    linux.api.act_on(linux.name, "pause")
    block = linux.api.apply({"rules": [DENY_A]}, wait=0)
    bad = linux.api.apply({"rules": [{"action": "deny", "service": "tcp/3003"}]}, wait=0)
    linux.api.act_on(linux.name, "resume")
    eventually(lambda: (linux.status_of(block), linux.status_of(bad)) == ("enforced", "partial"))
    assert (linux.run(TIMERS), linux.wire.passes(FROM_A)) == ("", [False])


async def test_a_timer_that_has_run_out_is_not_taken_for_a_running_one(nft):
    device = read_inventory(nft.inventory()).devices[nft.name]
    shell, timer = await Shell.open(device), revert.RevertTimer(device, "agentsvc")
    try:
        await timer.arm(shell, frozenset("a"), [":"], 0)
        nft.run(f"cd $({TIMERS}) && mv pending reverted")
        await timer.arm(shell, frozenset("b"), [":"], 0)
        assert nft.run(f"ls $({TIMERS})").split() == ["pending", "undo"]
    finally:
        await timer.stop_strays(shell)
        await shell.close()


def test_halving_a_batch_does_not_repeat_a_lock_out_without_end(nft, monkeypatch):
    async def cut_off(self, shell, confirm=revert.RevertTimer.confirm):
        if "dport 777" not in nft.run("nft list ruleset"):
            return await confirm(self, shell)
        cuts.append(nft.run(f"cd $({TIMERS}) && mv pending reverted && sh undo"))
        raise Unreachable("no answer")

    cuts = []
    nft.enforce(DENY_A, name="first")
    monkeypatch.setattr(revert.RevertTimer, "confirm", cut_off)
    monkeypatch.setattr("agentsvc.reconciler._LONGEST_BACKOFF_SECONDS", 0.1)
    nft.api.act_on(nft.name, "pause")
    rules = ({"action": "deny", "service": f"tcp/{port}"} for port in (777, 80))
    bad, good = (nft.api.apply({"rules": [rule]}, wait=0) for rule in rules)
    nft.api.act_on(nft.name, "resume")
    eventually(lambda: (nft.status_of(bad), nft.status_of(good)) == ("partial", "enforced"))
    assert len(cuts) == 4


def test_edits_beside_it_do_not_hide_what_keeps_locking_us_out(monkeypatch):
    lockouts = Lockouts()
    for edit in range(5):
        lockouts.check(frozenset({"bad", edit}))
        lockouts.add(frozenset({"bad", edit}))
    with pytest.raises(Refused):
        lockouts.check(frozenset({"bad", 5}))
    lockouts.check(frozenset({4}))
    monkeypatch.setattr("agentsvc_drivers.lockouts._PAUSE_SECONDS", -1)
    lockouts.check(frozenset({"bad"}))


@pytest.mark.parametrize("transport", ["ssh", "telnet"])
async def test_a_command_that_was_cut_off_is_not_delivered_later(nft, monkeypatch, transport):
    inventory = nft.inventory(**nft.lab.changes_for(nft.device, transport))
    shell = await Shell.open(read_inventory(inventory).devices[nft.name])
    nft.run("nft 'add table ip cut; add chain ip cut c { type filter hook input priority 0; policy drop; }'")
    monkeypatch.setattr("agentsvc_drivers.shell.SILENCE_SECONDS", 0.1)
    with pytest.raises(Unreachable):
        await shell.run("nft flush ruleset")
    await shell.close()
    await asyncio.sleep(0.05)
    assert nft.run("ss --no-header --tcp state fin-wait-1", "service") == ""


@pytest.mark.parametrize("how", ["removed", "added", "removed while it cannot be listed"])
def test_one_entry_of_a_long_list_is_put_right(linux, monkeypatch, how):
    monkeypatch.setattr(Linux, "check_seconds", 0.2)
    monkeypatch.setattr(Linux, "most_entries_checked", 100)
    monkeypatch.setattr(scan, "ENTRIES_A_SECOND", 20_000)
    for kind in (NftTools, IptablesTools) if "listed" in how else ():

        async def elements(self, *arguments, give_up=False, listing=kind.elements):
            if give_up:
                raise Refused("too slow")
            return await listing(self, *arguments)

        monkeypatch.setattr(kind, "elements", elements)
    linux.enforce({"action": "deny", "source": [A, *hosts(3000)]})
    linux.edit_set(*(("add", B) if how == "added" else ("delete", A)))
    [event] = eventually(lambda: linux.events("drift"))
    assert (event["device"], linux.wire.passes(FROM_A, FROM_B)) == (linux.name, [False, True])


def test_the_documented_sudo_rules_are_enough(linux, monkeypatch):
    monkeypatch.setattr(Linux, "check_seconds", 0.2)
    rules = re.search(r"```sudoers\n(.*?)```", (ROOT / "docs" / "operating.md").read_text(), re.S)[1]
    sudoers = linux.lab.sandbox.path("/run/lab/sudoers")
    usual = sudoers.read_text()
    sudoers.write_text("Defaults !fqdn\n" + re.sub("^agentsvc ", "lab ", rules, flags=re.M))
    try:
        linux.start(username="lab", sudo=True).enforce(*mixed(240))
        linux.enforce({"action": "deny", "source": [A, *hosts(12_000)]}, name="feed")
        assert linux.wire.passes(FROM_A) == [False]
        assert linux.api.get(f"/devices/{linux.name}/rules")["rules"]
        linux.api.act_on(linux.name, "release")
        assert linux.wire.passes(FROM_A) == [True]
        assert "password is required" in linux.run("setpriv --reuid 64999 sudo -n env sh 2>&1 || true")
    finally:
        sudoers.write_text(usual)
