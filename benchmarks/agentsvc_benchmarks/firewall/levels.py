"""What ever stricter policies buy, and what they cost. After Lyu and Lau."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from agentsvc_benchmarks.firewall import servers, tools
from agentsvc_benchmarks.firewall.lab_rig import BAD_HOST, INTRUDER, LabRig
from agentsvc_benchmarks.firewall.runner import BASELINE, Arm, Options, Plan, Task, opposite, verdict
from agentsvc_benchmarks.report.model import (
    Figure,
    Holds,
    Point,
    Points,
    Reading,
    Report,
    Sweep,
    Tradeoff,
    number,
)
from agentsvc_drivers.probes import ProbeFailed

TITLE = "Seven security levels"
STUDY = "Lyu and Lau: seven ever stricter policies, a scanner, and timed HTTP and FTP"
PLATFORM = "linux_nftables"

POLICIES = files(__package__) / "policies"
_LEVELS, _FIRST_WITH_PROXY = range(1, 8), 3
_LISTENING = (21, 22, 23, 25, 111, 443, 2049, 8080)  # beside the lab's own 80 and 5201
_SCANNED = "1-1024,2049,5201,6000-6063,8080"
_UNKNOWN, _INTRUDER = "unknown host", "known intruder"
_SCANNERS = {_UNKNOWN: 2, "listed bad host": BAD_HOST, _INTRUDER: INTRUDER}
_PAGE_BYTES = (400, 1200, 2000)  # a transaction's three requests
_PUBLISHED_RATIO = 11.4  # of the time with the proxy to the time without
_TIME = (Figure("ms", "Time", "ms", relative_resolution=0.05, chart="log"),)


class _Files(NamedTuple):
    sweep: str
    name: str
    size: int
    counts: tuple[int, ...]


_LARGE = _Files("ftp-5MB", "5 MB", 5_000_000, (1, 5, 10))
_SMALL = _Files("ftp-39KB", "38.9 KB", 38_900, (1, 10, 20, 40))
_FTP = (_LARGE, _Files("ftp-1MB", "1 MB", 1_000_000, (1, 5, 10)), _SMALL)
_HEADLINES = {
    "HTTP, 100 transactions": ("http", 100),
    "FTP, 40 times 38.9 KB": (_SMALL.sweep, 40),
    "FTP, 10 times 5 MB": (_LARGE.sweep, 10),
}


def plan(rig: LabRig, report: Report, options: Options) -> Plan:
    rig.need("nmap", "wget", "apache2", "vsftpd")
    outside, proxy = rig.address("outside", 2), f"http://{rig.address('inside', 1)}:{servers.PROXY_PORT}"
    pages = [f"http://{outside}:{servers.WEB_PORT}{servers.publish(rig, size)}" for size in _PAGE_BYTES]
    for server in (
        servers.web(rig, rig.outside),
        servers.ftp(rig, rig.outside),
        servers.listeners(rig, rig.inside, *_LISTENING),
    ):
        rig.keep(server)
    entries: dict[int, int] = {}

    @contextmanager
    def applied(level: int) -> Iterator[None]:
        document = (POLICIES / f"level-{level}.yaml").read_bytes()
        with (
            rig.policy(f"level-{level}", document) as result,
            servers.proxy(rig) if level >= _FIRST_WITH_PROXY else nullcontext(),
        ):
            entries[level] = result["added"]
            counts = ", ".join(str(entries[each]) for each in sorted(entries))
            report.setup["Rules"] = (
                f"{counts} entries on the device; the study had 0, 6, 6, 26, 29, 37 and 43 rules"
            )
            with suppress(ProbeFailed):  # a warm-up; the trials will show a failure
                fetch(pages, _name(level), 1)
            yield

    def scan(_: str, scanner: str) -> Reading:
        source = rig.address("outside", _SCANNERS[scanner])
        return Reading({"open": len(tools.nmap(rig.outside, rig.port, source, rig.target, _SCANNED))})

    def fetch(urls: list[str], arm: str, count: int) -> Reading:
        return Reading({"ms": 1000 * tools.wget(rig.inside, urls * count, proxy if "proxy" in arm else None)})

    arms = [BASELINE, *(Arm(_name(level), partial(applied, level)) for level in _LEVELS)]
    how = (
        f"nmap's SYN scan of the inside host, which listens on {len(_LISTENING) + 2} of the ports {_SCANNED}."
    )
    exposure = Sweep(
        "exposure",
        "What a scanner reaches",
        "Scanner",
        (Figure("open", "Exposure", "open ports", chart=None),),
        how,
    )
    how = "wget on the inside host. A transaction is three small requests, each on a new connection."
    http = Sweep("http", "HTTP", "Transactions", _TIME, how)
    tasks = [
        Task(
            exposure,
            options.pick(list(_SCANNERS), [_UNKNOWN, _INTRUDER]),
            scan,
            0.2,
            arms,
            options.pick(3, 1),
        ),
        Task(http, options.pick((1, 10, 50, 100), (1, 100)), partial(fetch, pages), 0.05, arms),
    ]
    for each in options.pick(_FTP, (_LARGE, _SMALL)):
        how = "wget on the inside host fetches the file once on each connection, one after another."
        sweep = Sweep(each.sweep, f"FTP, {each.name}", "Connections", _TIME, how)
        urls = [f"ftp://{outside}{servers.publish(rig, each.size)}"]
        tasks.append(
            Task(sweep, options.pick(each.counts, each.counts[-1:]), partial(fetch, urls), 0.05, arms)
        )
    report.setup["Proxy"] = (
        "Apache's mod_proxy for HTTP and FTP, with no cache, on the firewall's node and core"
    )
    report.tradeoff = Tradeoff(
        "Exposure to an unknown scanner, against time",
        ("exposure", _UNKNOWN, "open"),
        {title: (sweep, x, "ms") for title, (sweep, x) in _HEADLINES.items()},
    )
    return Plan(
        tasks,
        options.pick(10, 3),
        [_summary],
        {
            "Stricter levels leave a scanner less: 10, 9, 8, 6, 6, 3 and 0 findings.": _exposure_falls,
            "The proxy costs time: 100 HTTP transactions take 150 s at level 2, 1,711 s at 3.": _proxy_costs,
            "Rules do not: 143 and 150 s without the proxy, and 1,674 to 1,743 s with it.": _rules_are_free,
            "The proxy costs time only with many small connections.": _only_small_connections,
        },
    )


def _name(level: int) -> str:
    return f"level {level}" + ", proxy" * (level >= _FIRST_WITH_PROXY)


def _time(points: Points, level: int, sweep: str = "http", x: int = 100) -> Point:
    return points.at(sweep, _name(level), x, "ms")


def _open(points: Points, scanner: str) -> list[float]:
    return [points.at("exposure", _name(level), scanner, "open").mean for level in _LEVELS]


def _summary(points: Points) -> str:
    exposure = _open(points, _UNKNOWN)
    return (
        f"From level 1 to level 7, the ports that an unknown scanner finds go from {number(exposure[0])} to"
        f" {number(exposure[-1])}, and 100 HTTP transactions from {_time(points, 1)} to {_time(points, 7)}."
    )


def _exposure_falls(points: Points) -> tuple[str, Holds]:
    unknown, known = _open(points, _UNKNOWN), _open(points, _INTRUDER)
    text = (
        f"An unknown host finds {', '.join(map(number, unknown))} open ports, and a known intruder"
        f" {', '.join(map(number, known))}. These follow from the policies, which are ours."
    )
    return text, verdict(all(a >= b for a, b in pairwise(unknown)) and unknown[-1] < unknown[0])


def _proxy_costs(points: Points) -> tuple[str, Holds]:
    direct, proxied = _time(points, 2), _time(points, 3)
    ratio = proxied.mean / direct.mean
    text = f"{direct} and {proxied}: {ratio:.1f} times as long, against {_PUBLISHED_RATIO}."
    return text, verdict(proxied.exceeds(direct), ratio > _PUBLISHED_RATIO / 2)


def _rules_are_free(points: Points) -> tuple[str, Holds]:
    pairs = [(_time(points, fewer), _time(points, more)) for fewer, more in ((1, 2), (3, 7))]
    outcomes = [more.against(fewer) for fewer, more in pairs]
    direct, proxied = (
        f"{a} and {b} ({said or 'one run'})" for (a, b), said in zip(pairs, outcomes, strict=True)
    )
    text = f"Levels 1 and 2 take {direct}; levels 3 and 7 take {proxied}."
    return text, verdict(*(opposite(more.exceeds(fewer)) for fewer, more in pairs))


def _only_small_connections(points: Points) -> tuple[str, Holds]:
    pairs = {
        title: (_time(points, 2, *place), _time(points, 3, *place)) for title, place in _HEADLINES.items()
    }
    ratios = "; ".join(f"{title}: {b.mean / a.mean:.1f}" for title, (a, b) in pairs.items())
    direct, proxied = list(pairs.values())[-1]
    return f"Level 3's time over level 2's. {ratios}.", verdict(opposite(proxied.exceeds(direct)))
