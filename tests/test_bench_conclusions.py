"""The studies conclude what their runs support, and no more."""

import pytest

from agentsvc_benchmarks.firewall import bandwidth, capacity, placement_findings
from agentsvc_benchmarks.firewall.tools import NO_ANSWER
from agentsvc_benchmarks.report.model import GENERATOR, Figure, Reading, Report, Run, Sweep

FIGURES = tuple(Figure(key, key, "units") for key in ("mbps", "latency_ms", "knee", "memory_mb"))


def around(mean, noise=0.01, limit=None):
    return [(mean * (1 + step * noise), limit) for step in range(-2, 3)]


def points_of(sweep, figures, runs):
    """`runs` is keyed by series and x. Each is a value with its limit, or the text of a failure."""
    report = Report("test", "Title", "a study", {}, [Sweep(sweep, "", "", FIGURES, "")])
    for place, values in runs.items():
        for value in values:
            if isinstance(value, str):
                reading = Reading(failures=dict.fromkeys(figures.split(), value))
            else:
                reading = Reading(dict.fromkeys(figures.split(), value[0]), limit=value[1])
            report.runs.append(Run(sweep, *place, 1, reading))
    return report.points()


@pytest.mark.parametrize(
    ("one", "other", "exceeds"),
    [
        (around(200), around(100), True),
        (around(101), around(100), False),
        (around(50), around(100), False),
        (around(100, noise=0.2), around(100), None),
        (around(200), around(100, limit=GENERATOR), None),
        (around(50, limit=GENERATOR), around(100), None),
        (around(200, limit=GENERATOR), around(100), True),
        (around(200)[:1], around(100), None),
    ],
)
def test_noise_and_lower_bounds_leave_a_comparison_open(one, other, exceeds):
    first, second = points_of("s", "mbps", {("one", 1): one, ("other", 1): other}).values()
    assert first.exceeds(second) is exceeds


def test_a_figure_says_how_many_of_its_runs_failed():
    [point] = points_of("s", "mbps", {("one", 1): [(5, None), "lost", "lost"]}).values()
    assert str(point) == "5 units (2 of 3 runs failed)"


@pytest.mark.parametrize(
    ("egress", "best"),
    [
        ([around(100)] * 16, "either"),
        ([around(150)] * 3 + [around(100)] * 13, "egress"),
        ([around(50)] * 3 + [around(100)] * 13, "ingress"),
        ([["lost"] * 5] * 3 + [around(100)] * 13, "ingress"),
        ([around(150)] * 10 + [around(50)] * 6, None),
        ([around(150)] + [around(100)] * 15, None),
        ([around(100, noise=0.3)] * 16, None),
        ([around(50, limit=GENERATOR)] * 16, None),
    ],
)
def test_a_placement_is_recommended_or_called_equal_only_on_evidence(egress, best):
    runs = {("f, egress", x): each for x, each in enumerate(egress)}
    runs |= {("f, ingress", x): around(100) for x in range(16)}
    assert placement_findings.better_placement(points_of("s", "mbps", runs), "f")[0] == best


@pytest.mark.parametrize(
    ("loaded", "verdict"),
    [
        (around(1), "holds"),
        (around(70), "does not hold"),
        ([NO_ANSWER] * 3 + around(1)[:2], "does not hold"),
        (around(1, limit=GENERATOR), "undecided"),
    ],
)
def test_rules_hold_only_under_a_load_that_was_sent(loaded, verdict):
    runs = {(series, x): around(1) for series in ("no rules", "f, egress") for x in ("0%", "75%")}
    points = points_of("latency-100M", "latency_ms", runs | {("f, egress", "75%"): loaded})
    assert placement_findings.findings("f")["At 100 Mbit/s, outgoing rules held."](points)[1] == verdict


@pytest.mark.parametrize(
    ("one", "many", "kind", "verdicts"),
    [
        (around(100), around(400), "per host", ["holds", "does not hold"]),
        (around(100), around(130), "per host", ["holds", "holds"]),
        (around(100), around(400, limit=GENERATOR), "per host", ["holds", "does not hold"]),
        (around(100), around(105), "total", ["does not hold", "holds"]),
        (around(100), around(103, noise=0.05), "total", ["does not hold", "holds"]),
        (around(100), around(200, noise=0.45), None, ["undecided", "undecided"]),
        (around(100, limit=GENERATOR), around(400), GENERATOR, ["undecided", "undecided"]),
        (around(9000, limit=GENERATOR), around(9000), GENERATOR, ["does not hold", "undecided"]),
    ],
)
def test_a_ceiling_is_told_from_noise_and_from_the_generators(one, many, kind, verdicts):
    points = points_of("hosts-inbound", "mbps", {("agentsvc", 1): one, ("agentsvc", 4): many})
    assert bandwidth.ceiling(points, "hosts-inbound", "agentsvc", 4)[0] == kind
    assert [judge(4, points)[1] for judge in (bandwidth._per_host_here, bandwidth._one_gets_most)] == verdicts


@pytest.mark.parametrize(
    ("limit", "verdicts"), [("user CPU", ["holds", "partly"]), (GENERATOR, ["undecided", "undecided"])]
)
def test_the_generators_knee_decides_nothing_about_modsecurity(limit, verdicts):
    knees = {"linear list": around(2200, limit="kernel CPU"), "ModSecurity": around(2000, limit=limit)}
    points = points_of("rate", "knee memory_mb", {(name, "knee"): runs for name, runs in knees.items()})
    assert [judge(points)[1] for judge in (capacity._rates, capacity._bounds)] == verdicts
