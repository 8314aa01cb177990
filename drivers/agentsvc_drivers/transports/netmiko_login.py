"""Logging in with netmiko as the inventory says, with host keys checked."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import DeviceError, LoginRefused, Unreachable, Unusable, one_line
from agentsvc_drivers.transports.stream import CONNECT_SECONDS, TcpMeter, reaching, take_up

T = TypeVar("T")
logging.getLogger("paramiko").setLevel(logging.CRITICAL)  # it logs tracebacks of errors that it also raises


def options(device: Device) -> dict[str, Any]:
    return {
        "host": device.host,
        "port": device.login_port,
        "username": device.username,
        "password": device.password.get_secret_value() if device.password else None,
        "secret": device.enable_password.get_secret_value() if device.enable_password else "",
        "use_keys": not device.password or bool(device.ssh_key),
        "key_file": str(device.ssh_key) if device.ssh_key else None,
        "ssh_strict": True,
        "system_host_keys": device.known_hosts is None,
        "alt_host_keys": device.known_hosts is not None,
        "alt_key_file": str(device.known_hosts),
        "conn_timeout": CONNECT_SECONDS,
    }


def connect(device: Device, device_type: str) -> Any:
    from netmiko import ConnectHandler, ReadTimeout  # slow to import

    connection = ConnectHandler(device_type=device_type, **options(device))
    if device_type != "linux":
        try:
            connection.enable()
        except (ValueError, ReadTimeout):
            connection.disconnect()
            raise LoginRefused(f"{device.where} refused the enable_password") from None
    return connection


def meter(connection: Any) -> TcpMeter:
    return take_up(connection.remote_conn.get_transport().sock)


async def call(device: Device, function: Callable[..., T], *arguments: Any) -> T:
    """Run a blocking call in a thread of its own, so that it holds up no other, and explain a failure."""
    thread = ThreadPoolExecutor(1, "netmiko")
    done = asyncio.get_running_loop().run_in_executor(thread, function, *arguments)
    thread.shutdown(wait=False)
    try:
        return await done
    except DeviceError:
        raise
    except Exception as error:  # netmiko, napalm and paramiko have no common base for theirs
        causes = " ".join(f"{type(each).__name__} {each}" for each in (error, error.__context__))
        for sign, cause in (
            ("known_hosts", "has a host key that is not pinned; check it, then use `agentsvc device trust`"),
            ("BadHostKey", "has a host key that differs from the pinned one"),
            ("Incompatible", "offers only old SSH algorithms; use transport ssh with `legacy_ssh: true`"),
            ("Authentication", f"refused the login of {device.username}: wrong user name or password"),
            ("enable mode", "refused the enable_password"),
        ):
            if sign in causes:
                raise (LoginRefused if "refused" in cause else Unusable)(f"{device.where} {cause}") from None
        if isinstance(error.__context__, OSError):
            with reaching(device):
                raise error.__context__ from None
        raise Unreachable(
            f"netmiko lost {device.where}: {one_line(str(error), 120) or type(error).__name__}"
        ) from None
