"""The other ways to block addresses on Linux, each on the lab's device `theirs`."""

import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from agentsvc_drivers.transports import netmiko_login
from peers.rig import THEIRS, Rig
from peers.trial import expect, timed

FAIL2BAN = Path(sys.prefix, "unpacked")  # Debian's package, where scripts/peers unpacks it
_TABLE = "ip peer"


class Kernel:
    """The fastest form that the kernel takes: a sized hash set for each prefix length, or one ipset."""

    def __init__(self, rig: Rig) -> None:
        self._rig, self.is_nft = rig, rig.settings[THEIRS]["platform"] == "linux_nftables"

    def run(self, script: str) -> str:
        return self._rig.lab.sandbox.run(THEIRS, script)

    def count(self) -> int:
        """How many of our reserved addresses any tool's rules hold."""
        listing = self.run("nft list ruleset" if self.is_nft else "ipset save; iptables-save")
        return len(re.findall(r"(?<!& )\b2[45]\d\.\d+\.\d+\.\d+", listing))

    def wipe(self) -> None:
        self.run("nft flush ruleset; for _ in $(seq 50); do ipset destroy && break; sleep 0.1; done")

    def add_command(self, address: str) -> str:
        base, _, length = address.partition("/")
        if self.is_nft:
            return f"nft add element {_TABLE} s{length or 32} {{ {base} }}"
        return f"ipset add peer {address}"

    def load(self, addresses: Sequence[str]) -> float:
        """Seconds to load them from a file on the device, and to read them back in the quickest way."""
        files = self._nft_files(addresses) if self.is_nft else self._ipset_files(addresses)
        for name, text in files.items():
            self._rig.lab.sandbox.path(f"/run/{name}").write_text(text)
        if self.is_nft:  # listing takes several times as long
            return timed(self.run, "nft -f /run/load; nft -c -f /run/check")
        hook = "iptables -t raw -A PREROUTING -m set --match-set peer src -j DROP"
        return timed(self.run, f"ipset restore </run/load; {hook}; ipset save peer >/dev/null")

    @staticmethod
    def _ipset_files(addresses: Sequence[str]) -> dict[str, str]:
        kind = "hash:net" if any("/" in address for address in addresses) else "hash:ip"
        create = f"create peer {kind} hashsize {len(addresses)} maxelem {len(addresses) + 10_000}\n"
        return {"load": create + "".join(f"add peer {address}\n" for address in addresses)}

    @staticmethod
    def _nft_files(addresses: Sequence[str]) -> dict[str, str]:
        by_length = defaultdict(list)
        for address in addresses:
            base, _, length = address.partition("/")
            by_length[int(length or 32)].append(base)
        load = [
            f"add table {_TABLE}",
            f"add chain {_TABLE} c {{ type filter hook prerouting priority -300; }}",
        ]
        check = []
        for bits, bases in by_length.items():
            name, elements = f"{_TABLE} s{bits}", f"{{ {','.join(bases)} }}"
            mask = ".".join(map(str, (2**32 - 2 ** (32 - bits)).to_bytes(4)))
            load.append(
                f"add set {name} {{ type ipv4_addr; size {len(bases) + 10_000}; elements = {elements}; }}"
            )
            load.append(f"add rule {_TABLE} c ip saddr & {mask} @s{bits} drop")
            check.append(f"delete element {name} {elements}")
        return {"load": "\n".join([*load, ""]), "check": "\n".join([*check, ""])}


class Ssh:
    """OpenSSH's client, through a ControlMaster that is already logged in."""

    def __init__(self, rig: Rig) -> None:
        device = rig.device(THEIRS)
        control = Path(rig.stack.enter_context(TemporaryDirectory()), "ssh")
        self._command = ["ssh", "-F", "none", "-S", str(control), f"{device.username}@{device.host}"]
        login = ["-i", str(device.ssh_key), f"-oUserKnownHostsFile={device.known_hosts}", "-oBatchMode=yes"]
        rig.start([*self._command, "-M", "-N", *login], stdin=subprocess.DEVNULL)
        deadline = time.monotonic() + 10
        while not control.exists():
            expect(time.monotonic() < deadline, "ssh did not log in")
            time.sleep(0.01)

    def run(self, command: str, text: str = "") -> None:
        subprocess.run([*self._command, command], input=text.encode(), check=True)


class Netmiko:
    """Already logged in."""

    def __init__(self, rig: Rig) -> None:
        self._connection = netmiko_login.connect(rig.device(THEIRS), "linux")
        rig.stack.callback(self._connection.disconnect)

    def run(self, command: str, knows_prompt: bool) -> None:
        """By default it asks for the prompt before every command."""
        said = self._connection.send_command(command, expect_string=r"# $" if knows_prompt else None)
        expect("rror" not in said, said)

    def add_rules(self, addresses: Sequence[str], is_nft: bool) -> None:
        if is_nft:
            hook = "{ type filter hook prerouting priority -300; }"
            lines = [f"nft add table {_TABLE}", f"nft 'add chain {_TABLE} c {hook}'"]
            lines += (f"nft add rule {_TABLE} c ip saddr {address} drop" for address in addresses)
        else:
            lines = [f"iptables -t raw -A PREROUTING -s {address} -j DROP" for address in addresses]
        self._connection.send_config_set(lines, enter_config_mode=False, read_timeout=120)


class Fail2ban:
    """Its server and its client both run on the device, with its stock action for sets.

    Those sets take no prefixes, so it bans the first host of each.
    """

    def __init__(self, rig: Rig, kernel: Kernel) -> None:
        expect((FAIL2BAN / "etc/fail2ban").is_dir(), "fail2ban is not unpacked; run scripts/peers")
        self._kernel, home = kernel, rig.folder / "fail2ban"
        control = Path(rig.stack.enter_context(TemporaryDirectory()), "fail2ban")
        shutil.copytree(FAIL2BAN / "etc/fail2ban", home, ignore=shutil.ignore_patterns("jail.d"))
        (home / "watched").touch()
        (home / "fail2ban.local").write_text(
            f"[DEFAULT]\nlogtarget = {home}/log\nsocket = {control}\n"
            f"pidfile = {home}/pid\ndbfile = {home}/db\n"
        )
        (home / "jail.local").write_text(
            f"[peer]\nenabled = true\nfilter =\nbackend = polling\nlogpath = {home}/watched\nbantime = 1h\n"
            f"banaction = {'nftables' if kernel.is_nft else 'iptables-ipset'}[type=allports]\n"
        )
        python = ["env", f"PYTHONPATH={FAIL2BAN}/usr/lib/python3/dist-packages", "/usr/bin/python3"]
        self._client = [*python, f"{FAIL2BAN}/usr/bin/fail2ban-client", "-c", str(home), "-s", str(control)]
        subprocess.run(
            rig.lab.sandbox.command(THEIRS, [*self._client, "start"]), check=True, capture_output=True
        )
        self.ban(["192.0.2.1"])  # it makes its set at the first ban

    def ban(self, addresses: Sequence[str]) -> None:
        said = self._ask("set", "peer", "banip", *_hosts(addresses))
        expect(int(said) == len(addresses), f"fail2ban banned {said} of {len(addresses)}")

    def unban_all(self) -> None:
        self._ask("unban", "--all")

    def preload(self, addresses: Sequence[str]) -> None:
        """Straight into its set, since it would take minutes to ban them. Its own tables stay small."""
        if self._kernel.is_nft:
            tool, text = (
                "nft -f -",
                f"add element inet f2b-table addr-set-peer {{ {','.join(_hosts(addresses))} }}",
            )
        else:
            tool, text = "ipset restore", "\n".join(f"add f2b-peer {host}" for host in _hosts(addresses))
        self._kernel.run(f"{tool} <<END\n{text}\nEND")

    def _ask(self, *words: str) -> str:
        return subprocess.run([*self._client, *words], check=True, capture_output=True, text=True).stdout


def _hosts(addresses: Sequence[str]) -> list[str]:
    return [address.partition("/")[0] for address in addresses]
