"""A flood is detected, weighed, blocked and forgotten, on the lab. It needs root."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
from agents import decide, detect
from matplotlib.figure import Figure
from traffic import ATTACKER, CLIENT, DEVICE, FLOOD_MBPS, LINK_MBPS, SERVER, Arrival, Traffic

from agentsvc.client import Client
from agentsvc_benchmarks.lab import Lab
from agentsvc_benchmarks.lab.sandbox import LabError
from agentsvc_benchmarks.lab.serving import serving

_QUIET_SECONDS, _BLOCK_SECONDS, _BIN_SECONDS = 1, 2.5, 0.1


@contextmanager
def service(lab: Lab) -> Iterator[Client]:
    """`agentsvc serve` on the lab's service host, and a client with an agent's token."""
    with lab.entered(), serving(lab.inventory) as (url, admin_token), Client(url, admin_token) as admin:
        token = admin.call("POST", "/tokens", json={"name": "decider", "role": "agent"})["token"]
        with Client(url, token) as agent:
            for number in range(1, 6):  # a service in use has made changes, and forecasts from those
                agent.block(f"198.18.255.{2 * number}", probe=False)
            yield agent


def play(client: Client, traffic: Traffic) -> tuple[list[tuple[float, str]], dict[str, float]]:
    """The timeline, and the moments in it that have names."""
    timeline, moments, calm = list[tuple[float, str]](), dict[str, float](), threading.Event()

    def say(text: str, name: str | None = None) -> None:
        timeline.append((time.monotonic(), text))
        if name:
            moments[name] = timeline[-1][0]

    expiries = client.events(kinds="expire", patience=5)
    time.sleep(0.5)  # for the upload to reach its pace
    say(f"{CLIENT} uploads to {SERVER}, behind a {LINK_MBPS} Mbit/s link", "start")
    time.sleep(_QUIET_SECONDS)
    say(f"{ATTACKER} floods it at {FLOOD_MBPS} Mbit/s", "flood")
    traffic.flood(until=calm)
    finding = detect(traffic.arrivals)
    say(f"the detector sees {finding.mbps:.0f} Mbit/s of UDP from {finding.attacker}")
    policy = decide(client, finding, _BLOCK_SECONDS, say)
    with expiries:
        say(f"decision: deny {policy['rules'][0]['source']} for {_BLOCK_SECONDS} s", "decision")
        if (status := client.apply(policy, probe=False)["deployment"]["status"]) != "enforced":
            raise click.ClickException(f"the block is {status}")
        say("enforced, and read back", "enforced")
        time.sleep(max(0, moments["decision"] + _BLOCK_SECONDS - 0.5 - time.monotonic()))
        calm.set()
        say("the attacker gives up", "calm")
        client.wait(next(expiries)["detail"]["deployment"])
    say("the block has expired", "expired")
    traffic.knock()
    time.sleep(0.3)
    moments["end"] = time.monotonic()
    return timeline, moments


def throughput(arrivals: Sequence[Arrival], source: str, start: float, stop: float) -> float:
    return (
        sum(a.size for a in arrivals if a.source == source and start <= a.at < stop) * 8e-6 / (stop - start)
    )


def draw(arrivals: Sequence[Arrival], moments: dict[str, float], path: Path) -> None:
    figure, start = Figure(figsize=(9, 3.5), layout="constrained"), moments["start"]
    axes = figure.subplots()
    edges = [n * _BIN_SECONDS for n in range(int((moments["end"] - start) / _BIN_SECONDS) + 1)]
    for source, label in ((CLIENT, "good client"), (ATTACKER, "flood")):
        rates = [throughput(arrivals, source, start + t, start + t + _BIN_SECONDS) for t in edges[:-1]]
        axes.stairs(rates, edges, baseline=None, label=label, linewidth=2)
    for name in ("flood", "decision", "expired"):
        axes.axvline(moments[name] - start, color="grey", linestyle=":")
        axes.text(moments[name] - start, 1.02, name, transform=axes.get_xaxis_transform(), ha="center")
    axes.set(xlabel="seconds", ylabel="Mbit/s that reach the server")
    figure.legend(loc="outside right upper")
    figure.savefig(path)


@click.command(help=__doc__)
@click.option("--chart", type=click.Path(dir_okay=False, path_type=Path), default="closed-loop.svg")
@click.option("--json", "as_json", is_flag=True, help="Print the figures and the timeline as JSON.")
def main(chart: Path, as_json: bool) -> None:
    try:
        with Lab([DEVICE]) as lab, service(lab) as client, Traffic(lab) as traffic:
            timeline, at = play(client, traffic)
    except LabError as error:
        raise click.ClickException(str(error)) from None
    arrivals = traffic.arrivals
    # A lab link forwards within the sending call, so a packet meets the firewall as it is sent.
    let_through = [a.sent_at for a in arrivals if a.sent_at and a.sent_at < at["expired"]]
    last_arrival = max(a.at for a in arrivals if a.sent_at and a.sent_at < at["expired"])
    timeline.append((max(let_through), "the last attack packet gets through the firewall"))
    timeline += [
        (a.at, f"{ATTACKER} can reach the server again")
        for a in arrivals
        if a.source == ATTACKER and a.at > at["expired"]
    ]
    phases = {"before": ("start", "flood"), "flooded": ("flood", "decision"), "blocked": ("enforced", "calm")}
    figures: dict[str, Any] = {
        "decision_to_last_packet_ms": (max(let_through) - at["decision"]) * 1000,
        "decision_to_last_arrival_ms": (last_arrival - at["decision"]) * 1000,
        "decision_to_reply_ms": (at["enforced"] - at["decision"]) * 1000,
        "packets_after_reply": sum(sent > at["enforced"] for sent in let_through),
        "good_client_mbps": {
            name: throughput(arrivals, CLIENT, at[a], at[b]) for name, (a, b) in phases.items()
        },
        "timeline": [(round(moment - at["start"], 4), text) for moment, text in sorted(timeline)],
    }
    draw(arrivals, at, chart)
    if as_json:
        click.echo(json.dumps(figures, indent=2))
        return
    rates = ", ".join(f"{rate:.1f} {phase}" for phase, rate in figures["good_client_mbps"].items())
    click.echo("\n".join(f"{seconds:7.4f} s  {text}" for seconds, text in figures["timeline"]))
    click.echo(
        f"\nDecision to the last attack packet let through: {figures['decision_to_last_packet_ms']:.1f} ms"
    )
    click.echo(
        f"The link's queue was clear of the flood after {figures['decision_to_last_arrival_ms']:.1f} ms"
    )
    click.echo(f"The good client's Mbit/s: {rates}; drawn in {chart}")


if __name__ == "__main__":
    main()
