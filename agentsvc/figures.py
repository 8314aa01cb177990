"""The figures of one push, as they go into its results."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from agentsvc.deployments import Job
from agentsvc.reports import Bytes, Timing
from agentsvc_drivers.cpu import CpuLoad
from agentsvc_drivers.transports.stream import Traffic


class Figures:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.traffic: Traffic | None = None
        self.load = CpuLoad()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def fill(self, job: Job, why_no_cpu: str) -> None:
        result = job.result
        seconds, traffic = (
            dict.fromkeys(("compile", "connect", "push", "verify"), 0.0) | self.seconds,
            self.traffic,
        )
        waited = queued = max(0, self._started - job.queued_at)
        for earlier in job.spent:
            traffic = traffic and earlier.traffic and traffic.plus(earlier.traffic)
            for name, value in earlier.seconds.items():
                seconds[name], queued = seconds[name] + value, max(0, queued - value)
        seconds["accept"], seconds["queued"] = job.accept_seconds, queued
        seconds["total"] = job.accept_seconds + waited + time.perf_counter() - self._started
        result.timing_ms = Timing(**{name: round(1000 * value, 2) for name, value in seconds.items()})
        if traffic:
            result.bytes = Bytes(**traffic._asdict())
        else:
            result.not_measured["bytes"] = "this transport opens connections whose bytes cannot be counted"
        result.cpu_percent = job.load if job.load and job.load.samples > self.load.samples else self.load
        for figure in ("before", "mean"):
            if getattr(result.cpu_percent, figure) is None:
                result.not_measured[f"cpu_percent.{figure}"] = why_no_cpu
