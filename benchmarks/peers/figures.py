"""What was measured against each target: the file that keeps it, and the table."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

from peers.trial import Samples

Kind = Literal["faster", "within", "share"]


@dataclass
class Figure:
    """`faster`: theirs / ours must reach the target. `share`: ours / theirs must. `within`: it must not."""

    work: str
    ours: float
    against: str
    theirs: float
    kind: Kind
    target: float | None  # None if it is only for information
    unit: str = "s"
    runs: Sequence[int] = (1, 1)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours if self.kind == "faster" else self.ours / self.theirs

    @property
    def margin(self) -> float | None:
        """1 or more if the target is met."""
        if self.target is None:
            return None
        return self.target / max(self.ratio, 1e-9) if self.kind == "within" else self.ratio / self.target

    @property
    def goal(self) -> str:
        return f"{'<=' if self.kind == 'within' else '>='} {self.target:g}x" if self.target else ""


def compare(
    work: str, samples: Samples, ours: str, against: str, kind: Kind, target: float | None, unit: str = "s"
) -> Figure:
    """Medians. The notes hold each side's range, and the phases that the service reported for its side."""
    own, other = samples[ours], samples[against]
    phases = {n.rpartition(": ")[2]: median(v) for n, v in samples.items() if n.startswith(f"{ours}: ")}
    notes = {"ours": [min(own), max(own)], "theirs": [min(other), max(other)], "timing_ms": phases}
    return Figure(
        work, median(own), against, median(other), kind, target, unit, (len(own), len(other)), notes
    )


def limit(work: str, ours: float, most: float, unit: str = "s", runs: int = 1) -> Figure:
    return Figure(work, ours, "the limit", most, "within", 1, unit, (runs, 0))


@dataclass
class Case:
    row: str
    platform: str
    shape: str
    figures: list[Figure]
    error: str | None
    conditions: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.platform.removeprefix('linux_')}, {self.shape}"


def load(path: Path) -> list[Case]:
    cases = json.loads(path.read_text())["cases"] if path.exists() else []
    return [Case(**case | {"figures": [Figure(**each) for each in case["figures"]]}) for case in cases]


def store(path: Path, case: Case, rows: Sequence[str]) -> None:
    """It takes the place of an earlier run of the same case."""
    cases = {(rows.index(c.row), c.platform, c.shape): c for c in (*load(path), case)}
    path.write_text(json.dumps({"cases": [asdict(cases[key]) for key in sorted(cases)]}, indent=1) + "\n")


def table(cases: Iterable[Case]) -> str:
    """In Markdown."""
    rows = [["Work", "Case", "agentsvc", "Against", "That", "Runs", "Ratio", "Target", "Result"]]
    for case in cases:
        for each in case.figures:
            ours, theirs = _amount(each.ours, each.unit), _amount(each.theirs, each.unit)
            result = "" if each.margin is None else "met" if each.margin >= 1 else "MISSED"
            runs = ", ".join(str(count) for count in each.runs if count)
            rows.append(
                [
                    each.work,
                    case.label,
                    ours,
                    each.against,
                    theirs,
                    runs,
                    f"{each.ratio:.2f}x",
                    each.goal,
                    result,
                ]
            )
        if case.error:
            rows.append([case.row, case.label, *[""] * 6, f"FAILED: {case.error}"])
    widths = [*(max(len(row[column]) for row in rows) for column in range(8)), 6]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _amount(value: float, unit: str) -> str:
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
