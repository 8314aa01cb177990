"""`agentsvc bench-deploy`"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentsvc.cli.common import (
    FILE,
    BadInput,
    before_and_after,
    connect,
    given,
    load_inventory,
    option,
    print_json,
    print_table,
    service_options,
)
from agentsvc.cli.device import find_device
from agentsvc.errors import ServiceError
from agentsvc_policies.errors import at
from agentsvc_policies.units import parse_bit_rate

if TYPE_CHECKING:
    from agentsvc.client import Client
    from agentsvc_drivers.device import Device


@click.command("bench-deploy")
@option("--rules", type=click.IntRange(1, 199_999), default=1000, show_default=True)
@option("--platform", help="Only this platform of the lab.")
@option("--transport", help="Only this transport of the lab.")
@option("--link", help="Shape the lab's links to this rate, like 10M or 100M.  [default: unshaped]")
@option("--baselines", is_flag=True, help="Also time stock netmiko on the same rules.")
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
    from dataclasses import asdict
    from functools import partial

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from agentsvc_benchmarks import deploy
    from agentsvc_benchmarks.agents import Agent, Agentsvc
    from agentsvc_benchmarks.netmiko_agent import Netmiko

    hosts, rounds = (
        deploy.random_hosts(rules, options["seed"]),
        options["rounds"] or (9 if rules <= 10_000 else 3),
    )
    bound, rows = options["bind"] or not name, []
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with ExitStack() as stack:
        progress = stack.enter_context(
            Progress(
                *columns,
                console=console,
                transient=True,
                disable=not console.is_terminal,
                refresh_per_second=2,
            )
        )
        task = progress.add_task("setting up", total=None)
        devices = _own_device(path, name, options) if name else stack.enter_context(_lab(options))
        baselines = {
            key: options["baselines"] and device.transport != "local" for key, device in devices.items()
        }
        progress.update(task, total=rounds * len(devices) + sum(baselines.values()))
        for key, device in devices.items():
            running = _service_that_manages(key, options) if name and bound else None
            with ExitStack() as own:
                client = running or own.enter_context(_own_service(key, device, bound, options["folder"]))
                agents: list[Agent] = [Agentsvc(client, key, rounds, shared=bool(running))]
                for agent in agents + ([Netmiko(device, bound)] if baselines[key] else []):
                    progress.update(task, description=f"{agent.name} on {device.platform}")
                    probe = partial(client.probe, key) if device.probes else None
                    rows.append(
                        asdict(deploy.measure(agent, device, hosts, probe, partial(progress.advance, task)))
                    )
    if as_json:
        print_json({"results": rows})
    else:
        _print_rows(rows, in_lab=not name, bound=bound)
    if not all(row["verified"] for row in rows):
        raise SystemExit(1)


def _own_device(path: Path | None, name: str, options: dict[str, Any]) -> dict[str, "Device"]:
    if not path:
        raise click.UsageError("--device needs --inventory")
    for lab_only in ("platform", "transport", "link"):
        if options[lab_only]:
            raise click.UsageError(f"--{lab_only} is for the lab, and cannot go with --device")
    return {name: find_device(path, name)}


@contextmanager
def _lab(options: dict[str, Any]) -> Iterator[dict[str, "Device"]]:
    from agentsvc_benchmarks.lab import DEVICES, Lab

    if given("path", environment=False):
        raise click.UsageError("--inventory needs --device")
    with at("--link"):
        bits = parse_bit_rate(options["link"]) if options["link"] else None
        if bits is not None and not 10**6 <= bits <= 10**10:
            raise ValueError("must be from 1M to 10G")
    chosen = [
        d
        for d in DEVICES
        if options["platform"] in (None, d.platform) and options["transport"] in (None, "ssh")
    ]
    if not chosen:
        raise BadInput(f"the lab has {' and '.join(d.platform for d in DEVICES)}, over ssh")
    with Lab(chosen, bits) as lab, lab.entered():
        yield load_inventory(lab.inventory).devices


def _service_that_manages(name: str, options: dict[str, Any]) -> "Client | None":
    with suppress(ServiceError):
        client = connect(options["url"], options["token"], options["folder"])
        if any(device["name"] == name for device in client.get("/devices")["devices"]):
            return client
    return None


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
        server = Server(Inventory(devices={name: device}), database, token, scope)
        with server.in_background() as url:
            yield Client(url, token)


def _print_rows(rows: list[dict[str, Any]], in_lab: bool, bound: bool) -> None:
    def shown(value: Any, form: str) -> str | None:
        return None if value is None else format(value, form)

    def figures(row: dict[str, Any]) -> dict[str, str | None]:
        cpu = row["cpu_percent"] or {}
        return {
            "Platform": row["platform"],
            "Transport": row["transport"],
            "Agent": row["agent"],
            "Rules": f"{row['rules']:,}",
            "Seconds": shown(row["seconds"], ",.3f"),
            "Bytes\nsent": shown(row["bytes_sent"], ","),
            "Bytes\nin all": shown(row["bytes_total"], ","),
            "Mean\npacket": shown(row["mean_packet_bytes"], ",.0f"),
            "CPU %\nidle > busy": " > ".join(shown(cpu.get(k), ".0f") or "-" for k in ("before", "mean")),
            "Latency ms\nbefore > after": before_and_after(row["probes"], "latency_ms", ".3f"),
            "Mbit/s\nbefore > after": before_and_after(row["probes"], "throughput_mbps", ",.0f"),
            "Read\nback": "yes" if row["verified"] else "NO",
        }

    table = [figures(row) for row in rows]
    headers = list(table[0])
    for columns in (headers[:8], headers[:3] + headers[8:]):  # two tables fit a terminal of 100 columns
        print_table(columns, ([row[header] for header in columns] for row in table))
        click.echo()
    for row in rows:
        reasons = {"failed": row["error"]} if row["error"] else dict(row["not_measured"])
        for when, reading in (row["probes"] or {}).items():
            reasons |= {f"{figure} {when}": reason for figure, reason in reading["not_measured"].items()}
        for what, reason in reasons.items():
            click.echo(f"{row['agent']} on {row['platform']}: {what}: {reason}")
    if in_lab:
        click.echo(
            "The lab's nodes share this machine's kernel, so CPU covers the agent as well as the device."
        )
    if not bound:
        click.echo("The list was loaded but not bound, so the probes did not meet it; see --bind.")
