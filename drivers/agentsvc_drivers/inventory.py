"""Reading the inventory file."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from agentsvc_drivers.device import Device, OneOrMore, Settings
from agentsvc_drivers.platforms import PLATFORMS, platform_named
from agentsvc_policies import documents
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.errors import at, invalid, quoted
from agentsvc_policies.schema import Name

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)\}")


class Inventory(Settings):
    protected: Annotated[tuple[str, ...], OneOrMore] = ()
    devices: Annotated[dict[Name, Device], Field(min_length=1)]

    @cached_property
    def digest(self) -> str:
        """Of what decides which rules each device holds."""
        shared = {"platform", "host", "port", "groups", "interfaces", "placement", "capacity", "adopt"}
        devices = {name: device.model_dump(include=shared) for name, device in self.devices.items()}
        return hashlib.sha256(json.dumps([self.protected, devices], sort_keys=True).encode()).hexdigest()[:12]

    def select(self, targets: Sequence[str] | None) -> list[str]:
        """The names of the devices that `targets` name, directly or by group. None selects all."""
        return [
            name
            for name, device in self.devices.items()
            if targets is None or name in targets or any(group in targets for group in device.groups)
        ]

    def check_targets(self, targets: Sequence[str]) -> None:
        for index, target in enumerate(targets):
            if not self.select([target]):
                raise invalid(
                    f"{quoted(target)} is not a device or a group in the inventory", "targets", index
                )


_SCHEMA = TypeAdapter(Inventory)


def read_inventory(path: Path) -> Inventory:
    raw = path.read_bytes()
    with documents.located_in(raw):
        inventory = documents.validate(
            _SCHEMA, _expand(documents.load(raw)), {"folder": path.absolute().parent}
        )
        with at("protected"):
            parse_addresses(inventory.protected)
        endpoints: dict[tuple[str | None, int | None], str] = {}
        for name, device in inventory.devices.items():
            with at("devices", name):
                _check(device)
                if (
                    twin := endpoints.setdefault(
                        (device.host and device.host.lower(), device.login_port), name
                    )
                ) != name:
                    raise invalid(f"this is the same device as {twin}; each would undo the other", "host")
    return inventory


def _expand(data: Any) -> Any:
    """Replace `${NAME}` in every value. `$${NAME}` stands for the text `${NAME}`."""
    if isinstance(data, str):
        return _VARIABLE.sub(_lookup, data)
    if not isinstance(data, dict | list):
        return data
    expanded = {}
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        with at(key):
            expanded[key] = _expand(value)
    return expanded if isinstance(data, dict) else list(expanded.values())


def _lookup(found: re.Match[str]) -> str:
    if found[1]:
        return found[0][1:]
    if found[2] not in os.environ:
        raise ValueError(f"the environment variable {found[2]} is not set")
    return os.environ[found[2]]


def _check(device: Device) -> None:
    with at("platform"):
        platform = platform_named(device.platform)
    if device.transport not in platform.transports:
        choices = ", ".join(platform.transports)
        raise invalid(f"{quoted(device.transport)} is not one of {choices}", "transport")
    if device.transport == "local" and device.host:
        raise invalid(
            "the local transport changes the machine that the service runs on; leave host out", "host"
        )
    if device.transport != "local" and not device.host:
        raise invalid(f"is required with the {device.transport} transport", "host")
    foreign = {key for other in PLATFORMS.values() for key in other.own_settings} - set(platform.own_settings)
    for setting in sorted(foreign):
        if getattr(device, setting) != Device.model_fields[setting].default:
            raise invalid(f"means nothing on {device.platform}", setting)
    platform.check_device(device)
    via = device.probes and device.probes.via
    for path, key in ((("ssh_key",), device.ssh_key), (("probes", "via", "ssh_key"), via and via.ssh_key)):
        if key and not os.access(key, os.R_OK):
            raise invalid(f"cannot read {key}", *path)
