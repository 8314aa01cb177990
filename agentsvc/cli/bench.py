"""`agentsvc bench-deploy`"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from agentsvc.cli import bench_common
from agentsvc.cli.bench_table import print_results
from agentsvc.cli.common import (
    FILE,
    BadInput,
    given,
    load_inventory,
    option,
    print_json,
    service_options,
)
from agentsvc_policies.errors import at

if TYPE_CHECKING:
    from agentsvc_benchmarks.results import Row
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
@option("--out", type=bench_common.FOLDER, help="Also time 1, 10, 100... rules, and write a report here.")
@service_options
def bench_deploy(rules: int, path: Path | None, name: str | None, as_json: bool, **options: Any) -> None:
    """Time the deployment of N deny rules, with bytes, CPU and probes.

    Your own device is left as it was found, and its times seed the forecast in the state folder.
    Exits 1 unless every row is verified by read-back.

    \b
    Example:
      agentsvc bench-deploy --rules 1000 --link 10M --baselines
    """
    import asyncio
    from dataclasses import asdict

    from agentsvc_benchmarks import agents, deploy, router_baselines
    from agentsvc_benchmarks.report import deployment, files

    if out := options["out"]:
        bench_common.need_extra()
        out.mkdir(parents=True, exist_ok=True)
    hosts, sizes = (
        deploy.random_hosts(rules, options["seed"]),
        deployment.sizes_up_to(rules) if out else [rules],
    )
    rounds = options["rounds"] or (9 if rules <= 10_000 else 3)
    bound, measured, remarks = options["bind"] or not name, list["Row"](), list[str]()
    bar, setup = bench_common.Bar(), {"Rules": f"up to {rules:,}, each denying one IPv4 host, then a permit"}
    setup |= {"Links": options["link"] or "not shaped", "Rounds": f"{rounds}, with no background traffic"}

    def run(agent: agents.Agent, target: _Target) -> None:
        bar.show(f"{agent.name} on {target.device.platform} over {target.device.transport}")
        for size in sizes:
            device = target.device if size == rules else target.device.model_copy(update={"probes": None})
            measured.append(asyncio.run(deploy.measure(agent, device, hosts[:size], partial(bar.advance, 1))))
            measured[-1].emulated = target.emulated

    def write_report() -> None:
        if out and measured:
            files.write_all(deployment.build(measured, setup, remarks, complete), out)
            click.echo(f"The report is {out / 'report.html'}", err=True)

    complete = False
    with bench_common.interruptible(), bar, ExitStack() as stack:
        stack.callback(write_report)
        targets = [_own_device(path, name, options)] if name else stack.enter_context(_lab(options, remarks))
        others = [
            agents.baseline(target.device, bound) if options["baselines"] else None for target in targets
        ]
        bar.begin(len(sizes) * (rounds * len(targets) + sum(map(bool, others))))
        for target, other in zip(targets, others, strict=True):
            with target.place():
                if out:
                    setup[target.name + " (emulated)" * target.emulated] = deploy.software_of(target.device)
                running = bench_common.running_service(name, options) if name and bound else None
                own = bench_common.own_service(
                    target.name, target.device, bound, options["folder"], bool(name)
                )
                with nullcontext(running) if running else own as client:
                    run(agents.Agentsvc(client, target.name, rounds, shared=bool(running)), target)
                if other:
                    run(other, target)
        if not bound:
            remarks.append("The list was loaded but not bound, so the probes did not meet it; see --bind.")
        complete = True
    rows = [asdict(row) for row in measured if row.rules == rules]
    published = router_baselines.PUBLISHED if options["baselines"] else []
    if as_json:
        print_json({"results": rows, "published": published, "remarks": remarks})
    else:
        print_results(rows, published, router_baselines.PUBLISHED_SETUP, remarks)
    if not (complete and all(row.verified for row in measured)):
        raise SystemExit(1)


def _own_device(path: Path | None, name: str, options: dict[str, Any]) -> _Target:
    for lab_only in ("platform", "transport", "link"):
        if options[lab_only]:
            raise click.UsageError(f"--{lab_only} is for the lab, and cannot go with --device")
    return _Target(name, bench_common.own_device(path, name))


@contextmanager
def _lab(options: dict[str, Any], remarks: list[str]) -> Iterator[list[_Target]]:
    from agentsvc_benchmarks.lab import DEVICES, open_lab
    from agentsvc_drivers.device import Device
    from agentsvc_drivers.platforms import PLATFORMS, platform_named

    if given("path", environment=False):
        raise click.UsageError("--inventory needs --device")
    bits = bench_common.link_bits(options["link"])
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
