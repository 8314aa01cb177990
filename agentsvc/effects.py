"""What a change is likely to do to latency and throughput, from the probes that a device has had."""

from collections import deque
from collections.abc import Sequence
from itertools import combinations
from statistics import median
from typing import NamedTuple

from agentsvc.reports import Effect, Expected

_REACH = 2  # times the longest list that was probed


class Observation(NamedTuple):
    at: float
    depth: int  # how many rules a packet may have to walk
    latency_ms: float | None
    throughput_mbps: float | None


class Effects:
    """The time that a packet takes, and that a bit takes, each grow in step with the rules that it walks."""

    def __init__(self) -> None:
        self._by_depth: dict[int, deque[Observation]] = {}

    @property
    def observations(self) -> list[Observation]:
        return sorted((each for alike in self._by_depth.values() for each in alike), key=lambda each: each.at)

    def record(self, observation: Observation) -> None:
        alike = self._by_depth.setdefault(observation.depth.bit_length(), deque(maxlen=5))
        if not alike or observation.at > alike[-1].at:
            alike.append(observation)

    def expect(self, before: int, after: int) -> Expected | None:
        seen = self.observations
        latency = _line([(o.depth, o.latency_ms) for o in seen if o.latency_ms], before, after)
        slowness = _line([(o.depth, 1 / o.throughput_mbps) for o in seen if o.throughput_mbps], before, after)
        expected = Expected(
            latency_ms=latency and Effect(before=round(latency[0], 3), after=round(latency[1], 3)),
            throughput_mbps=slowness
            and Effect(before=round(1 / slowness[0], 1), after=round(1 / slowness[1], 1)),
        )
        return expected if latency or slowness else None


def _line(points: Sequence[tuple[int, float]], *depths: int) -> tuple[float, float] | None:
    """The values at two depths, on the median slope between points that lie well apart."""
    if not points or max(depths) > _REACH * max(depth for depth, _ in points) + 10:
        return None
    span = max(points)[0] - min(points)[0]
    slopes = [
        (y - b) / (x - a) for (a, b), (x, y) in combinations(points, 2) if abs(x - a) > max(10, span / 2)
    ]
    if not slopes and any(abs(depth - points[-1][0]) > 10 + depth / 10 for depth in depths):
        return None
    slope = max(0, median(slopes or [0]))
    nearest = sorted(points, key=lambda point: abs(point[0] - depths[0]))[:5]
    base = max(median(y - slope * x for x, y in nearest), min(y for _, y in points) / 2)
    return base + slope * depths[0], base + slope * depths[1]
