"""Latency and throughput through a device, from the service's host or from a probe host."""

import asyncio
import json
import re
import shlex
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from agentsvc_drivers.device import Device, Probes
from agentsvc_drivers.errors import NOT_ASKED, DeviceError, one_line
from agentsvc_drivers.shell import Shell

_SAMPLES = 7
_PATIENCE_SECONDS = 2
# bash can open a TCP connection and read a microsecond clock without starting a process in between.
_HANDSHAKES = (
    f"for _ in {{1..{_SAMPLES}}}; do a=$EPOCHREALTIME; exec 3<>/dev/tcp/$0/$1 || exit; "
    "b=$EPOCHREALTIME; exec 3>&-; echo took $a $b; done"
)


class ProbeFailed(DeviceError):
    pass


@dataclass
class Reading:
    """A figure that is None was not measured, and `not_measured` says why."""

    latency_ms: float | None = None
    throughput_mbps: float | None = None
    not_measured: dict[str, str] = field(default_factory=dict)


class Prober:
    """Probes that share a source or a target would disturb each other, so they take turns."""

    def __init__(self) -> None:
        self._sources: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._targets: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def measure(self, device: Device) -> Reading:
        assert device.probes
        probes, reading = device.probes, Reading()
        async with self._sources[probes.via.host if probes.via else None], self._targets[probes.target]:
            for figure, wanted, probe in (
                ("latency_ms", probes.latency, _latency),
                ("throughput_mbps", probes.throughput, _throughput),
            ):
                try:
                    if not wanted:
                        raise ProbeFailed(NOT_ASKED)
                    shell = await Shell.open(device.probe_host)
                    try:
                        setattr(reading, figure, await probe(shell, probes))
                    finally:
                        await shell.close()
                except DeviceError as error:
                    reading.not_measured[figure] = str(error)
        return reading


async def probe_ends(device: Device) -> list[str]:
    """The addresses between which the probes run, as far as the probe host can tell."""
    assert device.probes
    address = f"$(getent ahosts {shlex.quote(device.probes.target)} | {{ read -r a _; echo $a; }})"
    try:
        shell = await Shell.open(device.probe_host)
        try:
            _, route = await shell.run(f"ip -oneline route get {address}")
        finally:
            await shell.close()
    except DeviceError:
        return []
    return re.findall(r"(?:^|^local | src )([\da-f]*[.:][\da-f.:]+) ", route)


async def _latency(shell: Shell, probes: Probes) -> float:
    """The median of a few TCP handshakes, or of a few pings."""
    target, port = shlex.quote(probes.target), probes.latency and probes.latency.port
    if port:
        command = f"timeout {_PATIENCE_SECONDS + 1} bash -c {shlex.quote(_HANDSHAKES)} {target} {port}"
        status, output = await shell.run(command)
        times = [1000 * (float(b) - float(a)) for a, b in re.findall(r"took ([\d.]+) ([\d.]+)", output)]
    else:
        status, output = await shell.run(f"ping -n -c {_SAMPLES} -i 0.01 -W {_PATIENCE_SECONDS} {target}")
        times = [float(value) for value in re.findall(r"time=([\d.]+) ms", output)]
    if not times:
        cause = "no answer" if status == 124 or "100% packet loss" in output else output.splitlines()[:1]
        raise ProbeFailed(
            f"{probes.target}{f' port {port}' if port else ''}: {one_line(''.join(cause), 120)}"
        )
    return round(statistics.median(times), 3)


async def _throughput(shell: Shell, probes: Probes) -> float:
    """What the iperf3 server received from one TCP stream."""
    assert probes.throughput
    port, seconds = probes.throughput.port, probes.throughput.seconds
    command = (
        f"timeout {seconds + 5} iperf3 --json --client {shlex.quote(probes.target)} --port {port}"
        f" --time {seconds} --connect-timeout {_PATIENCE_SECONDS * 1000}"
    )
    for _ in range(10):  # the server takes a moment to get over its last client
        status, output = await shell.run(command, patience=seconds)
        if "server is busy" not in output:
            break
        await asyncio.sleep(0.2)
    try:
        report = json.JSONDecoder().raw_decode(output)[0]
    except ValueError:
        raise ProbeFailed(f"iperf3: {one_line(output, 120) or 'no answer'}") from None
    if status or "error" in report:
        raise ProbeFailed(
            f"iperf3 to {probes.target} port {port}: {report.get('error', 'it did not finish')}"
        )
    return round(float(report["end"]["sum_received"]["bits_per_second"]) / 1e6, 1)
