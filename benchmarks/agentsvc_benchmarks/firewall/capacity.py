"""A packet filter against an application firewall, on the web server itself. After Wang and others."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from agentsvc_benchmarks.firewall import servers, tools
from agentsvc_benchmarks.firewall.knee import KNEE, TRIALS, Search
from agentsvc_benchmarks.firewall.lab_rig import LabRig
from agentsvc_benchmarks.firewall.runner import BASELINE, Arm, Options, Plan, Task, verdict
from agentsvc_benchmarks.report.model import (
    GENERATOR,
    RANGE,
    Figure,
    Holds,
    NotMeasured,
    Point,
    Points,
    Reading,
    Report,
    Sweep,
    number,
)

TITLE = "Packet filter against application firewall"
STUDY = "Wang and others: Apache behind 6,700 iptables rules, and behind ModSecurity"
PLATFORM = "linux_iptables"

_LINEAR, _COMPILED, _MODSECURITY = "linear list", "agentsvc", "ModSecurity"
_SMALL_BYTES, _SIZE_RATE, _LARGEST_PUBLISHED = 16, 200, 7680
_FOLLOWING = 0.95  # of the request rate
_SLOW_MS = 100
_MOST_CONNECTIONS = 1000  # httperf uses select()
_THREADS = 1100  # with all its threads busy, Apache closes connections
_BUSY_PERCENT = 80
_CLOSE = 1.25  # two rates within this ratio are "a little" apart
_ATTACKS = {
    "an SQL injection": "id=1%27%20OR%20%271%27=%271",
    "a script": "q=%3Cscript%3Ealert(1)%3C/script%3E",
}
_COSTS = (
    Figure("user", "User CPU", "%", resolution=5, chart=None),
    Figure("kernel", "Kernel CPU", "%", resolution=5, chart=None),
    Figure("memory_mb", "Apache's memory", "MB", relative_resolution=0.05, chart=None),
)
_TRIAL = (
    Figure("replies", "Reply rate", "replies/s", chart="log"),
    Figure("response_ms", "Response time", "ms", resolution=0.1),
    Figure("loss", "Requests not answered", "%", chart=None),
    *_COSTS,
)


class _Client:
    """httperf's trials. Each reading has a `limit` if the server did not keep up."""

    def __init__(self, rig: LabRig, seconds: float) -> None:
        self._rig, self._seconds = rig, seconds
        self.server = rig.address("outside", 1)
        self._to = f"--server {self.server} --port {servers.WEB_PORT} --server-name {servers.SERVER_NAME}"
        self.page = servers.publish(rig, _SMALL_BYTES)

    def at_rate(self, rate: float, size: float = _SMALL_BYTES) -> Reading:
        count = max(10, round(rate * self._seconds))
        options = f"--uri {servers.publish(self._rig, int(size))} --rate {rate} --num-conns {count}"
        replies, reading = self._trial(options, count / rate + 0.1)
        reading.values["loss"] = 100 * (1 - replies.good / count)
        return self._judged(reading, reading.values["replies"] >= _FOLLOWING * rate)

    def with_connections(self, load: float) -> Reading:
        """Each connection stays open, and asks again as soon as it has its reply."""
        options = f"--uri {self.page} --rate 50000 --num-conns {round(load)} --num-calls 1000000"
        replies, reading = self._trial(options, max(self._seconds, _SLOW_MS / 1000))
        reading.values["loss"] = 100 * replies.errors / max(replies.good + replies.errors, 1)
        # By Little's law: httperf's own mean leaves out the requests that are still waiting.
        waited_ms = 1000 * round(load) / reading.values["replies"] if replies.good else float("inf")
        return self._judged(reading, not replies.errors and waited_ms < _SLOW_MS)

    def status(self, query: str = "") -> int | None:
        url = f"http://{self.server}:{servers.WEB_PORT}{self.page}?{query}"
        return tools.http_status(self._rig.outside, url, servers.SERVER_NAME)

    def _trial(self, options: str, seconds: float) -> tuple[tools.Replies, Reading]:
        with self._rig.metered() as load:
            replies = tools.httperf(self._rig.outside, f"{self._to} {options}", seconds)
        values = {"user": load["user"], "kernel": load["kernel"], "memory_mb": self._rig.memory_of("apache2")}
        reading = Reading(values | {"replies": replies.good / replies.seconds})
        if replies.good:
            reading.values["response_ms"] = replies.response_ms
        else:
            reading.failures["response_ms"] = "no reply came"
        return replies, reading

    def _judged(self, reading: Reading, kept_up: bool) -> Reading:
        if not kept_up:
            reading.limit = bottleneck(reading.values["user"], reading.values["kernel"], _free_memory_share())
            self._rig.await_idle("apache2")
        return reading


def bottleneck(user: float, kernel: float, free_memory_share: float) -> str:
    """httperf always spins at 100%, so it is to blame whenever the server has time and memory to spare."""
    if free_memory_share < 0.05:
        return "memory"
    if user + kernel < _BUSY_PERCENT:
        return GENERATOR
    return "user CPU" if user > kernel else "kernel CPU"


def plan(rig: LabRig, report: Report, options: Options) -> Plan:
    rig.need("httperf", "apache2", "wget")
    rules, seconds = options.rules or 6700, options.seconds or options.pick(0.4, 0.3)
    client = _Client(rig, seconds)
    report.setup |= {
        "ModSecurity": servers.need_modsecurity(rig),
        "Rules": f"{rules:,}, each denying one host that sends no load",
        "Server": f"Apache's event module with {_THREADS:,} threads and no logs, on the firewall's core",
        "Trials": f"{seconds:g} s, where RFC 9411 recommends 300 s",
    }

    @contextmanager
    def serving(arm: Arm, server: Callable[..., AbstractContextManager[None]]) -> Iterator[None]:
        with arm.applied(), server(rig, rig.firewall, _THREADS):
            report.check(f"An ordinary request gets 200 ({arm.name})", client.status() == 200)
            for attack, query in _ATTACKS.items() if arm.name in (BASELINE.name, _MODSECURITY) else ():
                wanted = 403 if arm.name == _MODSECURITY else 200
                report.check(
                    f"A request with {attack} gets {wanted} ({arm.name})", client.status(query) == wanted
                )
            yield

    lists = (rig.list_arm(n, rules, linear=n == _LINEAR, target=client.server) for n in (_LINEAR, _COMPILED))
    arms = [Arm(arm.name, partial(serving, arm, servers.web)) for arm in (BASELINE, *lists)]
    arms.append(
        Arm(_MODSECURITY, partial(serving, BASELINE._replace(name=_MODSECURITY), servers.modsecurity))
    )

    tasks = [
        Task(sweep, [KNEE], search, 3.5 * (seconds + 0.1), arms)
        for sweep, search in _searches(report, client, coarser=options.pick(1, 2.5))
    ]
    findings = {
        "iptables carries a little more than ModSecurity: 2,025 against 1,925 requests/s.": _rates,
        "iptables is bound by CPU, and ModSecurity by CPU and memory.": _bounds,
        "At 200 requests/s ModSecurity collapses past about 1,500 bytes, and iptables past 4,096.": _sizes,
    }
    return Plan(tasks, options.pick(5, 3), [partial(_knees, report, t.sweep.name) for t in tasks], findings)


def _searches(report: Report, client: _Client, coarser: float) -> Iterator[tuple[Sweep, Search]]:
    following = f"at which replies keep up with {_FOLLOWING:.0%} of the requests, each on a new connection"
    methods = {
        "rate": f"The highest rate {following}. The page has {_SMALL_BYTES} bytes.",
        "size": f"The largest page {following}, at {_SIZE_RATE} a second.",
        "connections": "The most connections, each asking without a pause, that get no error and wait under"
        f" {_SLOW_MS} ms for a reply. httperf can hold {_MOST_CONNECTIONS:,}.",
    }
    searches: list[tuple[str, str, str, Callable[[float], Reading], tuple[int, int], float]] = [
        ("rate", "Request rate", "requests/s", client.at_rate, (100, 100_000), 0.05),
        ("size", "Page size", "bytes", partial(client.at_rate, _SIZE_RATE), (512, 32_000_000), 0.12),
        ("connections", "Open at once", "connections", client.with_connections, (4, _MOST_CONNECTIONS), 0.1),
    ]
    for name, label, unit, trial, span, step in searches:
        step *= coarser
        figures = (Figure(KNEE, label, unit, relative_resolution=1.5 * step), _TRIAL[1], *_COSTS)
        how = f"{methods[name]} Found by bisection, to within {step:.0%}. In brackets is what gave out."
        title = f"The trials of the search over {name}"
        trials = Sweep(f"{name}-trials", title, f"{label} ({unit})", _TRIAL, TRIALS, None)
        search = Search(report, trials, trial, span, step, GENERATOR if name == "connections" else RANGE)
        yield Sweep(name, f"The knee over {name}", "", figures, how), search


def _knees(report: Report, sweep: str, points: Points) -> str:
    knees = {name: points.at(sweep, name, KNEE, KNEE) for name in report.series}
    report.answers |= {f"bottleneck over {sweep}, {name}": point.limit for name, point in knees.items()}
    if not any(point.estimate for point in knees.values()):
        raise NotMeasured(f"every search over {sweep} failed")
    each = (f"{name}: {_described(point)}" for name, point in knees.items())
    return f"The knee over {sweep}. With {'; '.join(each)}."


def _described(knee: Point) -> str:
    is_same = knee.against_baseline == "within noise" and not knee.is_lower_bound
    noise = ", within the noise of no rules" * is_same
    return f"{knee} ({knee.limit}{noise})" if knee.estimate else f"failed, {knee.failures[0]}"


def _rates(points: Points) -> tuple[str, Holds]:
    listed, inspected = (points.at("rate", name, KNEE, KNEE) for name in (_LINEAR, _MODSECURITY))
    text = f"The linear list carries {listed}, and ModSecurity {inspected}"
    if inspected.is_lower_bound:
        return f"{text}.", "undecided"
    ratio = listed.mean / inspected.mean
    is_close = None if listed.is_lower_bound and ratio < _CLOSE else 1 / _CLOSE < ratio < _CLOSE
    text += f": a ratio of {'at least ' * listed.is_lower_bound}{ratio:.1f}, against 1.05."
    return text, verdict(listed.exceeds(inspected), is_close)


def _bounds(points: Points) -> tuple[str, Holds]:
    listed, inspected = (points.at("rate", name, KNEE, KNEE) for name in (_LINEAR, _MODSECURITY))
    small, large = (points.at("rate", name, KNEE, "memory_mb").mean for name in (_LINEAR, _MODSECURITY))
    text = (
        f"The list's limit is {listed.limit}, and ModSecurity's {inspected.limit}. Apache takes"
        f" {number(large)} MB with ModSecurity, and {number(small)} MB without."
    )
    if listed.is_lower_bound or inspected.is_lower_bound:
        return text, "undecided"
    return text, verdict(
        "CPU" in str(listed.limit), "CPU" in str(inspected.limit), inspected.limit == "memory"
    )


def _sizes(points: Points) -> tuple[str, Holds]:
    listed, inspected = (points.at("size", name, KNEE, KNEE) for name in (_LINEAR, _MODSECURITY))
    text = f"ModSecurity keeps up to {inspected}, and the linear list to {listed}."
    collapses = inspected.mean <= _LARGEST_PUBLISHED
    return text, verdict(
        listed.exceeds(inspected), None if collapses and inspected.is_lower_bound else collapses
    )


def _free_memory_share() -> float:
    sizes = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    return int(sizes["MemAvailable"]) / int(sizes["MemTotal"])
