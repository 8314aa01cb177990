"""Charts, as SVG. Bars show the spread, a hollow mark a lower bound, and a cross a point that failed."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from agentsvc_benchmarks.report.model import (
    Figure,
    Key,
    Point,
    Points,
    Report,
    Sweep,
    label,
    number,
    series_of,
    xs_of,
)

_COLOURS = ["#555555", "#d55e00", "#e69f00", "#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#6a3d9a"]
_COLOURS += ["#8c6d31", "#a6c800", "#000000", "#b2182b", "#999999"]
_MARKERS = "osD^vP<>"
_MOST_TICKS = 7
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "agentsvc",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
}
_NUMBERS = FuncFormatter(lambda value, _: number(value))


def sweep_chart(report: Report, points: Points, sweep: Sweep) -> str | None:
    measured = {key.figure for key in points if key.sweep == sweep.name}
    if not (figures := [each for each in sweep.figures if each.chart and each.key in measured]):
        return None
    names, several = series_of(report, points, sweep), len(xs_of(points, sweep)) > 1
    height = 3.2 + 0.4 * (len(names) // 4) if several else 1.1 + 0.3 * len(names)
    with _drawing(sweep.title, len(figures), height) as (canvas, panels, svg):
        for axes, figure in zip(panels, figures, strict=True):
            (_lines if several else _bars)(axes, report, points, sweep, figure)
        if several:
            keys = [Line2D([], [], label=name, **_look(report, name)) for name in names]
            canvas.legend(handles=keys, loc="outside lower center", ncols=len(keys) if len(keys) < 6 else 4)
        else:
            for axes in panels[1:]:
                axes.tick_params(labelleft=False)
            if len({figure.unit for figure in figures}) == 1:
                widest = max(axes.get_xlim()[1] for axes in panels)
                for axes in panels:
                    axes.set_xlim(0, widest)
    return svg.getvalue()


def tradeoff_chart(report: Report, points: Points) -> str | None:
    if not (tradeoff := report.tradeoff):
        return None
    with _drawing(tradeoff.title, len(tradeoff.up), 3.8) as (canvas, panels, svg):
        for axes, (title, (sweep, x, figure)) in zip(panels, tradeoff.up.items(), strict=True):
            sharing: defaultdict[float, int] = defaultdict(int)
            for name in report.series:
                across = points.get(Key(tradeoff.across[0], name, *tradeoff.across[1:]))
                up = points.get(Key(sweep, name, x, figure))
                if across and across.estimate and up:
                    _mark(axes, across.mean + 0.14 * sharing[across.mean], up, _look(report, name))
                    sharing[across.mean] += 1
                    axes.set(xlabel=_caption(across.figure), ylabel=_caption(up.figure))
            axes.set_title(title, fontsize=9)
            axes.set(xlim=(0, None), ylim=(0, axes.get_ylim()[1] * 1.05))
        keys = [Line2D([], [], label=name, linestyle="", **_look(report, name)) for name in report.series]
        canvas.legend(handles=keys, loc="outside lower center", ncols=4)
    return svg.getvalue()


@contextmanager
def _drawing(title: str, panels: int, height: float) -> Iterator[tuple[Canvas, list[Axes], io.StringIO]]:
    with matplotlib.rc_context(_STYLE):
        canvas, svg = Canvas(figsize=(10, height), layout="constrained"), io.StringIO()
        canvas.suptitle(title, x=0.005, ha="left", fontweight="bold", fontsize=10)
        yield canvas, list(canvas.subplots(1, panels, squeeze=False)[0]), svg
        canvas.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _lines(axes: Axes, report: Report, points: Points, sweep: Sweep, figure: Figure) -> None:
    xs, names = xs_of(points, sweep), series_of(report, points, sweep)
    named = any(isinstance(x, str) for x in xs)
    for order, name in enumerate(names):
        aside, look = (order - (len(names) - 1) / 2) * 0.3 / len(names), _look(report, name)
        row = {
            index + aside if named else float(x): point
            for index, x in enumerate(xs)
            if (point := points.get(Key(sweep.name, name, x, figure.key)))
        }
        means = [point.mean if point.estimate else float("nan") for point in row.values()]
        axes.plot(list(row), means, color=look["color"], linewidth=1)
        for place, point in row.items():
            _mark(axes, place, point, look)
    if named:
        axes.set_xticks(range(len(xs)), list(map(label, xs)))
    else:
        axes.set_xscale("log")
        ticks = _ticks(list(map(float, xs)))
        axes.set_xticks(ticks, list(map(number, ticks)))
        axes.set_xticks([], minor=True)
    if figure.chart == "log":
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
        axes.set_ylim(min(low, high / 5), high)
    else:
        axes.set_ylim(0, 105 if figure.unit == "%" else axes.get_ylim()[1] * 1.05)
    axes.yaxis.set(major_formatter=_NUMBERS, minor_formatter=NullFormatter())
    axes.set(xlabel=sweep.variable, ylabel=_caption(figure))


def _ticks(xs: list[float]) -> list[float]:
    """The values themselves where their labels have room, and otherwise round ones."""
    span = xs[-1] / xs[0]
    if all(b / a >= span ** (1 / _MOST_TICKS) for a, b in pairwise(xs)):
        return xs
    leading = (1,) if span > 300 else (1, 3) if span > 30 else (1, 2, 5) if span > 5 else (1, 1.5, 2, 3, 5, 7)
    rounded = (digit * 10.0**power for power in range(-2, 9) for digit in leading)
    return [tick for tick in rounded if xs[0] / 1.1 <= tick <= xs[-1] * 1.1]


def _bars(axes: Axes, report: Report, points: Points, sweep: Sweep, figure: Figure) -> None:
    [x], names = xs_of(points, sweep), series_of(report, points, sweep)
    for place, name in enumerate(names):
        point, colour = points.get(Key(sweep.name, name, x, figure.key)), _look(report, name)["color"]
        end, text = 0.0, "failed" if point else "not measured"
        if point and point.estimate:
            spread, leading = point.estimate.spread or 0, figure is sweep.figures[0]
            fill = "white" if leading and point.is_lower_bound else colour
            axes.barh(place, point.mean, 0.6, xerr=spread or None, color=fill, edgecolor=colour)
            end = point.mean + spread
            text = number(point.mean) + f" ({point.limit})" * bool(leading and point.limit)
        axes.annotate(text, (end, place), (4, 0), textcoords="offset points", va="center", in_layout=False)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.55), ylim=(len(names) - 0.5, -0.5), xlabel=_caption(figure))
    axes.xaxis.set_major_formatter(_NUMBERS)
    axes.locator_params(axis="x", nbins=4)
    if figure.unit == "%":
        axes.set(xlim=(0, 120), xticks=(0, 50, 100))
    axes.grid(False, axis="y")


def _mark(axes: Axes, place: float, point: Point, look: dict[str, Any]) -> None:
    if point.estimate is None:
        top = axes.get_xaxis_transform()
        axes.plot(place, 1, "x", color=look["color"], markeredgewidth=2, transform=top, clip_on=False)
        return
    spread, fill = point.estimate.spread or 0, "white" if point.is_lower_bound else look["color"]
    below = min(spread, point.mean * 0.9)  # a log scale has no room for zero
    axes.errorbar(place, point.mean, [[below], [spread]], markerfacecolor=fill, elinewidth=1, **look)


def _look(report: Report, name: str) -> dict[str, Any]:
    index = report.series.index(name)
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)], "ms": 5}


def _caption(figure: Figure) -> str:
    return f"{figure.label} ({figure.unit})"
