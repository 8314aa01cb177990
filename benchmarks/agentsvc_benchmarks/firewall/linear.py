"""A plain list of one rule a host, as the studies used. agentsvc itself would make a set of it.

It bears the benchmark's scratch name, so the driver's own release removes it from a run that was cut short.
"""

import asyncio
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from agentsvc_benchmarks.deploy import SCRATCH_NAME, scratch_list
from agentsvc_drivers.device import Device
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.errors import Refused, one_line
from agentsvc_drivers.shell import Shell

_HOOKS = {"ingress": ("prerouting",), "egress": ("input", "forward")}


class _Script(NamedTuple):
    command: str
    load: list[str]
    remove: list[str]


@contextmanager
def linear_list(device: Device, hosts: Sequence[str], target: str) -> Iterator[None]:
    """Only packets to and from `target` walk it, which spares a real device's other traffic."""
    write = _nftables if device.platform == "linux_nftables" else _iptables
    script = write(hosts, _HOOKS[device.placement], target)
    with scratch_list(device, Scope(SCRATCH_NAME)):
        asyncio.run(_load(device, script.command, script.load))
        yield
        asyncio.run(_load(device, script.command, script.remove))  # the driver would first list it all


def _nftables(hosts: Sequence[str], hooks: Sequence[str], target: str) -> _Script:
    table = f"table ip {SCRATCH_NAME}"
    lines = [f"{table} {{", "chain linear {", *(f"ip saddr {host} drop" for host in hosts), "}"]
    for hook in hooks:
        jumps = (f"ip {end} {target} jump linear" for end in ("daddr", "saddr"))
        lines += [f"chain {hook} {{", f"type filter hook {hook} priority -150;", *jumps, "}"]
    return _Script("nft -f -", [*lines, "}"], [f"delete {table}"])


def _iptables(hosts: Sequence[str], hooks: Sequence[str], target: str) -> _Script:
    chain = f"{SCRATCH_NAME}-linear"
    rules = (f"-A {chain} -s {host} -j DROP" for host in hosts)
    jumps = [f"{hook.upper()} {end} {target} -j {chain}" for hook in hooks for end in ("-d", "-s")]
    return _Script(
        "iptables-restore --wait --noflush",
        ["*mangle", f":{chain} - [0:0]", *rules, *(f"-A {jump}" for jump in jumps), "COMMIT"],
        ["*mangle", *(f"-D {jump}" for jump in jumps), f"-F {chain}", f"-X {chain}", "COMMIT"],
    )


async def _load(device: Device, command: str, lines: list[str]) -> None:
    program, _, arguments = command.partition(" ")
    shell = await Shell.open(device)
    try:
        path = shlex.quote((await shell.run(f"command -v {program}")).output.strip() or program)
        status, output = await shell.run(f"{'sudo -n ' * device.sudo}{path} {arguments}", lines, patience=120)
    finally:
        await shell.close()
    if status:
        raise Refused(f"{program}: {one_line(output)}")
