"""The command: run rows, keep their figures, print the table and draw the chart."""

import os
import platform as machine
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import click

from agentsvc_drivers.errors import one_line
from peers import blocks, chart, figures, fleets, forecasts, ios, lists
from peers.figures import Case, Figure
from peers.trial import Trial

_LINUX, _IOS, _SHAPES = ("linux_nftables", "linux_iptables"), ("cisco_ios",), ("hosts", "mixed")


class Row(NamedTuple):
    measure: Callable[[Trial], Iterator[Figure]]
    platforms: Sequence[str] = _LINUX
    shapes: Sequence[str] = _SHAPES


ROWS = {
    "block": Row(blocks.one_block),
    "among-addresses": Row(blocks.among_addresses),
    "among-policies": Row(blocks.among_policies, shapes=["mixed"]),
    "burst": Row(blocks.burst),
    "1000": Row(lists.thousand),
    "65000": Row(lists.sixty_five_thousand),
    "million": Row(lists.million),
    "compile": Row(lists.compiling, _LINUX + _IOS),
    "traffic": Row(lists.traffic),
    "ios-1000": Row(ios.thousand, _IOS, ["mixed"]),
    "ios-change": Row(ios.one_change, _IOS, ["mixed"]),
    "forecast": Row(forecasts.forecast, _LINUX + _IOS, ["mixed"]),
    "commands": Row(blocks.commands, shapes=["hosts"]),
    "fleet": Row(fleets.fleet, shapes=["hosts"]),
    "stores": Row(fleets.stores, ["linux_nftables"], ["mixed"]),
}


@click.command()
@click.option("--only", multiple=True, type=click.Choice(list(ROWS)), help="A row; may be repeated.")
@click.option("--platform", "platforms", multiple=True, type=click.Choice(_LINUX + _IOS))
@click.option("--shape", "shapes", multiple=True, type=click.Choice(_SHAPES))
@click.option("--patience", type=click.FloatRange(min=0), default=1.0, help="Times the time for more rounds.")
@click.option("--tiny", is_flag=True, help="One round of 30 addresses: it shows only that the rows work.")
@click.option("--show", is_flag=True, help="Measure nothing; print and draw what has been measured.")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), default="peers-results", show_default=True
)
def main(
    only: Sequence[str],
    platforms: Sequence[str],
    shapes: Sequence[str],
    patience: float,
    tiny: bool,
    show: bool,
    out: Path,
) -> None:
    """Time agentsvc beside other tools. Figures gather in OUT/results.json, and OUT/chart.svg shows them.

    It exits with 1 if a case could not be measured. A missed target is a result.

    \b
    Example:
      scripts/peers --only block --platform linux_nftables
    """
    out.mkdir(parents=True, exist_ok=True)
    results, ran = out / ("tiny.json" if tiny else "results.json"), []
    for name in () if show else only or ROWS:
        for platform, shape in product(ROWS[name].platforms, ROWS[name].shapes):
            if platform in (platforms or [platform]) and shape in (shapes or [shape]):
                ran.append(_run(name, Trial(platform, shape, out.resolve(), tiny, patience)))
                figures.store(results, ran[-1], list(ROWS))
    if not (ran or show):
        raise click.UsageError("no row has such a case")
    everything = figures.load(results)
    click.echo(figures.table(ran or everything))
    (out / ("tiny.svg" if tiny else "chart.svg")).write_text(chart.svg(everything), encoding="utf-8")
    raise SystemExit(any(case.error for case in ran))


def _run(name: str, trial: Trial) -> Case:
    case, started = Case(name, trial.platform, trial.shape, [], None, _conditions()), time.monotonic()
    try:
        case.figures.extend(ROWS[name].measure(trial))
    except Exception as error:  # the other cases are still worth having
        traceback.print_exc()
        case.error = one_line(f"{type(error).__name__}: {error}")
    case.conditions["seconds"] = round(time.monotonic() - started)
    click.echo(f"{name} ({case.label}) took {case.conditions['seconds']} s", err=True)
    return case


def _conditions() -> dict[str, Any]:
    describe = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    return {
        "at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "commit": subprocess.run(describe, capture_output=True, text=True).stdout.strip(),
        "machine": f"{os.cpu_count()} {machine.machine()} cores, Linux {machine.release()}",
        "load_before": round(os.getloadavg()[0], 2),
        "versions": {name: version(name) for name in ("aerleon", "napalm", "netmiko", "nornir", "scrapli")},
    }


if __name__ == "__main__":
    main(prog_name="scripts/peers")
