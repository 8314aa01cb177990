"""A report's files: JSON and CSV for programs, and one page that needs nothing else."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agentsvc_benchmarks.report import model
from agentsvc_benchmarks.report.model import Report


def as_data(report: Report) -> dict[str, Any]:
    results = [
        key._asdict()
        | {
            "unit": point.figure.unit,
            "mean": point.estimate and round(point.estimate.mean, 6),
            "spread": point.estimate and point.estimate.spread and round(point.estimate.spread, 6),
            "runs": point.runs,
            "failed": len(point.failures),
            "failure": next(iter(point.failures), None),
            "limit": point.limit,
            "against_baseline": point.against_baseline,
        }
        for key, point in report.points().items()
    ]
    runs = [
        {"sweep": run.sweep, "series": run.series, "x": run.x, "repetition": run.repetition, "figure": figure}
        | {"value": run.reading.values.get(figure), "failure": run.reading.failures.get(figure)}
        | {"limit": run.reading.limit}
        for run in report.runs
        for figure in (*run.reading.values, *run.reading.failures)
    ]
    plain = ("experiment", "study", "complete", "answers", "conclusions", "checks", "remarks", "setup")
    return {name: getattr(report, name) for name in plain} | {
        "findings": [finding._asdict() for finding in report.findings],
        "sweeps": list(map(asdict, report.sweeps)),
        "results": results,
        "runs": runs,
    }


def write_data(report: Report, folder: Path) -> None:
    """Quick enough to call between trials, so that even a killed run leaves its figures."""
    data, draft = as_data(report), folder / "results.json.new"
    draft.write_text(json.dumps(data, indent=1))
    draft.replace(folder / "results.json")
    for name in ("results", "runs"):
        _write_csv(folder / f"{name}.csv", data[name])


def write_all(report: Report, folder: Path) -> None:
    import jinja2

    from agentsvc_benchmarks.report import charts

    write_data(report, folder)
    points = report.points()
    drawn = {"tradeoff": charts.tradeoff_chart(report, points) if points else None}
    drawn |= {sweep.name: charts.sweep_chart(report, points, sweep) for sweep in report.sweeps}
    svgs = {name: svg[svg.index("<svg") :] for name, svg in drawn.items() if svg}
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    page = pages.get_template("page.html").render(report=report, points=points, charts=svgs, model=model)
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "charts").mkdir(exist_ok=True)
    for name, svg in svgs.items():
        (folder / "charts" / f"{name}.svg").write_text(svg, encoding="utf-8")


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*map(list, rows[:1]), *(map(_as_text, row.values()) for row in rows)])


def _as_text(cell: object) -> object:
    """A device's words must not become a spreadsheet's formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
