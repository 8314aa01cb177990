"""The rows of `bench-deploy` as a report."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from agentsvc_benchmarks.report.model import Figure, Finding, Holds, Reading, Report, Run, Sweep, number
from agentsvc_benchmarks.report.setup import this_machine
from agentsvc_benchmarks.results import Row
from agentsvc_benchmarks.router_baselines import PUBLISHED, PUBLISHED_SETUP

_PUBLISHED_RULES = 1000
_TIME = Sweep(
    "time",
    "Time against the number of rules",
    "Rules",
    (Figure("seconds", "Time", "s", chart="log"),),
    "For agentsvc, from the POST to the enforced reply, read-back included. The other agents run once, and"
    " their login and read-back are not timed.",
    None,
)
_COST = Sweep(
    "cost",
    "Bytes against the number of rules",
    "Rules",
    (
        Figure("bytes_total", "In all", "bytes", chart="log"),
        Figure("bytes_sent", "Sent by the agent", "bytes", chart="log"),
        Figure("mean_packet_bytes", "Mean packet", "bytes", chart=None),
        Figure("cpu_percent", "Device's CPU", "%", chart=None),
    ),
    "Bytes are the kernel's count for the connection in the round of median time, with 66 bytes of headers a"
    " packet. CPU is summed over the rounds.",
    None,
)


def sizes_up_to(rules: int) -> list[int]:
    return [*(10**power for power in range(6) if 10**power < rules), rules]


def build(rows: Sequence[Row], setup: dict[str, str], remarks: list[str], complete: bool) -> Report:
    report = Report("deploy", "How long rules take to deploy", PUBLISHED_SETUP, this_machine() | setup)
    report.sweeps, report.remarks, report.complete = [_TIME, _COST], remarks, complete
    for row in rows:
        name = _name(row)
        report.check(f"{name}: every list is read back", row.verified)
        times = [Reading({"seconds": each}) for each in row.rounds_seconds]
        for index, reading in enumerate(
            times or [Reading(failures={"seconds": row.error or "no round ended"})]
        ):
            report.runs.append(Run(_TIME.name, name, row.rules, index + 1, reading))
        costs: dict[str, Any] = vars(row) | {"cpu_percent": row.cpu_percent and row.cpu_percent.mean}
        values = {each.key: costs[each.key] for each in _COST.figures if costs[each.key] is not None}
        report.runs.append(Run(_COST.name, name, row.rules, 1, Reading(values)))
    for agent in PUBLISHED:
        for sweep in report.sweeps:
            reading = Reading({each.key: float(str(agent[each.key])) for each in sweep.figures})
            report.runs.append(Run(sweep.name, f"{agent['agent']}, published", _PUBLISHED_RULES, 1, reading))
    report.series = list(dict.fromkeys(run.series for run in report.runs))
    if complete:
        points, most = report.points(), max(row.rules for row in rows)
        timed = [row for row in rows if row.seconds]
        paths: defaultdict[str, list[str]] = defaultdict(list)
        for row in (row for row in timed if row.rules == most):
            paths[_path(row)].append(
                f"{row.agent} takes {points.at(_TIME.name, _name(row), most, 'seconds')}"
            )
        report.conclusions = [
            f"{most:,} rules on {path}: {', and '.join(each)}." for path, each in paths.items()
        ]
        report.findings = _findings({row.agent: row for row in timed if row.rules == _PUBLISHED_RULES})
    return report


def _path(row: Row) -> str:
    device = "emulated IOS" if row.emulated else row.platform.partition("_")[2]
    return f"{device} over {row.transport}"


def _name(row: Row) -> str:
    return f"{row.agent}, {_path(row)}"


def _findings(rows: dict[str, Row]) -> list[Finding]:
    findings = []
    for figure, published, unit, larger, smaller in (
        ("seconds", "HTTP is slower than Telnet: 212.5 s against 56 s.", "s", "http-2006", "telnet-2006"),
        (
            "bytes_total",
            "Telnet moves more bytes than HTTP: 3,833,479 against 1,792,591.",
            "bytes",
            "telnet-2006",
            "http-2006",
        ),
    ):
        if not rows.keys() >= {larger, smaller}:
            needs = "Needs both published agents at 1,000 rules: --baselines, on the lab's router."
            findings.append(Finding(published, needs, "undecided"))
            continue
        one, other = (getattr(rows[name], figure) for name in (larger, smaller))
        verdict: Holds = "holds" if one > other else "does not hold"
        measured = f"{number(one)} against {number(other)} {unit}, on the emulated router."
        findings.append(Finding(published, measured, verdict))
    return findings
