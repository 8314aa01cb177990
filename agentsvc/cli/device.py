"""Commands that talk to a device directly, with no service running."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agentsvc.cli.common import FILE, BadInput, json_option, load_inventory, option, print_json, together

if TYPE_CHECKING:
    from agentsvc_drivers.device import Device

device_options = together(
    click.argument("name"),
    option("--inventory", "path", type=FILE, default="inventory.yaml", show_default=True),
    json_option,
)


@click.group()
def device() -> None:
    """Check a device, or pin its host key.

    \b
    Example:
      agentsvc device trust fw-1 && agentsvc device check fw-1
    """


@device.command()
@device_options
def check(name: str, path: Path, as_json: bool) -> None:
    """Test the login, the prerequisites and the probes. Changes nothing.

    \b
    Example:
      agentsvc device check fw-1 --inventory inventory.yaml
    """
    import asyncio

    from agentsvc_drivers.checkup import check_device

    findings = asyncio.run(check_device(find_device(path, name)))
    passed = all(finding.ok for finding in findings)
    if as_json:
        print_json({"device": name, "ok": passed, "checks": [finding._asdict() for finding in findings]})
    else:
        for finding in findings:
            click.echo(f"{name}: {'ok' if finding.ok else 'FAILED'}: {finding.check}: {finding.detail}")
    if not passed:
        raise SystemExit(1)


@device.command()
@device_options
@click.option("--fingerprint", help="Pin the key only if it has this SHA256:... fingerprint.")
@click.option("--replace", is_flag=True, help="Replace a different key that is already pinned.")
@click.option("--probe-host", is_flag=True, help="Pin the key of the device's `probes.via` host instead.")
def trust(
    name: str, path: Path, as_json: bool, fingerprint: str | None, replace: bool, probe_host: bool
) -> None:
    """Pin the SSH host key that a device presents now.

    \b
    Example:
      agentsvc device trust fw-1 --fingerprint SHA256:3zQn...
    """
    import asyncio

    from agentsvc_drivers.transports import host_keys

    found = find_device(path, name)
    login = found.probe_host if probe_host else found
    if not (login and login.host):
        raise BadInput(f"{name} has no {'probe host' if probe_host else 'SSH host'} in {path}")
    outcome = asyncio.run(host_keys.trust(login, fingerprint, replace))
    if as_json:
        print_json({"device": name, **outcome._asdict()})
    else:
        state = "now trusted" if outcome.added else "already trusted"
        click.echo(f"{name}: {state}: {outcome.algorithm} {outcome.fingerprint} in {outcome.known_hosts}")


def find_device(path: Path, name: str) -> "Device":
    devices = load_inventory(path).devices
    if name not in devices:
        raise BadInput(f"{path} has no device named {name!r}; it has {', '.join(list(devices)[:10])}")
    return devices[name]
