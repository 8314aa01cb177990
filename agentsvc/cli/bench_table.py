"""The results of `bench-deploy`, for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

from agentsvc.cli.common import before_and_after, print_table

Row = Mapping[str, Any]
_WHO = ("Platform", "Transport", "Agent")
_WIRE = {"seconds": ",.3f", "bytes_sent": ",", "bytes_total": ",", "mean_packet_bytes": ",.0f"}
_WIRE_HEADERS = ("Seconds", "Bytes\nsent", "Bytes\nin all", "Mean\npacket")


def print_results(rows: Sequence[Row], published: Sequence[Row], setup: str, remarks: Sequence[str]) -> None:
    """In two tables, so that they fit a terminal of 100 columns."""
    print_table(
        (*_WHO, "Rules", *_WIRE_HEADERS), ((*_who(row), f"{row['rules']:,}", *_wire(row)) for row in rows)
    )
    click.echo()
    print_table(
        (*_WHO, "CPU %\nidle > busy", "Latency ms\nbefore > after", "Mbit/s\nbefore > after", "Read\nback"),
        ((*_who(row), *_costs(row)) for row in rows),
    )
    if published:
        click.echo(f"\nPublished by {setup}")
        print_table(
            ("Agent", *_WIRE_HEADERS, "CPU %"), ((r["agent"], *_wire(r), r["cpu_percent"]) for r in published)
        )
    click.echo()
    for row in rows:
        reasons = {"failed": row["error"]} if row["error"] else dict(row["not_measured"])
        for when, reading in (row["probes"] or {}).items():
            reasons |= {f"{figure} {when}": reason for figure, reason in reading["not_measured"].items()}
        for what, reason in reasons.items():
            click.echo(f"{row['agent']} on {row['platform']} over {row['transport']}: {what}: {reason}")
    for remark in remarks:
        click.echo(remark)


def _who(row: Row) -> tuple[str, str, str]:
    return row["platform"] + " (emulated)" * row["emulated"], row["transport"], row["agent"]


def _wire(row: Row) -> list[str | None]:
    return [None if row[key] is None else format(row[key], form) for key, form in _WIRE.items()]


def _costs(row: Row) -> tuple[str | None, ...]:
    loads = ((row["cpu_percent"] or {}).get(key) for key in ("before", "mean"))
    return (
        " > ".join("-" if load is None else f"{load:.0f}" for load in loads),
        before_and_after(row["probes"], "latency_ms", ".3f"),
        before_and_after(row["probes"], "throughput_mbps", ",.0f"),
        "yes" if row["verified"] else "NO",
    )
