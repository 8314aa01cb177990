"""Finding by bisection the highest load that a firewall keeps up with."""

import math
from collections import Counter
from collections.abc import Callable

from agentsvc_benchmarks.report.model import RANGE, Reading, Report, Run, Sweep, number
from agentsvc_drivers.probes import ProbeFailed

KNEE = "knee"


def last_that_holds(count: int, holds: Callable[[int], bool], guess: int | None = None) -> int:
    """An index below `count`, or -1. A good guess saves most of the trials, and a bad one costs a few."""
    low, high = -1, count
    if guess is not None:
        index, stride = max(guess, 0), 1
        while low < index < high:
            if holds(index):
                low, index = index, index + stride
            else:
                high, index = index, index - stride
            stride *= 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


class Search:
    """A trial gives a reading whose `limit` is set if the load was too much. Every trial is kept in `steps`."""

    def __init__(
        self,
        report: Report,
        steps: Sweep,
        trial: Callable[[float], Reading],
        span: tuple[float, float],
        step: float,
    ) -> None:
        """Loads go down from the top of `span`, each smaller by the share `step`."""
        low, high = span
        count = int(math.log(low / high, 1 - step)) + 1
        self._loads = sorted({float(f"{high * (1 - step) ** index:.3g}") for index in range(count)})
        self._report, self._steps, self._trial = report, steps, trial
        self._last: dict[str, int] = {}
        self._searches = Counter[str]()
        report.sweeps.append(steps)

    def __call__(self, arm: str, _: object) -> Reading:
        """The knee, with the other figures as they were at it, and what gave out just above it."""
        readings: dict[int, Reading] = {}
        self._searches[arm] += 1

        def holds(index: int) -> bool:
            reading = readings[index] = self._trial(self._loads[index])
            self._report.runs.append(
                Run(self._steps.name, arm, self._loads[index], self._searches[arm], reading)
            )
            return reading.limit is None

        found = self._last[arm] = last_that_holds(len(self._loads), holds, self._last.get(arm))
        if found < 0:
            raise ProbeFailed(f"even {number(self._loads[0])} was too much ({readings[0].limit})")
        limit = readings[found + 1].limit if found + 1 in readings else RANGE
        return Reading({KNEE: self._loads[found]} | readings[found].values, limit=limit)
