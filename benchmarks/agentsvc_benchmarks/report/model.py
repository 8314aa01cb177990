"""A benchmark's runs, and the points that sum them up."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from agentsvc_benchmarks.estimates import Estimate, differ, estimate, margin

NO_RULES = "no rules"
GENERATOR = "load generator"
RANGE = "end of the range"
_LOWER_BOUNDS = (GENERATOR, RANGE)  # limits that are not the firewall's
MATTERS = 0.15  # a smaller share is not worth a conclusion

X = float | str
Holds = Literal["holds", "partly", "does not hold", "undecided"]


class NotMeasured(Exception):
    """A conclusion needs a point that has no successful run."""


@dataclass(frozen=True)
class Figure:
    key: str
    label: str
    unit: str
    resolution: float = 0  # the smallest difference that the tool can show
    relative_resolution: float = 0
    chart: Literal["linear", "log"] | None = "linear"


@dataclass(frozen=True)
class Sweep:
    """Figures against one variable, with a series for each set of rules."""

    name: str
    title: str
    variable: str
    figures: tuple[Figure, ...]
    method: str
    baseline: str | None = NO_RULES


@dataclass
class Reading:
    """One trial. A figure that failed is in `failures` with the reason, and never in `values`."""

    values: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    limit: str | None = None  # what set the figure, where that is known


class Run(NamedTuple):
    sweep: str
    series: str
    x: X
    repetition: int
    reading: Reading


class Key(NamedTuple):
    sweep: str
    series: str
    x: X
    figure: str


@dataclass
class Point:
    figure: Figure
    estimate: Estimate | None
    runs: int
    failures: list[str]
    limit: str | None
    against_baseline: str | None = None

    @property
    def mean(self) -> float:
        if self.estimate is None:
            raise NotMeasured(self.failures[0])
        return self.estimate.mean

    @property
    def is_lower_bound(self) -> bool:
        return self.limit in _LOWER_BOUNDS

    def against(self, other: "Point") -> Literal["higher", "lower", "within noise"] | None:
        """None where either has too few runs to tell."""
        if not (self.estimate and other.estimate):
            return None
        step = self.figure.relative_resolution * max(self.mean, other.mean)
        really = differ(self.estimate, other.estimate, max(self.figure.resolution, step))
        if not really:
            return None if really is None else "within noise"
        return "higher" if self.mean > other.mean else "lower"

    def may_exceed(self, other: "Point", share: float = MATTERS) -> bool:
        """Whether the noise leaves room for this to be higher by enough to matter."""
        gap = self.mean - other.mean
        assert self.estimate and other.estimate
        enough = max(self.figure.resolution, max(share, self.figure.relative_resolution) * other.mean)
        return gap + margin(self.estimate, other.estimate) > enough

    def exceeds(self, other: "Point") -> bool | None:
        """None where the noise, or a figure that is only a lower bound, leaves it open."""
        if self.against(other) == "higher":
            return None if other.is_lower_bound else True
        return None if self.may_exceed(other) or self.is_lower_bound else False

    def __str__(self) -> str:
        text = f"{'at least ' * self.is_lower_bound}{number(self.mean)} {self.figure.unit}".replace(" %", "%")
        failed = len(self.failures)
        return f"{text} ({failed} of {failed + self.runs} runs failed)" if failed else text


class Points(dict[Key, Point]):
    def __missing__(self, key: Key) -> Point:
        raise NotMeasured(f"{key.sweep} has no run with {key.series}")

    def at(self, sweep: str, series: str, x: X, figure: str) -> Point:
        return self[Key(sweep, series, x, figure)]


class Finding(NamedTuple):
    published: str
    measured: str
    verdict: Holds


class Tradeoff(NamedTuple):
    """One figure against others, with a mark for each series. Each is a sweep, an x and a figure."""

    title: str
    across: tuple[str, X, str]
    up: dict[str, tuple[str, X, str]]


@dataclass
class Report:
    experiment: str
    title: str
    study: str
    setup: dict[str, str]
    sweeps: list[Sweep] = field(default_factory=list)
    series: list[str] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    tradeoff: Tradeoff | None = None
    checks: dict[str, bool] = field(default_factory=dict)
    conclusions: list[str] = field(default_factory=list)
    answers: dict[str, str | None] = field(default_factory=dict)  # the conclusions, for programs
    findings: list[Finding] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    complete: bool = False

    def check(self, what: str, passed: bool) -> None:
        self.checks[what] = passed and self.checks.get(what, True)

    def points(self) -> Points:
        sweeps, points = {sweep.name: sweep for sweep in self.sweeps}, Points()
        groups: defaultdict[tuple[str, str, X], list[Reading]] = defaultdict(list)
        for run in self.runs:
            groups[run.sweep, run.series, run.x].append(run.reading)
        for place, readings in groups.items():
            for figure in sweeps[place[0]].figures:
                good = [each for each in readings if figure.key in each.values]
                failures = [each.failures[figure.key] for each in readings if figure.key in each.failures]
                if good or failures:
                    points[Key(*place, figure.key)] = Point(
                        figure,
                        estimate([each.values[figure.key] for each in good]) if good else None,
                        len(good),
                        failures,
                        Counter(each.limit for each in good).most_common(1)[0][0] if good else None,
                    )
        for key, point in points.items():
            baseline = sweeps[key.sweep].baseline
            if baseline and baseline != key.series and (other := points.get(key._replace(series=baseline))):
                point.against_baseline = point.against(other)
        return points


def number(value: float) -> str:
    """Three digits, and never an exponent."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def label(x: X) -> str:
    return x if isinstance(x, str) else number(x)


def xs_of(points: Points, sweep: Sweep) -> list[X]:
    """Numbers in order, and names as they were measured."""
    xs = list(dict.fromkeys(key.x for key in points if key.sweep == sweep.name))
    return xs if any(isinstance(x, str) for x in xs) else sorted(xs)


def series_of(report: Report, points: Points, sweep: Sweep) -> list[str]:
    present = {key.series for key in points if key.sweep == sweep.name}
    return [name for name in report.series if name in present]
