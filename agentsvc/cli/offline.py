"""Commands that need no service and no device."""

from typing import IO

import click

from agentsvc.cli.analysis import read_policy, seconds_option
from agentsvc.cli.common import json_option, option, print_json, reading


@click.command("compile")
@click.argument("file", type=click.File("rb"))
@option("--platform", required=True, help="cisco_ios, linux_nftables or linux_iptables.")
@option(
    "--outside", multiple=True, help="An outside interface, for a policy with a direction; may be repeated."
)
@option("--placement", type=click.Choice(["ingress", "egress"]), default="ingress", show_default=True)
@option("--optimize", is_flag=True, help="Remove dead rules and merge the rest, with a proof of equivalence.")
@seconds_option
@json_option
def compile_policy(
    file: IO[bytes],
    platform: str,
    outside: tuple[str, ...],
    placement: str,
    optimize: bool,
    seconds: float,
    as_json: bool,
) -> None:
    """Print the native rules of one policy, with no exemptions or carving.

    The output is for reading and testing: loaded by hand, it can lock you out.

    \b
    Example:
      agentsvc compile policies/examples/ssh-scanners.yaml --platform linux_nftables
    """
    from pydantic import TypeAdapter

    from agentsvc_drivers.device import Device
    from agentsvc_drivers.platforms import platform_named
    from agentsvc_policies import documents
    from agentsvc_policies.errors import at

    settings = {
        "platform": platform,
        "placement": placement,
        "interfaces": {"outside": outside or ["outside"]},
    }
    device = documents.validate(TypeAdapter(Device), settings)
    with at("--platform"):
        target = platform_named(device.platform)
    target.check_device(device)
    raw, _, policy = read_policy(file)
    if optimize or policy.optimize:
        from agentsvc_policies.analysis.optimiser import optimise

        policy = optimise(policy, seconds)
    with reading(file.name), documents.located_in(raw):
        commands = target.compile(policy, device)
    notes = list(policy.notes)
    if policy.direction != "both" and not outside and device.platform.startswith("linux"):
        notes.append("the outside interface is written as `outside`; name the real one with --outside")
    if as_json:
        print_json({"policy": policy.name, "platform": device.platform, "commands": commands, "notes": notes})
        return
    click.echo("\n".join(commands))
    for note in notes:
        click.echo(f"note: {note}", err=True)
