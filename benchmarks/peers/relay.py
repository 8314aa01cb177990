"""Delays connections to a lab device, since not every kernel has netem.

python -m peers.relay LISTEN_ADDRESS DEVICE_ADDRESS PORT ROUND_TRIP_SECONDS
"""

import asyncio
import sys
from contextlib import suppress


async def _carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    """Each piece is held for `delay` from its own arrival, so the link keeps its bandwidth."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            loop.call_later(delay, _deliver, writer, data)
    await asyncio.sleep(delay)
    writer.close()


def _deliver(writer: asyncio.StreamWriter, data: bytes) -> None:
    if not writer.is_closing():
        writer.write(data)


async def serve(address: str, device: str, port: int, round_trip: float) -> None:
    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(round_trip)  # TCP's own handshake
        far_reader, far_writer = await asyncio.open_connection(device, port)
        await asyncio.gather(
            _carry(reader, far_writer, round_trip / 2), _carry(far_reader, writer, round_trip / 2)
        )

    server = await asyncio.start_server(relay, address, port)
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])))
