"""Our own connection as a device sees it, where the transport does not say."""

import asyncio
import socket
from collections.abc import Sequence

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import Unusable
from agentsvc_drivers.transports.stream import reaching
from agentsvc_policies.composition import Connection


async def route_to(device: Device) -> tuple[str, str]:
    """Our address towards the device, and the device's."""
    with reaching(device):
        [(family, *_, address), *_] = await asyncio.get_running_loop().getaddrinfo(
            device.host, device.login_port
        )
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # picks a route, and sends nothing
            return device.service_address or probe.getsockname()[0].partition("%")[0], str(address[0])


async def own_connection(
    device: Device, listed: Sequence[tuple[str, int, str]], earlier: Connection | None = None
) -> Connection:
    """`listed` has the local address, local port and peer of the device's open connections.

    Behind NAT we are not listed under our own address, and must be the only peer on the port.
    """
    own, address = await route_to(device)
    rows = [row for row in listed if row[1] in (device.login_port, device.usual_port)]
    peers = {peer for _, _, peer in rows}
    if peers and own not in peers and not device.service_address:
        candidates = peers & set(earlier.clients if earlier else ()) or peers
        if len(candidates) > 1:
            raise Unusable(
                f"{device.where} sees us through NAT, as one of {', '.join(sorted(peers))};"
                " set service_address"
            )
        [own] = candidates
    seen = [(local, port) for local, port, peer in rows if peer == own]
    server, port = min(
        seen, key=lambda end: (end[1] != device.login_port, end), default=(address, device.login_port)
    )
    return Connection((own,), (server,), port)
