"""`agentsvc lab router`."""

import json
from typing import TYPE_CHECKING, Any

import click

from agentsvc.cli.common import BadInput, json_option, option

if TYPE_CHECKING:
    from agentsvc_benchmarks.router.server import Ready

_PORT = click.IntRange(0, 65535)


@click.command()
@option("--host", default="127.0.0.1", show_default=True)
@option("--telnet-port", type=_PORT, default=0, help="0, the default, picks a free one.")
@option("--ssh-port", type=_PORT, default=0, help="0, the default, picks a free one.")
@option("--http-port", type=_PORT, default=0, help="0, the default, picks a free one.")
@option("--https-port", type=_PORT, help="Also serve HTTPS, with a self-signed certificate.")
@option(
    "--cert-file", type=click.Path(dir_okay=False), help="Write that certificate here, for clients to pin."
)
@option(
    "--host-key", type=click.Path(exists=True, dir_okay=False), help="SSH host key.  [default: a fresh one]"
)
@option(
    "--line-cost-ms", type=click.FloatRange(0, 60_000), default=0, help="Delay for each configuration line."
)
@option("--profile", type=click.Choice(["ios15", "iosxe17"]), default="ios15", show_default=True)
@json_option
def router(as_json: bool, **settings: Any) -> None:
    """Run an emulated Cisco router until interrupted. It filters no packets.

    Log in as lab with the password lab; the enable secret is lab too.
    Its interfaces are GigabitEthernet0/0 and GigabitEthernet0/1.

    \b
    Example:
      agentsvc lab router --telnet-port 2323 --ssh-port 2222 --http-port 8080
    """
    from agentsvc_benchmarks.router import Settings, StartError
    from agentsvc_benchmarks.router.server import run

    if settings["cert_file"] and settings["https_port"] is None:
        raise click.UsageError("--cert-file needs --https-port")
    try:
        run(
            Settings(**settings), lambda ready: click.echo(json.dumps(ready) if as_json else _describe(ready))
        )
    except (StartError, ValueError) as error:
        raise BadInput(" ".join(str(error).split())) from None


def _describe(ready: "Ready") -> str:
    ports = {
        "Telnet": ready["telnet_port"],
        "SSH": ready["ssh_port"],
        "HTTP": ready["http_port"],
        "HTTPS": ready["https_port"],
    }
    listening = ", ".join(f"{name} {port}" for name, port in ports.items() if port)
    return f"An emulated {ready['profile']} router is listening on {ready['host']}: {listening}"
