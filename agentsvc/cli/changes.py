"""Commands that ask the service for a change."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import click

from agentsvc.cli.analysis import change_lines
from agentsvc.cli.common import (
    before_and_after,
    connect,
    duration,
    option,
    print_json,
    reading,
    service_options,
    together,
)
from agentsvc.cli.importing import column_option, read_as_policy
from agentsvc_drivers.errors import NOT_ASKED
from agentsvc_policies.errors import InputError, Problem

Json = Mapping[str, Any]

_TRAFFIC = ("latency_ms", ".2f", "latency {} ms"), ("throughput_mbps", ",.0f", "{} Mbit/s")

change_options = together(
    option(
        "--wait",
        type=click.FloatRange(0, 3600),
        default=30,
        show_default=True,
        help="Seconds to wait for devices.",
    ),
    option("--dry-run", is_flag=True, help="Show what would be sent, and its forecast. Changes nothing."),
    option("--probe/--no-probe", default=None, help="Probe before and after.  [default: all but blocks]"),
    click.option(
        "--confirm",
        metavar="DURATION",
        callback=lambda _, __, value: value and duration("--confirm", value),
        help="Roll back unless `agentsvc confirm` follows within this time, like 90s or 5m.",
    ),
    service_options,
)
claim_options = together(
    option("--tag", default="default", help="Keeps your reasons for blocking one address apart."),
    option(
        "--destination/--source", default=None, help="Traffic to the address, or from it.  [default: source]"
    ),
)


@click.command()
@click.argument("file", type=click.File("rb"))
@change_options
def apply(file: IO[bytes], url: str, token: str | None, folder: Path, as_json: bool, **options: Any) -> None:
    """Store and deploy a policy file (YAML or JSON; - for standard input).

    \b
    Example:
      agentsvc apply policies/examples/ssh-scanners.yaml --dry-run
    """
    from agentsvc.client import ApiError

    with reading(file.name):
        try:
            reply = connect(url, token, folder).apply(file.read(), **options)
        except ApiError as error:
            if error.status != 422:
                raise
            raise InputError(
                *(Problem(e["cause"], (e["field"],), e["line"]) for e in error.problem["errors"])
            ) from None
    _finish(reply, [reply], as_json)


@click.command()
@click.argument("name")
@change_options
def withdraw(name: str, url: str, token: str | None, folder: Path, as_json: bool, **options: Any) -> None:
    """Take a policy off its devices.

    \b
    Example:
      agentsvc withdraw ssh-scanners
    """
    reply = connect(url, token, folder).withdraw(name, **options)
    _finish(reply, [reply], as_json)


@click.command()
@click.argument("name")
@click.option("--version", type=click.IntRange(1), help="Default: the last that differs from the newest.")
@change_options
def rollback(name: str, url: str, token: str | None, folder: Path, as_json: bool, **options: Any) -> None:
    """Return a policy to an earlier version.

    \b
    Example:
      agentsvc rollback ssh-scanners --version 1
    """
    reply = connect(url, token, folder).roll_back(name, **options)
    _finish(reply, [reply], as_json)


@click.command()
@click.argument("deployment")
@service_options
def confirm(deployment: str, url: str, token: str | None, folder: Path, as_json: bool) -> None:
    """Keep a change that was made with --confirm.

    \b
    Example:
      agentsvc confirm 0664a1c2b7e3f09a41c7
    """
    report = connect(url, token, folder).confirm(deployment)
    print_json(report) if as_json else click.echo(
        f"{report['policy']} version {report['version']}: confirmed"
    )


@click.command()
@click.argument("addresses", metavar="[ADDRESS]...", nargs=-1)
@click.option("--file", type=click.File("rb"), help="A block list. It becomes one policy, list-TAG-FILE.")
@column_option
@claim_options
@option("--ttl", help="Seconds, or like 90s, 15m, 4h, 30d.  [default: no expiry]")
@option("--target", "targets", multiple=True, help="A device or group; may be repeated.  [default: all]")
@change_options
def block(
    addresses: list[str], url: str, token: str | None, folder: Path, as_json: bool, **options: Any
) -> None:
    """Deny addresses, prefixes or ranges. Exits 1 unless enforced and unshadowed.

    \b
    Example:
      agentsvc block 198.51.100.7 2001:db8::/48 --ttl 15m
      agentsvc block --file drop.txt --ttl 1d
    """
    file, column = options.pop("file"), options.pop("column")
    if bool(file) == bool(addresses):
        raise click.UsageError("give either addresses or --file")
    destination = options.pop("destination")
    claim = {key: options.pop(key) for key in ("tag", "ttl")} | {"destination": bool(destination)}
    claim["targets"] = options.pop("targets") or None
    if file:
        side = None if destination is None else "destination" if destination else "source"
        policy = read_as_policy(file, format="blocklist", targets=claim["targets"], side=side, column=column)
        policy["name"] = f"list-{claim['tag']}-{policy['name']}"[:200]
        policy |= {"ttl": claim["ttl"]} if claim["ttl"] else {}
        body: Json = {"replies": [connect(url, token, folder).apply(policy, **options)]}
    else:
        body = connect(url, token, folder).block(addresses, claim, **options)
    _finish(body, body["replies"], as_json)
    if any(reply["shadowed_by"] for reply in body["replies"]):
        raise SystemExit(1)


@click.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@claim_options
@change_options
def unblock(
    addresses: list[str], url: str, token: str | None, folder: Path, as_json: bool, **options: Any
) -> None:
    """Lift your own blocks of addresses, and list the blocks that remain.

    \b
    Example:
      agentsvc unblock 198.51.100.7
    """
    options["destination"] = bool(options["destination"])
    body = connect(url, token, folder).unblock(addresses, **options)
    tag, remaining = options["tag"], body["remaining"]
    after = [f"{address}: you have no block of it with the tag {tag}" for address in body["not_claimed"]]
    after += (f"still blocked by {each['name']} of {each['owner']}{_until(each)}" for each in remaining)
    _finish(body, body["replies"], as_json, after)


def _finish(body: Json, replies: Sequence[Json], as_json: bool, after: list[str] | None = None) -> None:
    if as_json:
        print_json(body)
    else:
        click.echo("\n".join([*(line for reply in replies for line in _describe(reply)), *(after or ())]))
    deployments = [reply["deployment"] for reply in replies]
    if any(
        d["status"] not in ("enforced", "planned") or any(r["error"] for r in d["devices"])
        for d in deployments
    ):
        raise SystemExit(1)


def _describe(reply: Json) -> list[str]:
    deployment = reply["deployment"]
    version = f" version {reply['version']}" if reply["version"] else ""
    lines = [f"{reply['policy']}{version}: {deployment['status']}{_until(reply)}"]
    lines += (f"  note: {note}" for note in reply["notes"] if note != deployment["reason"])
    if deployment["reason"]:
        lines.append(f"  because {deployment['reason']}")
    elif deployment["confirm_by"]:
        lines.append(
            f"  to keep it, before {deployment['confirm_by'][:19]}Z run: agentsvc confirm {deployment['id']}"
        )
    lines += (f"  shadowed by {name}, which permits part of it first" for name in reply["shadowed_by"])
    width = max((len(result["device"]) for result in deployment["devices"]), default=0)
    for result in deployment["devices"]:
        detail = result["error"] or _figures(result)
        lines.append(f"  {result['device']:{width}}  {result['status']}  {detail}".rstrip())
        for when, probed in (result["probes"] or {}).items():
            reasons = (probed or {}).get("not_measured", {})
            lines += (f"    no {key} {when}: {why}" for key, why in reasons.items() if why != NOT_ASKED)
        if result["status"] == "planned" and not result["error"]:
            lines += (f"    # {line}" for line in _forecast(result))
        lines += (f"    {command}" for command in result["commands"] or ())
        if result["verdicts"]:
            lines += (f"    # {line}" for line in change_lines(result["verdicts"]))
        elif reason := result["not_measured"].get("verdicts"):
            lines.append(f"    # which packets change is not known: {reason}")
    return lines


def _figures(result: Json) -> str:
    if result["status"] not in ("enforced", "planned"):
        return ""
    figures = [f"+{result['added']:,} -{result['removed']:,}"]
    if result["timing_ms"]:
        figures.append(f"{result['timing_ms']['total']:,.1f} ms")
    if result["bytes"]:
        figures.append(f"{result['bytes']['sent']:,} bytes sent")
    if (mean := (result["cpu_percent"] or {}).get("mean")) is not None:
        figures.append(f"CPU {mean:.0f}%")
    if (result["probes"] or {}).get("after"):
        for figure, form, label in _TRAFFIC:
            if readings := before_and_after(result["probes"], figure, form):
                figures.append(label.format(readings))
    return "  ".join(figures)


def _forecast(result: Json) -> Iterator[str]:
    if ms := result["predicted_ms"]:
        yield f"would take about {ms['median']:,.1f} ms ({ms['low']:,.1f} to {ms['high']:,.1f})"
    elif reason := result["not_measured"].get("predicted_ms"):
        yield f"no forecast: {reason}"
    if result["entries"] is not None:
        capacity = f" of at most {result['capacity']:,}" if result["capacity"] else ""
        yield f"entries afterwards: {result['entries']:,}{capacity}"
    effects = [
        label.format(f"{effect['before']:{form}} > {effect['after']:{form}}")
        for figure, form, label in _TRAFFIC
        if (effect := (result["expected"] or {}).get(figure))
    ]
    if effects:
        yield f"expected for other traffic: {'  '.join(effects)}"


def _until(claim: Json) -> str:
    return f", until {claim['expires_at'][:19]}Z" if claim["expires_at"] else ""
