"""`agentsvc serve`, and the lab that it can run on."""

import os
from contextlib import ExitStack
from pathlib import Path

import click

from agentsvc import state
from agentsvc.cli.common import FILE, given, json_option, load_inventory, option, state_option


@click.command()
@option("--inventory", "path", type=FILE, help="The devices.  [default: inventory.yaml]")
@option("--lab", "in_lab", is_flag=True, help="Manage the built-in lab instead of an inventory.")
@state_option
@option("--host", default="127.0.0.1", show_default=True)
@option("--port", type=click.IntRange(0, 65535), default=8470, show_default=True, help="0 picks a free one.")
@option("--take-over", is_flag=True, help="Replace rules that another agentsvc store put on a device.")
@json_option
def serve(
    path: Path | None, in_lab: bool, folder: Path, host: str, port: int, take_over: bool, as_json: bool
) -> None:
    """Run the service until it is interrupted. Devices keep their rules when it stops.

    \b
    Example:
      agentsvc serve --inventory inventory.yaml
    """
    import json
    import logging

    from agentsvc import server
    from agentsvc_benchmarks.lab import open_lab
    from agentsvc_drivers.driver import Scope

    if in_lab and given("path", environment=False):
        raise click.UsageError("give --inventory or --lab, not both")
    if not (in_lab or path or (path := Path("inventory.yaml")).exists()):
        raise click.UsageError("there is no inventory.yaml here; give --inventory FILE, or --lab")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("agentsvc").setLevel(logging.INFO)
    with ExitStack() as stack:
        inventory = load_inventory(path) if path and not in_lab else None
        listener = stack.enter_context(server.listen(host, port))  # on this host's network, even for the lab
        database = folder / (
            "lab.db" if in_lab else "agentsvc.db"
        )  # lab policies must never reach real devices
        stack.enter_context(state.claimed(database))
        started = {"url": server.url_of(listener), "state": str(folder)}
        lines = [f"agentsvc is listening on {started['url']}, with its state in {folder}"]
        if inventory is None:
            lab = stack.enter_context(open_lab(label=str(folder.resolve())))
            stack.enter_context(lab.entered())
            inventory, started["inventory"] = load_inventory(lab.inventory), str(lab.inventory)
            lines += lab.describe()
        service = server.Server(inventory, database, state.admin_token(folder), Scope())
        for device in service.service.devices.values():
            device.may_take_over = take_over
        service.run(listener, lambda: click.echo(json.dumps(started) if as_json else "\n".join(lines)))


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
