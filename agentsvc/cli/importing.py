"""`agentsvc import`"""

import json
from pathlib import Path
from typing import IO, Any

import click

from agentsvc.cli.common import json_option, option, print_json, reading

column_option = option(
    "--column", help="In a table with several addresses a row: the column's name or number."
)


@click.command("import")
@click.argument("file", type=click.File("rb"))
@option(
    "--format",
    type=click.Choice(["cisco", "iptables", "blocklist", "classbench"], case_sensitive=False),
    help="[default: from the file's contents]",
)
@option("--name", help="The access list or chain, where the file has several.")
@option("--target", "targets", multiple=True, help="A device or group; may be repeated.")
@option(
    "--direction",
    type=click.Choice(["inbound", "outbound", "both"], case_sensitive=False),
    help="[default: from the list's bindings, or the chain's name]",
)
@option("--destination/--source", default=None, help="Which side of a packet a block list is matched with.")
@column_option
@option("--action", type=click.Choice(["deny", "permit"]), help="For ClassBench rules.  [default: deny]")
@json_option
def import_file(
    file: IO[bytes], targets: tuple[str, ...], destination: bool | None, as_json: bool, **options: Any
) -> None:
    """Print a Cisco access list, an iptables chain or a block list as a policy.

    Whatever cannot be carried over exactly stops the import. Without --target, the policy names a
    placeholder, so that it cannot be applied everywhere by accident.

    \b
    Example:
      agentsvc import running-config.txt --name OUTSIDE-IN --target edge-1 > edge.yaml
    """
    import yaml

    from agentsvc_policies.importing.formats import PLACEHOLDER

    side = None if destination is None else "destination" if destination else "source"
    document = read_as_policy(file, targets=targets or (PLACEHOLDER,), side=side, **options)
    if as_json:
        print_json(document)
    else:
        style: dict[str, Any] = {
            "sort_keys": False,
            "default_flow_style": None,
            "width": 110,
            "allow_unicode": True,
        }
        document = json.loads(json.dumps(document))  # or lists that rules share would become aliases
        click.echo(yaml.dump(document, Dumper=yaml.CSafeDumper, **style), nl=False)


def read_as_policy(file: IO[bytes], **choices: Any) -> dict[str, Any]:
    """Notes go to standard error."""
    from agentsvc_policies.documents import MAX_BYTES
    from agentsvc_policies.importing.formats import Choices, import_policy

    with reading(file.name):
        document, notes = import_policy(file.read(MAX_BYTES + 1), Path(file.name).stem, Choices(**choices))
    for note in notes[:30] + [f"and {len(notes) - 30:,} more"] * (len(notes) > 30):
        click.echo(f"note: {note}", err=True)
    return document
