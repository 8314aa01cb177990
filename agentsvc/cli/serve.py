"""`agentsvc serve`, and the lab that it can run on."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentsvc import state
from agentsvc.cli.common import (
    FILE,
    database_option,
    duration,
    given,
    json_option,
    load_inventory,
    option,
    state_option,
    store_location,
)

if TYPE_CHECKING:
    from agentsvc.store.engines import Location


@click.command()
@option("--inventory", "path", type=FILE, help="The devices.  [default: inventory.yaml]")
@option("--lab", "in_lab", is_flag=True, help="Manage the built-in lab instead of an inventory.")
@state_option
@database_option
@option("--instance", help="This one's name among those that share a database.  [default: HOSTNAME:PORT]")
@option("--host", default="127.0.0.1", show_default=True)
@option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True, help="0 picks a free one.")
@option("--take-over", is_flag=True, help="Replace rules that another agentsvc store put on a device.")
@option("--tls-cert", type=FILE, help="Serve HTTPS with this PEM certificate chain.")
@option("--tls-key", type=FILE, help="Its private key, unless the same file has it.")
@option("--tls-client-ca", type=FILE, help="Also require a client certificate that this authority signed.")
@option("--plain-http", is_flag=True, help="Allow HTTP beyond loopback, as behind a TLS proxy.")
@option("--keep-history", default="30d", show_default=True, help="How long replaced versions are kept.")
@option("--keep-audit", default="90d", show_default=True, help="How long the audit log is kept.")
@option("--log-format", type=click.Choice(["text", "json"]), help="[default: text on a terminal, else json]")
@json_option
def serve(path: Path | None, in_lab: bool, folder: Path, as_json: bool, **options: Any) -> None:
    """Run the service until it is interrupted. Devices keep their rules when it stops.

    On PostgreSQL any number of instances may run. SIGHUP, or `agentsvc reload`, reads the inventory again.

    \b
    Example:
      agentsvc serve --inventory inventory.yaml
    """
    import ipaddress
    import json
    import socket

    from agentsvc import server
    from agentsvc.access.folder import share_with_lab
    from agentsvc.monitoring import set_up_logging
    from agentsvc.retention import Retention
    from agentsvc.service import Settings
    from agentsvc.store.engines import shown
    from agentsvc_benchmarks.lab import open_lab
    from agentsvc_drivers.driver import Scope

    if in_lab and given("path", environment=False):
        raise click.UsageError("give --inventory or --lab, not both")
    database = store_location(options["database"], folder)
    if in_lab and not given("database", environment=False):  # the variable may name the real devices' store
        database = folder / state.LAB_STORE
    if not (in_lab or path or (path := Path("inventory.yaml")).exists()):
        raise click.UsageError("there is no inventory.yaml here; give --inventory FILE, or --lab")
    certificate, key, client_ca = (options[f"tls_{name}"] for name in ("cert", "key", "client_ca"))
    if (key or client_ca) and not certificate:
        raise click.UsageError("--tls-key and --tls-client-ca need --tls-cert")
    tls = certificate and server.tls_context(certificate, key, client_ca)
    retention = Retention(
        *(duration(f"--keep-{kind}", options[f"keep_{kind}"]) for kind in ("history", "audit"))
    )
    set_up_logging(
        as_json=options["log_format"] == "json" or not (options["log_format"] or sys.stderr.isatty())
    )
    with ExitStack() as stack:
        inventory = load_inventory(path) if path and not in_lab else None
        # The socket is on this host's network, even for the lab.
        listener = stack.enter_context(server.listen(options["host"], options["port"]))
        if not (tls or options["plain_http"] or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            raise click.UsageError(
                "tokens would cross the network in clear; give --tls-cert, or --plain-http"
            )
        if isinstance(database, Path):
            stack.enter_context(state.claimed(database))
        started = {"url": server.url_of(listener, "https" if tls else "http"), "state": str(folder)}
        lines = [f"agentsvc is listening on {started['url']}, with its store in {shown(database)}"]
        if inventory is None:
            share_with_lab(folder) if database == folder / state.LAB_STORE else _check_is_for_lab(database)
            lab = stack.enter_context(open_lab(label=str(folder.resolve())))
            stack.enter_context(lab.entered())
            path, inventory = lab.inventory, load_inventory(lab.inventory)
            started["inventory"] = str(path)
            lines += lab.describe()
        name = options["instance"] or f"{socket.gethostname()}:{listener.getsockname()[1]}"
        settings = Settings(path, name, options["take_over"], retention)
        running = server.Server(inventory, database, state.admin_token(folder), Scope(), settings, tls)
        running.run(listener, lambda: click.echo(json.dumps(started) if as_json else "\n".join(lines)))


def _check_is_for_lab(location: "Location") -> None:
    from contextlib import closing

    from agentsvc.store.database import Database
    from agentsvc_benchmarks.lab import DEVICES

    with closing(Database(location)) as database:
        if real := sorted({*database.managed_devices()} - {device.name for device in DEVICES}):
            raise click.UsageError(
                f"{database.name} manages {real[0]}, which the lab's policies must not reach"
            )


@click.group()
def lab() -> None:
    """Work with the lab of a running `agentsvc serve --lab`.

    \b
    Example:
      agentsvc lab exec fw-nft -- nft list ruleset
    """


@lab.command("exec")
@click.argument("node")
@click.argument("command", nargs=-1, required=True)
@state_option
def lab_exec(node: str, command: tuple[str, ...], folder: Path) -> None:
    """Run a command on a lab node: outside, inside, service, or a device.

    With several labs running, --state says which.

    \b
    Example:
      agentsvc lab exec outside -- ping -c 1 198.19.1.2
    """
    from agentsvc_benchmarks.lab.sandbox import Sandbox

    arguments = Sandbox.find(str(folder.resolve()), or_only=not given("folder")).command(node, command)
    os.execvp(arguments[0], arguments)
