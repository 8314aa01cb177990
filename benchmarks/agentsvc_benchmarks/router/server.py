"""Running one router, with all its servers."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

import uvloop

from agentsvc_benchmarks.router import ssh, telnet, web
from agentsvc_benchmarks.router.device import Device
from agentsvc_benchmarks.router.pages import Site
from agentsvc_benchmarks.router.settings import Settings


class Ready(TypedDict):
    host: str
    profile: str
    pid: int
    telnet_port: int | None
    ssh_port: int | None
    http_port: int | None
    https_port: int | None
    ssh_public_key: str


def run(settings: Settings, announce: Callable[[Ready], None], *, until_input_ends: bool = False) -> None:
    """Serve until interrupted or terminated."""
    uvloop.run(_serve(settings, announce, until_input_ends))


async def _serve(settings: Settings, announce: Callable[[Ready], None], until_input_ends: bool) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if until_input_ends:
        threading.Thread(target=_await_end_of_input, args=(loop, stop), daemon=True).start()
    device, key = Device(settings), ssh.host_key(settings)
    await device.start()
    site = Site(device)
    servers = [
        None if settings.telnet_port is None else await telnet.listen(device, settings.telnet_port),
        None if settings.ssh_port is None else await ssh.listen(device, settings.ssh_port, key),
        None if settings.http_port is None else await web.listen(site, settings.http_port),
        None
        if settings.https_port is None
        else await web.listen(site, settings.https_port, web.self_signed(device)),
    ]
    ports = [server.sockets[0].getsockname()[1] if server else None for server in servers]
    meter = asyncio.create_task(device.cpu.run(lambda: device.settings.cpu_interval_seconds))
    announce(
        Ready(
            host=settings.host,
            profile=settings.profile,
            pid=os.getpid(),
            telnet_port=ports[0],
            ssh_port=ports[1],
            http_port=ports[2],
            https_port=ports[3],
            ssh_public_key=" ".join(key.export_public_key().decode().split()[:2]),
        )
    )
    await stop.wait()
    meter.cancel()
    for server in filter(None, servers):
        server.close()
    for connection in list(device.connections):
        connection.abort()
    await asyncio.sleep(0.01)  # for the connections' tasks to see that, and end


def _await_end_of_input(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    while os.read(sys.stdin.fileno(), 4096):
        pass
    with suppress(RuntimeError):  # the loop has already ended
        loop.call_soon_threadsafe(stop.set)
