"""The runner that the studies share: apply each set of rules in turn, measure, and restore."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from agentsvc_benchmarks.firewall.capture import Capture
from agentsvc_benchmarks.report.model import (
    NO_RULES,
    Finding,
    Holds,
    NotMeasured,
    Points,
    Reading,
    Report,
    Run,
    Sweep,
    X,
)
from agentsvc_drivers.errors import Refused
from agentsvc_drivers.probes import ProbeFailed

T = TypeVar("T")
_SWITCH_SECONDS = 0.7


class Options(NamedTuple):
    """None leaves it to the study."""

    quick: bool = False
    repetitions: int | None = None
    seconds: float | None = None
    rules: int | None = None
    link_bits: int | None = None
    capture: Capture | None = None

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full


class Arm(NamedTuple):
    """One set of rules, in force for as long as its block lasts."""

    name: str
    applied: Callable[[], AbstractContextManager[object]]


BASELINE = Arm(NO_RULES, nullcontext)


@dataclass
class Task:
    sweep: Sweep
    xs: Sequence[X]
    measure: Callable[[str, Any], Reading]  # is given the arm's name and an x
    seconds: float  # roughly, for each x
    arms: Sequence[Arm]
    most_repetitions: int | None = None  # for long trials, unless the user asks for more


@dataclass
class Plan:
    tasks: list[Task]
    repetitions: int
    conclusions: Sequence[Callable[[Points], str]] = ()
    findings: Mapping[str, Callable[[Points], tuple[str, Holds]]] = field(default_factory=dict)


class Watcher(Protocol):
    def begin(self, total: float) -> None: ...

    def show(self, text: str) -> None:
        """Called between trials, when nothing is being timed."""

    def advance(self, amount: float) -> None: ...


def run(plan: Plan, report: Report, options: Options, watcher: Watcher) -> None:
    """Fill in the report as the trials end, so that it is of use whenever this stops."""
    repetitions = options.repetitions or plan.repetitions
    arms = list({arm.name: arm for task in plan.tasks for arm in task.arms}.values())
    report.series = [arm.name for arm in arms]
    report.sweeps[:0] = [task.sweep for task in plan.tasks]
    report.setup["Repetitions"] = (
        f"up to {repetitions}, interleaved: each round applies every set of rules once"
    )
    visits = list(_visits(plan.tasks, arms, repetitions, capped=not options.repetitions))
    watcher.begin(sum(_SWITCH_SECONDS + sum(t.seconds * len(t.xs) for t in tasks) for *_, tasks in visits))
    for repetition, arm, tasks in visits:
        watcher.show(f"round {repetition} of {repetitions}: {arm.name}")
        with ExitStack() as stack:
            refusal = None
            try:
                stack.enter_context(arm.applied())
            except Refused as error:
                refusal = f"the rules were not applied: {error}"
                if (remark := f"With {arm.name}, {refusal}") not in report.remarks:
                    report.remarks.append(remark)
                report.check(f"The device takes the rules ({arm.name})", False)
            watcher.advance(_SWITCH_SECONDS)
            for task in tasks:
                for x in task.xs:
                    reading = failed(task.sweep, refusal) if refusal else _measure(task, arm, x)
                    report.runs.append(Run(task.sweep.name, arm.name, x, repetition, reading))
                    watcher.advance(task.seconds)
    _conclude(plan, report)


def failed(sweep: Sweep, reason: str) -> Reading:
    return Reading(failures={figure.key: reason for figure in sweep.figures})


def verdict(*parts: bool | None) -> Holds:
    """Of a finding made of these parts. None is a part that the runs cannot decide."""
    if None in parts:
        return "undecided"
    return "holds" if all(parts) else "partly" if any(parts) else "does not hold"


def opposite(part: bool | None) -> bool | None:
    return None if part is None else not part


def _visits(
    tasks: Sequence[Task], arms: list[Arm], repetitions: int, capped: bool
) -> Iterator[tuple[int, Arm, list[Task]]]:
    """Each round starts with another arm, so that a drift of the machine favours none."""
    for done in range(repetitions):
        due = [task for task in tasks if not capped or done < (task.most_repetitions or repetitions)]
        first = done % len(arms)
        for arm in arms[first:] + arms[:first]:
            if own := [task for task in due if arm in task.arms]:
                yield done + 1, arm, own


def _measure(task: Task, arm: Arm, x: X) -> Reading:
    try:
        return task.measure(arm.name, x)
    except ProbeFailed as error:
        return failed(task.sweep, str(error))


def _conclude(plan: Plan, report: Report) -> None:
    points = report.points()
    for conclusion in plan.conclusions:
        try:
            report.conclusions.append(conclusion(points))
        except NotMeasured as error:
            report.conclusions.append(f"No conclusion, since a measurement is missing: {error}")
            report.check("Every conclusion has its measurements", False)
    for published, judge in plan.findings.items():
        try:
            report.findings.append(Finding(published, *judge(points)))
        except NotMeasured as error:
            report.findings.append(Finding(published, f"Not measured: {error}", "undecided"))
    report.complete = True
