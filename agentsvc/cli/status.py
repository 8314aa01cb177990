"""`agentsvc status`"""

from pathlib import Path

import click

from agentsvc.cli.common import connect, option, print_json, print_table, service_options


@click.command()
@option("--address", help="Only the policies that name this address.")
@option(
    "--limit", type=click.IntRange(1, 1000), default=50, show_default=True, help="How many policies to list."
)
@service_options
def status(address: str | None, limit: int, url: str, token: str | None, folder: Path, as_json: bool) -> None:
    """Show the devices and the active policies. Exits 1 if a device is in trouble.

    \b
    Example:
      agentsvc status --address 198.51.100.7
    """
    client = connect(url, token, folder)
    devices, page = client.get("/devices")["devices"], client.get("/policies", address=address, limit=limit)
    troubles = [f"{device['name']}: {device['error']}" for device in devices if device["error"]]
    troubles += (
        f"{device['name']} refused the newest version of {name}, and keeps what it had"
        for device in devices
        for name in device["refused"]
    )
    instances = client.get("/instances")["instances"]
    if len({each["inventory"] for each in instances if each["live"]}) > 1:
        troubles.append("the instances' inventories differ; give each the same, and run `agentsvc reload`")
    if as_json:
        print_json({"devices": devices, "instances": instances, **page})
    else:
        if instances:
            print_table(
                ("Instance", "Live", "Inventory", "Drives", "Cannot reach"),
                (
                    (
                        i["name"],
                        "yes" if i["live"] else "no",
                        i["inventory"],
                        _some(i["drives"]),
                        _some(i["cannot_reach"]),
                    )
                    for i in instances
                ),
            )
            click.echo()
        print_table(
            ("Device", "Platform", "Reachable", "Policies", "Entries", "Pending", "CPU %"),
            (
                (d["name"], d["platform"], "yes" if d["reachable"] else "no", *(d[key] for key in _COUNTS))
                for d in devices
            ),
        )
        click.echo("".join(f"{trouble}\n" for trouble in troubles))
        print_table(
            ("Policy", "Version", "Priority", "Owner", "Expires", "Devices"),
            (
                (
                    *(p[key] for key in _FIELDS),
                    p["expires_at"] and f"{p['expires_at'][:19]}Z",
                    _some(p["devices"]),
                )
                for p in page["policies"]
            ),
        )
        if page["next"]:
            click.echo("There are more; see --limit and --address.")
    if troubles:
        raise SystemExit(1)


def _some(names: list[str]) -> str | None:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "") or None


_COUNTS = ("policies", "entries", "pending", "cpu_percent")
_FIELDS = ("name", "version", "priority", "owner")
