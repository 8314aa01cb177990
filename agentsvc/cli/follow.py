"""`agentsvc follow`: pass a detector's findings on to the service, or print the service's own events."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentsvc.cli.common import FILE, connect, option, service_options, together
from agentsvc.errors import Forbidden, ServiceError

if TYPE_CHECKING:
    from agentsvc.client.shapes import Outcome

_IDLE_SECONDS = 0.01
_RETRY_SECONDS = 1

detector_options = together(
    option("--target", "targets", multiple=True, help="A device or group; may be repeated.  [default: all]"),
    click.option(
        "--once", is_flag=True, help="Pass on what there is now and stop. Exits 1 if any is refused."
    ),
    service_options,
)


@click.group()
def follow() -> None:
    """Block what a detector finds, or watch the service, until interrupted.

    \b
    Example:
      agentsvc follow suricata /var/log/suricata/eve.json
    """


@follow.command()
@click.argument("file", type=FILE)
@option("--home", multiple=True, help="A network of yours; may be repeated.  [default: the private ranges]")
@option("--severity", type=click.IntRange(1, 255), default=2, show_default=True, help="This and worse.")
@option("--any-protocol", is_flag=True, help="Also act on UDP and ICMP, whose sources are easily forged.")
@option("--ttl", help="How long a block lasts after its last alert.  [default: the token's, or 1h]")
@option("--tag", default="suricata", show_default=True, help="Keeps these blocks apart from your others.")
@click.option("--from-start", is_flag=True, help="Also act on what the file already holds.")
@detector_options
def suricata(
    file: Path, url: str, token: str | None, folder: Path, as_json: bool, once: bool, **options: Any
) -> None:
    """Block the attackers in Suricata's EVE log, across rotation.

    \b
    Example:
      agentsvc follow suricata /var/log/suricata/eve.json --home 203.0.113.0/24 --ttl 1h
    """
    from agentsvc.integrations import eve_file
    from agentsvc.integrations.tail import Tail

    from_start, printer = options.pop("from_start"), _Printer(as_json)
    send = partial(connect(url, token, folder).forward_suricata, wait=30 if once else 0, **options)
    if once:
        send(b"")
        printer.finish(eve_file.forward_whole(send, file))
        return
    with closing(Tail(file, from_start)) as tail:
        _patiently(partial(send, b""))  # a wrong token or option shows now, not at the first attack
        click.echo(f"following {file}", err=True)
        while True:
            for lines in tail.batches():
                printer.show(_patiently(partial(eve_file.forward, send, file, lines)))
            time.sleep(_IDLE_SECONDS)


@follow.command()
@click.argument("api", metavar="URL")
@option(
    "--crowdsec-key", "key", required=True, help="From `cscli bouncers add`. Prefer AGENTSVC_CROWDSEC_KEY."
)
@option("--crowdsec-ca", "authority", type=FILE, help="Trust this authority for an https URL.")
@option("--origin", "origins", multiple=True, help="Like crowdsec, cscli or CAPI.  [default: all]")
@option(
    "--interval", type=click.FloatRange(0.05), default=2, show_default=True, help="Seconds between polls."
)
@option("--tag", default="crowdsec", show_default=True, help="Blocks with it that CrowdSec lacks are lifted.")
@detector_options
def crowdsec(
    api: str, key: str, url: str, token: str | None, folder: Path, as_json: bool, **options: Any
) -> None:
    """Act as a bouncer for the CrowdSec local API at URL.

    \b
    Example:
      AGENTSVC_CROWDSEC_KEY=... agentsvc follow crowdsec http://127.0.0.1:8080
    """
    from agentsvc.integrations.crowdsec import Bouncer

    if not api.startswith(("http://", "https://")):
        raise click.UsageError("the URL must start with http:// or https://")
    settings = (options[name] for name in ("tag", "targets", "origins", "authority"))
    bouncer, printer = Bouncer(connect(url, token, folder), api, key.strip(), *settings), _Printer(as_json)
    if options["once"]:
        printer.finish(bouncer.poll(wait=30))
        return
    while True:
        printer.show(_patiently(bouncer.poll))
        time.sleep(options["interval"])


@follow.command()
@click.option("--after", type=click.IntRange(0), help="Start after the row with this number.  [default: now]")
@click.option("--kind", "kinds", multiple=True, help="Like deployment, expire or drift; may be repeated.")
@service_options
def events(
    after: int | None, kinds: list[str], url: str, token: str | None, folder: Path, as_json: bool
) -> None:
    """Print the service's log as it grows. With --json, one object on each line.

    \b
    Example:
      agentsvc follow events --kind drift --kind guard
    """
    for event in connect(url, token, folder).events(after, kinds):
        about = (event["at"][:23], event["kind"], event["actor"], event["policy"], event["device"])
        line = " ".join(filter(None, (str(event["number"]), *about, json.dumps(event["detail"]))))
        click.echo(json.dumps(event) if as_json else line)


def _patiently(work: Callable[[], list["Outcome"]]) -> list["Outcome"]:
    """Try until it is done, unless the fault is one that waiting cannot cure."""
    said = None
    while True:
        try:
            return work()
        except ServiceError as error:
            if isinstance(error, Forbidden) or getattr(error, "status", 500) in (401, 403, 404, 413, 422):
                raise
            if str(error) != said:
                click.echo(f"{(said := str(error))}; trying again", err=True)
        time.sleep(_RETRY_SECONDS)


class _Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._said: set[str] = set()

    def show(self, outcomes: Iterable["Outcome"]) -> None:
        """Changes, and the first of each thing that is left out."""
        for outcome in outcomes:
            if cause := outcome["cause"]:
                if cause in self._said:
                    continue
                self._said = {cause} if len(self._said) > 1000 else self._said | {cause}
            if cause or outcome["deployment"]:
                self._print(outcome)

    def finish(self, outcomes: list["Outcome"]) -> None:
        for outcome in outcomes:
            self._print(outcome)
        if any(o["result"] == "refused" or o["status"] not in (None, "enforced") for o in outcomes):
            raise SystemExit(1)

    def _print(self, outcome: "Outcome") -> None:
        shadows = (f"shadowed by {name}" for name in outcome["shadowed_by"])
        remarks = "; ".join(filter(None, (outcome["cause"], *outcome["notes"], *shadows)))
        line = " ".join(filter(None, (outcome["result"], outcome["address"], remarks and f"({remarks})")))
        click.echo(json.dumps(outcome) if self._as_json else line)
