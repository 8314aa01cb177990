"""How long a push will take on one device, from the pushes that it has had."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import numpy

from agentsvc.reports import Prediction
from agentsvc_drivers.driver import Work

_KEPT = 16  # for each kind and each doubling of size, so that a flood of small pushes displaces no large one
_RECENT = 5  # of those, how many correct the fit for the device's present state
_REFIT_EVERY = 50  # pushes of a size that is well known
_SMALL, _SMALL_REFITS = 3, (0, 1, 4, 13)  # a fit costs as much as a push of one block, so those cause few
_FEWEST_ERRORS = 12  # with fewer, the interval is a factor of two each way
_TAIL = 0.03  # the share of past errors that the interval leaves out at each end
_REACH = 4  # a size is known if one within this factor of it has been measured


class Sample(NamedTuple):
    at: float
    kind: str
    lines: int
    rules: int
    depth: int
    weight: int
    ms: float
    error: float | None  # the logarithm of the time over what was predicted, if its size was known

    @classmethod
    def of(cls, work: Work, weight: int, ms: float) -> "Sample":
        """Only a withdrawal has no weight. Taking lines away has other costs than adding them."""
        kind = work.kind if weight else f"{work.kind}, withdrawal"
        return cls(time.time(), kind, work.lines, work.rules, work.depth, weight, ms, None)

    @property
    def size(self) -> int:
        return 1 + self.lines + self.rules

    @property
    def features(self) -> tuple[int, ...]:
        return 1, self.lines, self.rules, self.depth, self.weight


class _Fit(NamedTuple):
    costs: Sequence[float]  # of each feature
    smallest: Sample
    largest: Sample
    low: float  # as factors
    high: float

    def ms(self, sample: Sample) -> float:
        return sum(map(float.__mul__, self.costs, sample.features))


class Forecast:
    def __init__(self) -> None:
        self._samples: defaultdict[str, dict[int, deque[Sample]]] = defaultdict(dict)  # by kind and size
        self._fits: dict[str | None, _Fit] = {}
        self._recorded = 0
        self.is_saved = True

    @property
    def samples(self) -> list[Sample]:
        return [sample for sizes in self._samples.values() for alike in sizes.values() for sample in alike]

    def merge(self, samples: Iterable[Sample]) -> None:
        everything = sorted({*self.samples, *samples}, key=lambda sample: sample.at)
        self._samples.clear()
        self._fits.clear()
        for sample in everything:
            self._alike(sample).append(sample)

    def predict(self, work: Work, weight: int) -> Prediction | None:
        """`weight` is how much was to be read and compiled, which may be more than is sent."""
        estimate = self._estimate(Sample.of(work, weight, 0))
        return estimate and Prediction(
            **{k: round(ms, 2) for k, ms in zip(("low", "median", "high"), estimate[:3], strict=True)}
        )

    def record(self, work: Work, weight: int, ms: float) -> None:
        sample = Sample.of(work, weight, ms)
        if (estimate := self._estimate(sample)) and estimate[3]:
            sample = sample._replace(error=math.log(ms / estimate[1]))
        alike, self._recorded, self.is_saved = self._alike(sample), self._recorded + 1, False
        is_news = len(alike) < _KEPT and (sample.size > _SMALL or len(alike) in _SMALL_REFITS)
        alike.append(sample)
        if self._recorded % _REFIT_EVERY == 0:
            self._fits.clear()
        elif is_news:
            self._fits = {kind: fit for kind, fit in self._fits.items() if kind not in (sample.kind, None)}
        self._fit(sample.kind)  # now, so that the next push need not wait for it

    def _alike(self, sample: Sample) -> deque[Sample]:
        return self._samples[sample.kind].setdefault(sample.size.bit_length(), deque(maxlen=_KEPT))

    def _estimate(self, new: Sample) -> tuple[float, float, float, bool] | None:
        """Low, median and high, and whether pushes like it have been measured."""
        if not self._samples:
            return None
        sizes = self._samples.get(new.kind)
        fit = self._fit(new.kind if sizes else None)
        ms = fit.ms(new)
        if alike := sizes and sizes.get(new.size.bit_length()):
            ms *= median([1, *(each.ms / fit.ms(each) for each in list(alike)[-_RECENT:])])
        nearest = min(max(new.size, fit.smallest.size), fit.largest.size)
        if sizes and 1 / _REACH <= new.size / nearest <= _REACH:
            return ms * fit.low, ms, ms * fit.high, True
        # Beyond the measurements, the time could be all fixed cost, or all cost a line.
        known = fit.ms(fit.largest if new.size > nearest else fit.smallest) if new.size != nearest else ms
        least, most = sorted((known, known * new.size / nearest))
        if fit.largest.size < _REACH * fit.smallest.size:
            ms = math.sqrt(least * most)
        return min(least, ms) / 2, ms, max(most, ms) * 2, False

    def _fit(self, kind: str | None) -> _Fit:
        """Of one kind of push, or of all."""
        if kind not in self._fits:
            everything = self.samples
            own = sorted((s for s in everything if kind in (s.kind, None)), key=lambda sample: sample.size)
            spreads = ([s.error for s in some if s.error is not None] for some in (own, everything))
            errors = next((found for found in spreads if len(found) >= 4 * _FEWEST_ERRORS), None)
            errors = errors or [s.error for s in everything if s.error is not None]
            low, high = (
                numpy.exp(numpy.quantile(errors, (_TAIL, 1 - _TAIL))).tolist()
                if len(errors) >= _FEWEST_ERRORS
                else (0.5, 2)
            )
            self._fits[kind] = _Fit(_costs(own), own[0], own[-1], min(low, 0.9), max(high, 1.1))
        return self._fits[kind]


def _costs(samples: Sequence[Sample]) -> list[float]:
    """Least squares on the relative error, with no cost below zero, and with less say for outliers."""
    rows = numpy.array([sample.features for sample in samples]) / numpy.array([[s.ms] for s in samples])
    scales = numpy.maximum(numpy.linalg.norm(rows, axis=0), 1e-12)
    rows, say = rows / scales, numpy.ones(len(samples))
    for _ in range(3):
        used = numpy.ones(len(scales))
        while (costs := used * numpy.linalg.lstsq(rows * used * say[:, None], say, rcond=1e-3)[0]).min() < 0:
            used[costs.argmin()] = 0
        say = numpy.maximum(abs(rows @ costs - 1), 0.05) ** -0.5
    fixed, *others = (costs / scales).tolist()
    return [max(fixed, min(sample.ms for sample in samples) / 100), *others]
