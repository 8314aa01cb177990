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
    """Check a device, pin its key, or release it.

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
    """Pin the SSH host key, or the HTTPS certificate, that a device presents now.

    \b
    Example:
      agentsvc device trust fw-1 --fingerprint SHA256:3zQn...
    """
    import asyncio

    from agentsvc_drivers import transports

    found = find_device(path, name)
    login = found.probe_host if probe_host else found
    if not (login and login.host) or (login is found and found.transport in ("telnet", "http")):
        raise BadInput(f"{name} has no probe host" if probe_host else f"{found.transport} has no key to pin")
    kind, digest, file, new_text, _ = asyncio.run(transports.trust(login, fingerprint, replace))
    if as_json:
        print_json(
            {"device": name, "kind": kind, "fingerprint": digest, "file": str(file), "added": bool(new_text)}
        )
    else:
        click.echo(f"{name}: {'now' if new_text else 'already'} trusted: {kind} {digest} in {file}")


@device.command()
@device_options
@click.option("--bench", is_flag=True, help="Remove instead what a killed `bench-deploy` left behind.")
def release(name: str, path: Path, as_json: bool, bench: bool) -> None:
    """Take everything of agentsvc off a device, and bind any adopted list again.

    First take the device out of a running service's inventory, or that will put its rules back.

    \b
    Example:
      agentsvc device release edge-1
    """
    import asyncio

    from agentsvc_benchmarks.deploy import SCRATCH_NAME
    from agentsvc_drivers.checkup import release_device
    from agentsvc_drivers.driver import Scope

    asyncio.run(release_device(find_device(path, name), Scope(SCRATCH_NAME) if bench else Scope()))
    if as_json:
        print_json({"device": name, "released": True})
    else:
        click.echo(f"{name}: released")


def find_device(path: Path, name: str) -> "Device":
    devices = load_inventory(path).devices
    if name not in devices:
        raise BadInput(f"{path} has no device named {name!r}; it has {', '.join(list(devices)[:10])}")
    return devices[name]
