"""What repeated runs say: a trimmed mean, its spread, and whether two of them really differ."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

TRIM_FROM = 5  # with fewer runs, too little would be left
# Student's t for 95%, two-sided, by degrees of freedom. Between two rows, the more cautious one holds.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 8: 2.31, 10: 2.23, 15: 2.13, 30: 2.04}


class Estimate(NamedTuple):
    mean: float
    spread: float | None  # the standard deviation of the runs that were kept
    variance: float  # of the mean itself
    kept: int


def estimate(runs: Sequence[float]) -> Estimate:
    """The mean without the highest and the lowest run."""
    kept = clipped = sorted(runs)
    if len(runs) >= TRIM_FROM:
        kept = kept[1:-1]
        clipped = [kept[0], *kept, kept[-1]]
    if (count := len(kept)) == 1:
        return Estimate(kept[0], None, math.inf, 1)
    variance = statistics.variance(clipped) * (len(runs) - 1) / (count * (count - 1))
    return Estimate(statistics.fmean(kept), statistics.stdev(kept), variance, count)


def margin(one: Estimate, other: Estimate) -> float:
    """By how much noise may have moved the gap between two means: Yuen's interval, at 95%."""
    if (variance := one.variance + other.variance) in (0, math.inf):
        return variance
    freedom = variance**2 / sum(each.variance**2 / (each.kept - 1) for each in (one, other))
    return _T[max(row for row in _T if row <= freedom + 1e-9)] * math.sqrt(variance)


def differ(one: Estimate, other: Estimate, resolution: float = 0) -> bool | None:
    """By more than the noise, and than the tool can resolve. None if a single run cannot tell."""
    if min(one.kept, other.kept) == 1:
        return None
    return abs(one.mean - other.mean) > max(resolution, margin(one, other))
