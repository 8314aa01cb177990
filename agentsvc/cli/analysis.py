"""`agentsvc check`, `diff` and `trace`"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import click

from agentsvc.cli.common import connect, json_option, option, print_json, reading, service_options

if TYPE_CHECKING:
    from agentsvc_policies.model import Policy
    from agentsvc_policies.schema import PolicyDocument

Json = dict[str, Any]
_MOST_SHOWN = 200
_OURS = ("(exempt)", "(the rest)", "(blocks-")  # rules that nobody wrote, and sets that come and go
_REASSEMBLY = re.compile(r" continue comment |--ctstate UNTRACKED$")  # it has no verdict
_SAID = {
    "duplicate": "is a duplicate of {}",
    "shadowed": "is shadowed: no packet gets past {} to it, and some get another verdict",
    "redundant": "is redundant: its packets get the same verdict from {}",
    "conflict": "is in conflict with {}: they share packets, and the earlier verdict wins",
}
seconds_option = option(
    "--max-seconds",
    "seconds",
    type=click.FloatRange(0, min_open=True),
    default=60,
    show_default=True,
    help="Stop an analysis that takes longer.",
)


class PolicyFile(NamedTuple):
    raw: bytes
    document: "PolicyDocument"
    policy: "Policy"


def read_policy(file: IO[bytes], unnamed: str = "policy") -> PolicyFile:
    """As it is written, with nothing carved out."""
    from agentsvc_policies import documents
    from agentsvc_policies.parsing import check_document, parse_policy

    raw = file.read(documents.MAX_BYTES + 1)
    with reading(file.name), documents.located_in(raw):
        document = check_document(documents.load(raw), unnamed)
        return PolicyFile(raw, document, parse_policy(document, protected=False))


@click.command()
@click.argument("file", type=click.File("rb"), required=False)
@option("--device", help="Instead of a file: list the rules on this device that no packet has matched.")
@seconds_option
@service_options
def check(file: IO[bytes] | None, device: str | None, seconds: float, as_json: bool, **service: Any) -> None:
    """Find shadowed, redundant, duplicate and conflicting rules. Exits 1 if there are any.

    \b
    Example:
      agentsvc check policies/examples/office-gateway.yaml
      agentsvc check --device edge-1
    """
    if bool(file) == bool(device):
        raise click.UsageError("give either a policy FILE or --device")
    if file:
        from agentsvc_policies.analysis import reports

        read = read_policy(file)
        found = reports.findings(read.document, read.policy, seconds)
        body = {"policy": read.policy.name, "rules": len(read.document["rules"]), "findings": found}
        lines = _finding_lines(found, read)
    else:
        rules = connect(**service).get(f"/devices/{_segment(str(device))}/rules")["rules"]
        rules = [
            rule
            for rule in rules
            if not (rule["policy"].startswith(_OURS) or _REASSEMBLY.search(rule["rule"]))
        ]
        found = [
            {"kind": "unused", "policy": r["policy"], "rule": r["rule"]} for r in rules if not r["packets"]
        ]
        body = {"device": device, "rules": len(rules), "findings": found}
        lines = (f"unused: {each['policy']}: {each['rule']}" for each in found)
    if as_json:
        from pydantic_core import to_json

        click.echo(to_json(body, indent=2))  # for many findings, the json module would take a second
    else:
        counts = Counter(finding["kind"] for finding in found)
        summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items()) or "no findings"
        click.echo("\n".join([*lines, f"{body['rules']:,} rules: {summary}"]))
    raise SystemExit(bool(found))


@click.command()
@click.argument("before", type=click.File("rb"))
@click.argument("after", type=click.File("rb"))
@seconds_option
@json_option
def diff(before: IO[bytes], after: IO[bytes], seconds: float, as_json: bool) -> None:
    """Show which packets get another verdict from AFTER than from BEFORE. Exits 1 if any do.

    \b
    Example:
      agentsvc diff edge.yaml edge-new.yaml
    """
    from agentsvc_policies.analysis import reports

    old, new = read_policy(before), read_policy(after)
    documents = {old.policy.name: old.document}, {new.policy.name: new.document}
    body = reports.changes([old.policy], [new.policy], documents, seconds)
    if as_json:
        print_json(body)
    else:
        click.echo("\n".join(change_lines(body)))
    raise SystemExit(not body["equivalent"])


@click.command()
@click.argument("files", metavar="[FILE]...", type=click.File("rb"), nargs=-1)
@option("--device", help="Instead of files: ask the service about all the policies on this device.")
@click.option("--source", required=True)
@click.option("--destination", required=True)
@click.option("--protocol", help="Like tcp, icmp or proto/47.  [default: tcp]")
@click.option("--port", type=int, help="The destination port, or the ICMP type.")
@click.option("--code", type=int, help="The ICMP code.")
@click.option("--source-port", type=int, help="[default: 49152]")
@click.option("--direction", help="inbound or outbound.  [default: inbound]")
@click.option(
    "--path", help="delivered, forwarded or originated.  [default: the files' own, if they have one]"
)
@click.option("--tcp-flags", help="Those that are set, like syn,ack.  [default: syn]")
@click.option("--established", is_flag=True, help="Short for --tcp-flags ack.")
@click.option("--connection", "state", help="The connection-tracking state.  [default: new]")
@click.option("--in-interface")
@click.option("--out-interface")
@service_options
def trace(
    files: tuple[IO[bytes], ...],
    device: str | None,
    url: str,
    token: str | None,
    folder: Path,
    as_json: bool,
    **fields: Any,
) -> None:
    """Name the rule that decides a packet, in policy files or on a device.

    \b
    Example:
      agentsvc trace web.yaml --source 198.51.100.7 --destination 203.0.113.10 --port 22
      agentsvc trace --device fw-1 --source 198.51.100.7 --destination 203.0.113.10 --port 22
    """
    packet = {field: value for field, value in fields.items() if value is not None}
    if bool(files) == bool(device):
        raise click.UsageError("give either policy files or --device")
    if device:
        body = connect(url, token, folder).call("POST", f"/devices/{_segment(device)}/trace", json=packet)
    else:
        body = _trace_files(files, packet)
    if as_json:
        print_json(body)
        return
    for step in filter(None, [*body["limited_by"], body["decided_by"]]):
        owner = f", owned by {step['owner']}" if step["owner"] else ""
        click.echo(f"{step['action']}: {_rule_name(step)}{owner}")
    if not body["decided_by"]:
        click.echo("unmatched: no rule decides it, so it is treated as it was before")


def change_lines(body: Json) -> Iterator[str]:
    if body["equivalent"]:
        yield "no packet changes verdict"
    for change in body["changes"]:
        way = "" if change["direction"] == "both" else f", {change['direction']}"
        way += f", {path}" if (path := change["example"].get("path")) else ""
        yield f"{change['before']} -> {change['after']}{way}"
        yield "  from {source}; to {destination}; service {service}".format(**change["packets"])
        yield f"  example: {_packet_text(change['example'])}"
        yield f"  before: {_rule_name(change['rule_before'])}; after: {_rule_name(change['rule_after'])}"
    if not body["complete"]:
        yield "and more packets with the same changes of verdict"


def _trace_files(files: tuple[IO[bytes], ...], fields: Json) -> Json:
    from pydantic import TypeAdapter

    from agentsvc_policies import composition, documents
    from agentsvc_policies.packets import PacketDocument, written_index

    read = [read_policy(file, unnamed=Path(file.name).stem) for file in files]
    if len(paths := {path for each in read for path in each.policy.rules[0].match.paths or ()}) == 1:
        fields = {"path": paths.pop()} | fields
    packet = documents.validate(TypeAdapter(PacketDocument), fields).packet()
    written = {each.policy.name: each.document for each in read}
    if len(written) < len(read):
        raise click.UsageError("two of the policies have the same name")
    steps = [
        {
            "policy": p.name,
            "owner": None,
            "rule": written_index(written[p.name], (p, rule), packet),
            "action": rule.action,
        }
        for p, rule in composition.trace([each.policy for each in read], packet)
    ]
    limits = [step for step in steps if step["action"] == "limit"]
    return {"decided_by": steps[-1] if steps != limits else None, "limited_by": limits}


def _finding_lines(found: list[Json], read: PolicyFile) -> Iterator[str]:
    from agentsvc_policies.documents import with_lines
    from agentsvc_policies.errors import InputError, Problem

    problems = []
    for finding in found[:_MOST_SHOWN]:
        blame = ", ".join(f"rules[{index}]" for index in finding["blame"][:20])
        blame += f" and {more:,} more" if (more := len(finding["blame"][20:])) else ""
        cause = f"{_SAID[finding['kind']].format(blame)}\n  example: {_packet_text(finding['example'])}"
        problems.append(Problem(cause, ("rules", finding["rule"])))
    yield from map(str, with_lines(InputError(*problems), read.raw).problems)
    if len(found) > _MOST_SHOWN:
        yield f"and {len(found) - _MOST_SHOWN:,} more; --json lists them all"


def _rule_name(step: Json | None) -> str:
    if step is None:
        return "no rule"
    return step["policy"] + ("" if step["rule"] is None else f" rules[{step['rule']}]")  # type: ignore[no-any-return]


def _packet_text(packet: Json) -> str:
    """As the options of `trace`, without those that have their default."""
    usual = {"source_port": 49152, "code": 0, "tcp_flags": "syn", "direction": "inbound", "state": "new"}
    return " ".join(
        f"--{'connection' if key == 'state' else key.replace('_', '-')} {str(value).replace(' ', ',')}"
        for key, value in packet.items()
        if value is not None and value is not False and value != usual.get(key)
    )


def _segment(name: str) -> str:
    from urllib.parse import quote

    return quote(name, safe="")
