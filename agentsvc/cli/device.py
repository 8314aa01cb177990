"""`agentsvc device`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from agentsvc.cli.common import (
    FILE,
    BadInput,
    connect,
    json_option,
    load_inventory,
    option,
    print_json,
    service_options,
    service_that_manages,
    together,
)

if TYPE_CHECKING:
    from agentsvc_drivers.device import Device

device_options = together(
    click.argument("name"),
    option("--inventory", "path", type=FILE, default="inventory.yaml", show_default=True),
    json_option,
)


@click.group()
def device() -> None:
    """Check a device, pin its key, pause it, or release it.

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
@click.argument("name")
@click.option("--for", "duration", default="1h", show_default=True, help="Seconds, or like 15m or 4h.")
@service_options
def pause(name: str, duration: str, url: str, token: str | None, folder: Path, as_json: bool) -> None:
    """Have the service neither change nor repair a device for a while. It keeps its rules.

    \b
    Example:
      agentsvc device pause edge-1 --for 30m
    """
    report = connect(url, token, folder).act_on(name, "pause", duration=duration)
    print_json(report) if as_json else click.echo(f"{name}: {report['error']}")


@device.command()
@click.argument("name")
@service_options
def resume(name: str, url: str, token: str | None, folder: Path, as_json: bool) -> None:
    """End a pause or a release. The device is made to match the store again.

    \b
    Example:
      agentsvc device resume edge-1
    """
    report = connect(url, token, folder).act_on(name, "resume")
    print_json(report) if as_json else click.echo(
        f"{name}: resumed, with {report['pending']} changes waiting"
    )


@device.command()
@click.argument("name")
@option("--inventory", "path", type=click.Path(path_type=Path), default="inventory.yaml", show_default=True)
@click.option("--bench", is_flag=True, help="Remove instead what a killed benchmark left behind.")
@service_options
def release(
    name: str, path: Path, bench: bool, url: str, token: str | None, folder: Path, as_json: bool
) -> None:
    """Take everything of agentsvc off a device, and bind any adopted list again.

    A running service that manages the device does it, and then leaves the device alone until `device
    resume`. Otherwise this logs in by itself, with the inventory.

    \b
    Example:
      agentsvc device release edge-1
    """
    if service := None if bench else service_that_manages(name, url, token, folder):
        service.act_on(name, "release")
    else:
        import asyncio

        from agentsvc_benchmarks.deploy import SCRATCH_NAME
        from agentsvc_drivers.checkup import release_device
        from agentsvc_drivers.driver import Scope

        asyncio.run(release_device(find_device(path, name), Scope(SCRATCH_NAME) if bench else Scope()))
    if as_json:
        print_json({"device": name, "released": True, "by_service": bool(service)})
    else:
        click.echo(
            f"{name}: released" + ("" if service or bench else "; a service that has it will fill it again")
        )


@click.command()
@service_options
def reload(url: str, token: str | None, folder: Path, as_json: bool) -> None:
    """Have the service read its inventory again. A new device gets the policies that target it.

    \b
    Example:
      agentsvc device trust fw-2 && agentsvc reload
    """
    made = connect(url, token, folder).call("POST", "/inventory/reload")
    lines = [f"{kind}: {', '.join(names)}" for kind, names in made.items() if names]
    print_json(made) if as_json else click.echo("\n".join(lines) or "nothing has changed")


def find_device(path: Path, name: str) -> "Device":
    devices = load_inventory(path).devices
    if name not in devices:
        raise BadInput(f"{path} has no device named {name!r}; it has {', '.join(list(devices)[:10])}")
    return devices[name]
