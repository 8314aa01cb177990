"""Continuous traffic through a lab device, counted exactly at both ends."""

import json
import select
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.wire import Packet, build

_LONGEST_SECONDS = 1800


@contextmanager
def flowing(site, packets):
    """Send the packets in turn, without pause. Afterwards the dict has `sent` and `arrived`, for each."""
    counts, wire = {}, site.wire
    rules = "".join(f"th sport {50_000 + n} counter drop\n" for n in range(len(packets)))
    table = f"table inet tally {{\nchain c {{\ntype filter hook prerouting priority -500\n{rules}}}\n}}"
    site.run(f"nft -f - <<END\n{table}\nEND", "inside")
    job = json.dumps([wire.port, wire.gateways["outside"].hex(), packets])
    with site.lab.entered("outside"):
        command = [sys.executable, "-m", "tests.traffic", job]
        sender = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    try:
        sender.stdout.readline()
        yield counts
    finally:
        counts["sent"] = int(sender.communicate()[0])
        listed = json.loads(site.run("nft -j list table inet tally; nft delete table inet tally", "inside"))
        counts["arrived"] = [
            item["rule"]["expr"][-2]["counter"]["packets"] for item in listed["nftables"] if "rule" in item
        ]


def _send(port, gateway, packets):
    frames = [
        build(Packet(*fields)._replace(source_port=50_000 + n), b"") for n, fields in enumerate(packets)
    ]
    frames = [(data, (port, kind, 0, 0, bytes.fromhex(gateway))) for kind, data in frames] * 20
    sent, deadline = 0, time.monotonic() + _LONGEST_SECONDS
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0) as out:
        print(flush=True)
        while not select.select([sys.stdin], [], [], 0)[0] and time.monotonic() < deadline:
            for frame in frames:
                out.sendto(*frame)
            sent += 20
    print(sent)


if __name__ == "__main__":
    _send(*json.loads(sys.argv[1]))
