"""`agentsvc token`"""

from pathlib import Path
from typing import Any

import click

from agentsvc import state
from agentsvc.cli.common import (
    connect,
    database_option,
    given,
    option,
    print_json,
    print_table,
    service_options,
    store_location,
)


@click.group()
def token() -> None:
    """Make, list and revoke tokens.

    These change the store, whether or not a service is running on it. With --url they
    ask that service instead, as an admin.

    \b
    Example:
      agentsvc token create ids-1 --role agent
    """


@token.command()
@click.argument("name")
@option("--role", type=click.Choice(["viewer", "agent", "operator", "admin"]), required=True)
@click.option(
    "--target", "targets", multiple=True, help="Confine an agent to a device or group; may be repeated."
)
@click.option(
    "--delegate", "destinations", multiple=True, help="A destination that it may block with no source."
)
@click.option("--default-ttl", help="For its blocks that have none.  [default: 1h]")
@click.option("--max-ttl", help="A longer block is refused.  [default: 24h]")
@click.option("--max-entries", type=int, help="How many it may hold in all.  [default: 10000]")
@click.option(
    "--ipv4-space", type=int, metavar="LENGTH", help="As many addresses as this prefix.  [default: 12]"
)
@click.option("--ipv6-space", type=int, metavar="LENGTH", help="The same for IPv6.  [default: 36]")
@click.option("--rate", type=float, help="Requests a second.  [default: 200]")
@database_option
@service_options
def create(
    name: str,
    role: str,
    url: str,
    token: str | None,
    folder: Path,
    database: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Print a new token. It works at once, and cannot be shown again.

    \b
    Example:
      agentsvc token create ids-1 --role agent --target edge --max-ttl 4h
    """
    limits = {key: value for key, value in limits.items() if value not in (None, ())}
    new = {"name": name, "role": role} | ({"limits": limits} if limits else {})
    if _is_remote():
        made = connect(url, token, folder).call("POST", "/tokens", json=new)
    else:
        from pydantic import TypeAdapter

        from agentsvc.access import folder as local
        from agentsvc.access.tokens import NewToken
        from agentsvc_policies.documents import validate

        if not database and not any((folder / name).exists() for name in (state.STORE, state.LAB_STORE)):
            click.echo(
                f"note: no service has run in {folder}; the token will work for one that does", err=True
            )
        secret, stored = local.create(store_location(database, folder), validate(TypeAdapter(NewToken), new))
        made = stored.report().model_dump(mode="json") | {"token": secret}
    print_json(made) if as_json else click.echo(made["token"])


@token.command("list")
@database_option
@service_options
def list_tokens(url: str, token: str | None, folder: Path, database: str | None, as_json: bool) -> None:
    """Show each token's name, role and limits.

    \b
    Example:
      agentsvc token list --state /var/lib/agentsvc
    """
    if _is_remote():
        found = connect(url, token, folder).get("/tokens")["tokens"]
    else:
        from agentsvc.access import folder as local

        found = [
            each.report().model_dump(mode="json") for each in local.listed(store_location(database, folder))
        ]
    if as_json:
        print_json({"tokens": found})
        return
    print_table(
        ("Token", "Role", "Made", "Revoked", "Limits"),
        (
            (t["name"], t["role"], t["created_at"][:10], t["revoked_at"] and t["revoked_at"][:10], _limits(t))
            for t in found
        ),
    )


@token.command()
@click.argument("name")
@click.option("--withdraw", is_flag=True, help="Take every policy that it owns off the devices.")
@database_option
@service_options
def revoke(
    name: str, withdraw: bool, url: str, token: str | None, folder: Path, database: str | None, as_json: bool
) -> None:
    """End a token. Its policies stay until they expire, unless --withdraw is given.

    \b
    Example:
      agentsvc token revoke ids-1 --withdraw
    """
    if running := _is_remote():
        connect(url, token, folder).revoke(name, withdraw)
    else:
        from agentsvc.access import folder as local

        running = local.revoke(store_location(database, folder), name, withdraw)
    if as_json:
        print_json({"name": name, "revoked": True, "withdrawn": withdraw and running})
    else:
        when = "are withdrawn" if running else "will be withdrawn when the service starts"
        click.echo(f"{name}: revoked; its policies {when if withdraw else 'stay'}")


def _is_remote() -> bool:
    return given("url", environment=False) or (given("url") and not (given("folder") or given("database")))


def _limits(token: dict[str, Any]) -> str | None:
    shown = {
        key: ",".join(value) if isinstance(value, list) else f"{value:.10g}"
        for key, value in (token["limits"] or {}).items()
        if value not in (None, [])
    }
    return " ".join(f"{key}={value}" for key, value in shown.items()) or None
