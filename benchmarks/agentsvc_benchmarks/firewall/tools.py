"""The field's load tools: how each is called, and what its output says. Every call has a time limit."""

import json
import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentsvc_benchmarks.firewall.hosts import Host
from agentsvc_benchmarks.firewall.rig import Pair
from agentsvc_drivers.errors import one_line
from agentsvc_drivers.probes import ProbeFailed

NO_ANSWER = "hping3: no answer"
_GRACE_SECONDS = 5
_NEXT = "--next--"


def for_seconds(seconds: float, command: str) -> str:
    """Interrupt the command then, which makes these tools print their totals."""
    return f"timeout --foreground --signal INT --kill-after 2 {seconds:.3f} {command}"


def hping3(host: Host, target: str, port: int | None, seconds: float) -> str:
    """A SYN, or with no port a ping, about every 7 ms: out of step with its 1 ms capture timer."""
    kind = f"--syn --destport {port}" if port else "--icmp"
    return host.as_root + for_seconds(seconds, f"hping3 --numeric {kind} --interval u7370 {target}")


def round_trips(output: str) -> tuple[float, float]:
    """The median in ms, and the percentage lost. Probes that were still on their way do not count."""
    answers = {int(seq): float(ms) for seq, ms in re.findall(r"seq=(\d+) .*?rtt=([\d.]+) ms", output)}
    if not answers:
        raise ProbeFailed(
            NO_ANSWER if "packets transmitted" in output else f"hping3: {one_line(output, 120)}"
        )
    return statistics.median(answers.values()), 100 * (1 - len(answers) / (max(answers) + 1))


def tcpreplay(host: Host, interface: str, path: str, mbps: float | None, seconds: float) -> str:
    """At a fixed rate, or else as it was recorded."""
    pace = f"--mbps {mbps:.4f}" if mbps else "--multiplier 1"
    options = f"--intf1 {interface} --preload-pcap --timer nano --no-flow-stats --loop 1000000 {pace}"
    return host.as_root + for_seconds(seconds, f"tcpreplay {options} {path}")


def replayed_mbps(output: str) -> float:
    if not (found := re.search(r"Rated: ([\d.]+) Bps", output)):
        raise ProbeFailed(f"tcpreplay: {one_line(output, 120) or 'no output'}")
    return float(found[1]) * 8 / 1e6


class Transfer(NamedTuple):
    mbps: float
    ends: tuple[float, float]  # the percent of a core that the client and the server took


def iperf3(pair: Pair, seconds: float, *options: str, rate_mbps: float = 0, omit: int = 0) -> str:
    """iperf3 counts whole seconds, so a shorter trial sends what `rate_mbps` would carry in that time."""
    whole = math.ceil(seconds)
    amount = (
        f"--bytes {int(rate_mbps * seconds * 125_000)}" if rate_mbps and seconds < 1 else f"--time {whole}"
    )
    command = (
        f"timeout --foreground {whole + omit + _GRACE_SECONDS} iperf3 --json --interval 0 {amount}"
        f" --connect-timeout 2000 --omit {omit} --bind {pair.source} --client {pair.target}"
        f" --port {pair.port} {' '.join(options)}"
    )
    # The server takes a moment to get over its last client.
    again = "*'server is busy'*|*'Connection refused'*|*'receive control message'*|*'send cookie'*"
    attempt = f"o=$({command}); case $o in {again}) sleep 0.02;; *) break;; esac"
    return f'for _ in {{1..20}}; do {attempt}; done; echo "$o"'


def transfer(output: str) -> Transfer:
    try:
        report: dict[str, Any] = json.JSONDecoder().raw_decode(output.lstrip())[0]
    except ValueError:
        raise ProbeFailed(f"iperf3: {one_line(output, 120) or 'no answer'}") from None
    if error := report.get("error"):
        raise ProbeFailed(f"iperf3: {'it did not finish in time' if 'interrupt' in error else error}")
    if not (bits := report["end"]["sum_received"]["bits_per_second"]):
        raise ProbeFailed("iperf3: nothing arrived")
    cpu = report["end"]["cpu_utilization_percent"]
    return Transfer(bits / 1e6, (cpu["host_total"], cpu["remote_total"]))


def together(host: Host, commands: Sequence[str], seconds: float) -> list[str]:
    """Run them at once, and give the output of each."""
    files = [f'"{host.folder}/output{index}"' for index in range(len(commands))]
    lines = [f"{{ {command}; }} >{file} 2>&1 &" for command, file in zip(commands, files, strict=True)]
    lines += ["wait", *(f"cat {file}; echo {_NEXT}" for file in files)]
    outputs = host.run("\n".join(lines), seconds + _GRACE_SECONDS).split(f"{_NEXT}\n")
    if len(outputs) <= len(commands):
        raise ProbeFailed(f"the trial did not end: {one_line(outputs[-1], 120)}")
    return outputs[:-1]


class Replies(NamedTuple):
    good: int
    errors: int
    seconds: float
    response_ms: float


def httperf(host: Host, options: str, seconds: float) -> Replies:
    output = host.run(for_seconds(seconds, f"httperf --close-with-reset {options}"), seconds)
    pattern = r"replies (\d+) test-duration (\S+).* response (\S+) transfer (\S+).* 2xx=(\d+).*: total (\d+)"
    if not (found := re.search(pattern, output, re.DOTALL)):
        raise ProbeFailed(f"httperf: {one_line(output, 120)}")
    replies, duration, response, rest, good, errors = map(float, found.groups())
    return Replies(int(good), int(errors + replies - good), max(duration, 0.001), response + rest)


def wget(host: Host, urls: Sequence[str], proxy: str | None = None) -> float:
    """The seconds that it takes to fetch these one after another, each on a connection of its own."""
    through = f"-e http_proxy={proxy} -e ftp_proxy={proxy}" if proxy else "--no-proxy"
    options = f"--no-config --no-verbose --no-http-keep-alive --tries 1 --timeout 2 -O /dev/null {through}"
    output = host.run(
        f"a=$EPOCHREALTIME; o=$(timeout 20 wget {options} {' '.join(urls)} 2>&1); s=$?; b=$EPOCHREALTIME\n"
        'if [ $s = 0 ]; then echo took $a $b; else echo "status $s"; grep -v " -> " <<<"$o" | head -3; fi',
        20,
    )
    if not (found := re.match(r"took ([\d.]+) ([\d.]+)", output)):
        raise ProbeFailed(f"wget: {one_line(output, 120)}")
    return float(found[2]) - float(found[1])


def http_status(host: Host, url: str, name: str) -> int | None:
    options = f"--no-config --no-proxy --server-response --tries 1 --timeout 5 --header 'Host: {name}'"
    found = re.search(r"HTTP/1\.1 (\d+)", host.run(f"wget {options} -O /dev/null '{url}'"))
    return int(found[1]) if found else None


def nmap(host: Host, interface: str, source: str, target: str, ports: str) -> list[int]:
    """The TCP ports that answer a SYN."""
    pace = "--max-retries 1 --initial-rtt-timeout 30ms --min-rtt-timeout 30ms --max-rtt-timeout 30ms"
    options = f"-n -Pn -sS {pace} --min-rate 30000 -e {interface} -S {source} -p {ports} -oG -"
    output = host.run(f"timeout 20 nmap {options} {target}", 20)
    if "1 host up" not in output:
        raise ProbeFailed(f"nmap: {one_line(output[-200:], 120)}")
    return [int(port) for port in re.findall(r"(\d+)/open/tcp", output)]
