"""Judging a change by the probes before and after it."""

from collections.abc import Iterator, Sequence

from agentsvc.reports import ProbeReading
from agentsvc_drivers.device import Guard


def most_lenient(readings: Sequence[ProbeReading]) -> ProbeReading:
    """The worst figures that were measured, so that one lucky reading does not set the bar."""
    latencies = [each.latency_ms for each in readings if each.latency_ms is not None]
    throughputs = [each.throughput_mbps for each in readings if each.throughput_mbps is not None]
    figures = {"latency_ms": max(latencies, default=None), "throughput_mbps": min(throughputs, default=None)}
    missing = {name: why for name, why in readings[-1].not_measured.items() if figures[name] is None}
    return readings[-1].model_copy(update=figures | {"not_measured": missing})


def breaches(guard: Guard, before: ProbeReading, after: ProbeReading) -> dict[str, str]:
    """For each figure that breaks the guard, how."""
    return dict(_breaches(guard, before, after))


def _breaches(guard: Guard, before: ProbeReading, after: ProbeReading) -> Iterator[tuple[str, str]]:
    for figure, why in after.not_measured.items():
        if getattr(before, figure) is not None:
            yield figure, f"the {figure.partition('_')[0]} probe worked before, and now fails: {why}"
    old, new, most = before.latency_ms, after.latency_ms, guard.max_latency_increase_ms
    if old is not None and new is not None and most is not None and new - old > most:
        yield "latency_ms", f"latency rose from {old:g} to {new:g} ms, by more than {most:g}"
    old, new, least = before.throughput_mbps, after.throughput_mbps, guard.min_throughput_ratio
    if old and new is not None and least and new < old * least:
        yield "throughput_mbps", f"throughput fell from {old:g} to {new:g} Mbit/s, below {least:g} of it"
