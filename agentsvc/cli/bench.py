"""`agentsvc bench-deploy`"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from agentsvc.cli.bench_table import print_results
from agentsvc.cli.common import (
    FILE,
    BadInput,
    given,
    load_inventory,
    option,
    print_json,
    service_options,
    service_that_manages,
)
from agentsvc.cli.device import find_device
from agentsvc_policies.errors import at
from agentsvc_policies.units import parse_bit_rate

if TYPE_CHECKING:
    from agentsvc.client import Client
    from agentsvc_drivers.device import Device

_USUAL = {"cisco_ios": ["telnet", "ssh", "http"]}
_LAB_CPU = (
    "On Linux, CPU covers this whole machine, the agent included. On the emulated router it covers the"
    " emulator's process, and no figure says anything about a real router's speed."
)


class _Target(NamedTuple):
    name: str
    device: "Device"
    emulated: bool = False
    place: Callable[[], AbstractContextManager[None]] = nullcontext  # where its agents must run


@click.command("bench-deploy")
@option("--rules", type=click.IntRange(1, 199_999), default=1000, show_default=True)
@option("--platform", help="Only this platform of the lab.")
@option(
    "--transport",
    help="Only this transport of the lab, or `all`.  [default: ssh, and telnet and http on the router]",
)
@option("--link", help="Shape the lab's links to this rate, like 10M or 100M.  [default: unshaped]")
@option("--baselines", is_flag=True, help="Also time stock netmiko, and the two published agents.")
@option(
    "--rounds",
    type=click.IntRange(1, 100),
    help="The median is reported.  [default: 9; 3 above 10,000 rules]",
)
@option("--seed", type=int, default=1, show_default=True, help="Chooses the hosts.")
@option("--inventory", "path", type=FILE, help="With --device: run on your own device, not on the lab.")
@option("--device", "name", help="A device in the inventory.")
@option("--bind", is_flag=True, help="On your own device, let packets meet the list. The lab always does.")
@service_options
def bench_deploy(rules: int, path: Path | None, name: str | None, as_json: bool, **options: Any) -> None:
    """Time the deployment of N deny rules, with bytes, CPU and probes.

    Your own device is left as it was found. Exits 1 unless every row is verified by read-back.

    \b
    Example:
      agentsvc bench-deploy --rules 1000 --link 10M --baselines
    """
    import asyncio
    from dataclasses import asdict

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from agentsvc_benchmarks import agents, deploy, router_baselines

    hosts = deploy.random_hosts(rules, options["seed"])
    rounds = options["rounds"] or (9 if rules <= 10_000 else 3)
    bound, rows, remarks = options["bind"] or not name, list[dict[str, Any]](), list[str]()
    console, columns = Console(stderr=True), (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    bar = Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    )

    def run(agent: agents.Agent, target: _Target) -> None:
        bar.update(
            task, description=f"{agent.name} on {target.device.platform} over {target.device.transport}"
        )
        row = asyncio.run(deploy.measure(agent, target.device, hosts, partial(bar.advance, task)))
        rows.append(asdict(row) | {"emulated": target.emulated})

    with bar, ExitStack() as stack:
        task = bar.add_task("setting up", total=None)
        targets = [_own_device(path, name, options)] if name else stack.enter_context(_lab(options, remarks))
        others = [
            agents.baseline(target.device, bound) if options["baselines"] else None for target in targets
        ]
        bar.update(task, total=rounds * len(targets) + sum(map(bool, others)))
        for target, other in zip(targets, others, strict=True):
            with target.place():
                running = (
                    service_that_manages(name, options["url"], options["token"], options["folder"])
                    if name and bound
                    else None
                )
                own = _own_service(target.name, target.device, bound, options["folder"])
                with nullcontext(running) if running else own as client:
                    run(agents.Agentsvc(client, target.name, rounds, shared=bool(running)), target)
                if other:
                    run(other, target)
    if not bound:
        remarks.append("The list was loaded but not bound, so the probes did not meet it; see --bind.")
    published = router_baselines.PUBLISHED if options["baselines"] else []
    if as_json:
        print_json({"results": rows, "published": published, "remarks": remarks})
    else:
        print_results(rows, published, router_baselines.PUBLISHED_SETUP, remarks)
    if not all(row["verified"] for row in rows):
        raise SystemExit(1)


def _own_device(path: Path | None, name: str, options: dict[str, Any]) -> _Target:
    if not path:
        raise click.UsageError("--device needs --inventory")
    for lab_only in ("platform", "transport", "link"):
        if options[lab_only]:
            raise click.UsageError(f"--{lab_only} is for the lab, and cannot go with --device")
    device = find_device(path, name)
    if device.transport == "napalm":
        raise BadInput(
            "napalm saves every change, and a benchmark must not; give the device another transport"
        )
    return _Target(name, device.model_copy(update={"save": False}))


@contextmanager
def _lab(options: dict[str, Any], remarks: list[str]) -> Iterator[list[_Target]]:
    from agentsvc_benchmarks.lab import DEVICES, open_lab
    from agentsvc_drivers.device import Device
    from agentsvc_drivers.platforms import PLATFORMS, platform_named

    if given("path", environment=False):
        raise click.UsageError("--inventory needs --device")
    with at("--link"):
        bits = parse_bit_rate(options["link"]) if options["link"] else None
        if bits is not None and not 10**6 <= bits <= 10**10:
            raise ValueError("must be from 1M to 10G")
    with at("--platform"):
        chosen = (
            {options["platform"]: platform_named(options["platform"])} if options["platform"] else PLATFORMS
        )
    asked = options["transport"]
    transports = {
        name: [each for each in platform.transports if asked in (each, "all")]
        if asked
        else _USUAL.get(name, ["ssh"])
        for name, platform in chosen.items()
    }
    devices = list(
        {device.platform: device for device in DEVICES if transports.get(device.platform)}.values()
    )
    if not devices:
        raise BadInput(f"--transport: {asked!r} is not a transport of {' or '.join(chosen)}")
    with open_lab(devices, bits) as lab:
        inventory = load_inventory(lab.inventory).devices
        remarks.append(f"Of the lab, {lab.shortfall}." if lab.shortfall else _LAB_CPU)
        yield [
            _Target(
                device.name,
                Device.model_validate(dict(inventory[device.name]) | lab.changes_for(device, transport)),
                bool(device.profile),
                partial(lab.entered, device.name if transport == "local" else "service"),
            )
            for device in lab.devices
            for transport in transports[device.platform]
        ]


@contextmanager
def _own_service(name: str, device: "Device", bound: bool, folder: Path) -> Iterator["Client"]:
    """A service of the benchmark's own, with its store on the disk that a real one would use."""
    import secrets

    from agentsvc import state
    from agentsvc.client import Client
    from agentsvc.server import Server
    from agentsvc_benchmarks.deploy import SCRATCH_NAME, scratch_list
    from agentsvc_drivers.driver import Scope
    from agentsvc_drivers.inventory import Inventory

    scope, token = Scope(SCRATCH_NAME, bound), secrets.token_urlsafe()
    with scratch_list(device, scope), state.scratch_database(folder) as database:
        server = Server(
            Inventory(devices={name: device.model_copy(update={"probes": None})}), database, token, scope
        )
        with server.in_background() as url:
            yield Client(url, token)
