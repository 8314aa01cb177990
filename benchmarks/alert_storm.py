"""How long a block takes while the same token repeats an alert for another address 10,000 times.

Also how long the client takes to start. As root: python benchmarks/alert_storm.py
"""

import http.client
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import count

from agentsvc.client import Client
from agentsvc_benchmarks.lab import DEVICES, Lab
from agentsvc_benchmarks.lab.serving import serving

REPEATS, LOUD = 10_000, "192.0.2.7"
_ALERT = {"status": "firing", "labels": {"source_ip": LOUD}, "fingerprint": "f"}
_EVE = {
    "event_type": "alert",
    "src_ip": LOUD,
    "dest_ip": "10.0.0.1",
    "proto": "TCP",
    "alert": {"severity": 1},
}
_WEBHOOK, _LINE = json.dumps({"status": "firing", "alerts": [_ALERT]}), json.dumps(_EVE) + "\n"
STORMS = {  # the path, the body, the connections, and the requests on each
    "Alertmanager, 1 connection": ("/alerts/alertmanager", _WEBHOOK, 1, REPEATS),
    "Alertmanager, 8 connections": ("/alerts/alertmanager", _WEBHOOK, 8, REPEATS // 8),
    "Suricata, 100 a request": ("/alerts/suricata", _LINE * 100, 1, REPEATS // 100),
}


def repeat(url: str, token: str, path: str, body: str, times: int) -> None:
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    for _ in range(times):
        connection.request("POST", path, body.encode(), {"Authorization": f"Bearer {token}"})
        with connection.getresponse() as response:
            assert response.read() and response.status == 200


def block_ms(client: Client, addresses: Iterator[str]) -> float:
    time.sleep(0.05)
    start = time.perf_counter()
    [outcome] = client.alert([{"address": next(addresses)}])
    assert outcome["status"] == "enforced", outcome
    return (time.perf_counter() - start) * 1000


def summary(times: list[float]) -> str:
    median, p95 = statistics.median(times), sorted(times)[len(times) * 95 // 100]
    return f"{len(times)} times: median {median:.1f} ms, 95% {p95:.1f} ms, slowest {max(times):.1f} ms"


def measure(url: str, admin: Client) -> None:
    token = admin.call("POST", "/tokens", json={"name": "ids", "role": "agent"})["token"]
    client, addresses = Client(url, token, retries=0), (f"240.0.{n >> 7}.{n % 128 * 2}" for n in count())
    print("Quiet:", summary([block_ms(client, addresses) for _ in range(110)][10:]))
    for name, (path, body, connections, times) in STORMS.items():
        job, start = (url, token, path, body, times), time.perf_counter()
        senders = [multiprocessing.Process(target=repeat, args=job) for _ in range(connections)]
        for sender in senders:
            sender.start()
        during = []
        while any(sender.is_alive() for sender in senders):
            during.append(block_ms(client, addresses))
        assert not any(sender.exitcode for sender in senders)
        rate, policy = REPEATS / (time.perf_counter() - start), f"block:ids:{path[8:]}:from:{LOUD}"
        version = admin.get(f"/policies/{policy}")["version"]
        print(f"{name}: {rate:,.0f} alerts/s, version {version}; {summary(during)}")


def main() -> None:
    with Lab(DEVICES[:1]) as lab, lab.entered():
        inventory = json.loads(lab.inventory.read_text())
        del inventory["devices"][DEVICES[0].name]["probes"]
        lab.inventory.write_text(json.dumps(inventory))
        with serving(lab.inventory) as (url, token):
            measure(url, Client(url, token))
            time_command(url, token)
    time_import()


def time_command(url: str, token: str) -> None:
    times = []
    for number in range(1, 12):
        start = time.perf_counter()
        command = [sys.executable, "-m", "agentsvc", "block", f"241.0.0.{2 * number}", "--url", url]
        subprocess.run(command, env=os.environ | {"AGENTSVC_TOKEN": token}, check=True, capture_output=True)
        times.append((time.perf_counter() - start) * 1000)
    print("`agentsvc block`, from start to exit:", summary(times))


def time_import() -> None:
    for module in ("agentsvc.client", "requests"):
        script = f"from time import perf_counter as now; start = now(); import {module}; print(now() - start)"
        times = [float(subprocess.check_output([sys.executable, "-c", script])) * 1000 for _ in range(11)]
        print(f"`import {module}`:", summary(times))


if __name__ == "__main__":
    main()
