"""A service in a process of its own, and the things that can befall it and its devices."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from tests.conftest import TOKEN, WIPE, eventually

POISON = "240.66.66.66"  # devices refuse to add it while `refuse` lasts
STATE = "/run/faults/disk"
PORT = 8470

# The same service with shorter waits, for the short run.
_HURRIED = """
from agentsvc_drivers.transports import stream; stream.SILENCE_SECONDS = 3
from agentsvc import backlog, reconciler
backlog.RETRY_REFUSED_SECONDS = reconciler._LONGEST_BACKOFF_SECONDS = .5
from agentsvc_drivers.platforms import PLATFORMS
for platform in PLATFORMS.values(): platform.check_seconds = 1
"""
# Stands before each real tool, and spoils the lines that add the poison.
_PICKY = f"""#!/bin/sh
while IFS= read -r line; do
  case $line in *"get element"*|test*|del*) ;; *{POISON}*)
    [ ! -e /run/faults/refuse ] || line=$(printf %s "$line" | sed s/{POISON}/240.666.6.6/) ;; esac
  printf '%s\\n' "$line"
done | /usr/sbin/${{0##*/}} "$@"
"""


class Faults:
    def __init__(self, site, chance, full):
        self.site, self.chance, self.full = site, chance, full
        self.url, self.log = f"http://127.0.0.1:{PORT}", site.folder / "service.log"
        self.met = set()  # the statuses that senders have got; None for no answer

    def __enter__(self):
        self.shell(f"mkdir -p {STATE} /run/faults/bin; mount -t tmpfs -o size=64m disk {STATE}")
        for tool in ("nft", "ipset", "iptables-restore"):
            path = self.site.lab.sandbox.path(f"/run/faults/bin/{tool}")
            path.write_text(_PICKY)
            path.chmod(0o755)
        self.shell("echo 'PATH=/run/faults/bin:$PATH' >/run/lab/.bashrc")
        for device in self.site.devices:
            if device.profile:
                self.tell(device, f"emulator set minute_seconds {5 if self.full else 1.5}")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("KILL")
        self.shell(f"umount {STATE}; rm -r /run/faults /run/lab/.bashrc")

    def shell(self, script, node=None):
        return self.site.lab.sandbox.run(node, script)

    def tell(self, router, command):
        with self.site.console(router.name) as console:
            return console.run(command)

    def start(self):
        program = "import os; print(os.getpid(), flush=True)" + ("\n" if self.full else _HURRIED)
        arguments = ["serve", "--inventory", str(self.site.inventory()), "--state", STATE, "--json"]
        line = [sys.executable, "-c", f"{program}from agentsvc.cli import main; main()", *arguments]
        command = self.site.lab.sandbox.command("service", ["env", f"AGENTSVC_ADMIN_TOKEN={TOKEN}", *line])
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        self.pid = int(self.process.stdout.readline())
        assert json.loads(self.process.stdout.readline())["url"] == self.url

    def stop(self, signal):
        self.shell(f"kill -{signal} {self.pid}")
        self.process.communicate()

    def kill(self, _):
        self.met.clear()
        self.stop("KILL")
        eventually(lambda: None in self.met)
        self.start()

    def cut(self, device):
        if device.profile:
            self.tell(device, f"emulator set cut_after {self.chance.randint(1, 8)}")
            time.sleep(0.5)
            self.tell(device, "emulator set cut_after")
        else:
            with self._no_ssh(device, "reject with tcp reset"):
                time.sleep(0.3)

    def hang(self, device):
        seconds = self.chance.choice((1, 3, 25)) if self.full else 0.5
        if device.profile:
            self.tell(device, "emulator set hang deny")
            time.sleep(min(seconds, 1))
            self.tell(device, "emulator set hang")
        else:
            with self._no_ssh(device, "drop"):
                time.sleep(seconds)

    def refuse(self, _):
        routers = [device for device in self.site.devices if device.profile]
        self.shell("touch /run/faults/refuse")
        for router in routers:
            self.tell(router, f"emulator set refuse {POISON}")
        time.sleep(1.5)
        self.shell("rm /run/faults/refuse")
        for router in routers:
            self.tell(router, "emulator set refuse")

    def reboot(self, device):
        if device.profile:
            with self.site.console(device.name) as console, suppress(EOFError, OSError):
                console.run("emulator reload")
        else:
            logins = (
                "case $(cat /proc/$p/cmdline 2>&1) in *listener*|*inetd*) ;; *) kill -9 $p || true;; esac"
            )
            self.shell(f"for p in $(ip netns pids {device.name}); do {logins}; done")
            self.shell(WIPE, device.name)

    def fill_disk(self, _):
        self.met.clear()
        self.shell(f"cat /dev/zero >{STATE}/ballast 2>/dev/null || true")
        eventually(lambda: 503 in self.met)
        time.sleep(0.3)
        self.shell(f"rm {STATE}/ballast")

    @contextmanager
    def _no_ssh(self, device, verdict):
        chain = "add table ip cut; add chain ip cut c { type filter hook input priority -500; }"
        self.shell(f"nft '{chain}; add rule ip cut c tcp dport 22 {verdict}'", device.name)
        try:
            yield
        finally:
            self.shell("nft delete table ip cut", device.name)
