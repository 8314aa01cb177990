"""Finding by bisection the highest load that a firewall keeps up with."""

import math
from collections import Counter
from collections.abc import Callable

from agentsvc_benchmarks.report.model import RANGE, Reading, Report, Run, Sweep, number
from agentsvc_drivers.probes import ProbeFailed

KNEE = "knee"
TRIALS = "Every load that the search tried. Most were tried once, and those near the knee more often."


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
    """A trial's reading has a `limit` if the load was too much. Every trial is kept, in `steps`."""

    def __init__(
        self,
        report: Report,
        steps: Sweep,
        trial: Callable[[float], Reading],
        span: tuple[float, float],
        step: float,
        at_top: str = RANGE,
    ) -> None:
        """From the top of `span` down, loads are each smaller by the share `step`. Ints stay whole."""
        low, high = span
        count = int(math.log(low / high, 1 - step)) + 1
        loads = (float(f"{high * (1 - step) ** index:.3g}") for index in range(count))
        self._loads = sorted({round(load) if isinstance(low, int) else load for load in loads})
        self._report, self._steps, self._trial, self._at_top = report, steps, trial, at_top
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

        guess = self._last.get(arm, next(reversed(self._last.values()), None))  # at first, the last arm's
        found = self._last[arm] = last_that_holds(len(self._loads), holds, guess)
        if found < 0:
            raise ProbeFailed(f"even {number(self._loads[0])} was too much ({readings[0].limit})")
        limit = readings[found + 1].limit if found + 1 in readings else self._at_top
        return Reading({KNEE: self._loads[found]} | readings[found].values, limit=limit)
