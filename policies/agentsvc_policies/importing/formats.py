"""From a file in any of the formats to a policy that has been checked."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from agentsvc_policies.documents import MAX_BYTES
from agentsvc_policies.errors import InputError, Problem
from agentsvc_policies.importing import blocklist, cisco, classbench, iptables
from agentsvc_policies.importing.common import Imported, refusal
from agentsvc_policies.model import Direction, Subject
from agentsvc_policies.parsing import check_document, parse_policy

Format = Literal["cisco", "iptables", "blocklist", "classbench"]
PLACEHOLDER = "replace-with-a-device"
_SIGNS: dict[Format, str] = {
    "iptables": r"\*(?:filter|nat|mangle|raw|security)\b|-[AP] \S+ ",
    "classbench": r"@\d+\.",
    "cisco": r"(?:\S+ +){0,2}access[- ]list +\S|(?:\d+ +)?(?:permit|deny) +\S+ +\S|interface +\S",
}
_ONLY_FOR = {
    "name": ("cisco", "iptables"),
    "side": ("blocklist",),
    "column": ("blocklist",),
    "action": ("classbench",),
}


class Choices(NamedTuple):
    format: Format | None = None
    name: str | None = None  # of the list or chain
    targets: Sequence[str] = (PLACEHOLDER,)
    direction: Direction | None = None
    side: Subject | None = None
    column: str | None = None
    action: str | None = None


def import_policy(raw: bytes, label: str, choices: Choices) -> tuple[dict[str, Any], list[str]]:
    """The policy and some notes. `label` is the file's name."""
    if len(raw) > MAX_BYTES:
        raise refusal(None, f"the file is larger than {MAX_BYTES >> 20} MiB")
    text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw), errors="replace"))
    kind = choices.format or _format_of(text)
    for option, formats in _ONLY_FOR.items():
        if (value := getattr(choices, option)) and kind not in formats:
            flag = value if option == "side" else option
            raise refusal(None, f"--{flag} does not apply to the format {kind}")
    found = _read(kind, text, choices)
    if not found.rules:
        raise refusal(None, "there is no rule in it that decides a packet")
    if found.name:  # most hosts have an INPUT, and a policy replaces the one of its name
        label = (
            f"{'+'.join(t for t in choices.targets if t != PLACEHOLDER)[:100] or label[:100]}-{found.name}"
        )
    name = re.sub(r"[^A-Za-z0-9._:@+-]+", "-", label).strip("._:@+-")[:200] or "imported"
    document: dict[str, Any] = {"name": name, "direction": choices.direction or found.direction}
    document |= {"path": list(found.paths) if found.paths[1:] else found.paths[0]} if found.paths else {}
    document |= {"targets": list(choices.targets)} if choices.targets else {}
    body = ({"networks": found.networks} if found.networks else {}) | {"rules": found.rules}
    if kind != "blocklist" and _is_block(document | body, found):  # or addresses would be carved out of it
        document["protect"] = False
        found.note("`protect: false` keeps every address in it; remove that to spare protected addresses")
    return document | body, found.notes


def _format_of(text: str) -> Format:
    signs = (
        kind for kind, sign in _SIGNS.items() if re.search(rf"^[ \t]*(?![#;])(?:{sign})", text, re.I | re.M)
    )
    return next(signs, "blocklist")


def _read(kind: Format, text: str, choices: Choices) -> Imported:
    match kind:
        case "cisco":
            return cisco.read(text, choices.name)
        case "iptables":
            return iptables.read(text, choices.name)
        case "classbench":
            return classbench.read(text, choices.action or "deny")
        case "blocklist":
            return blocklist.read(text, choices.side, choices.column)


def _is_block(document: dict[str, Any], found: Imported) -> bool:
    """Reads it as a policy, and puts what is wrong with a rule on the line that it came from."""
    try:
        return parse_policy(check_document(document), protected=False).is_block
    except InputError as error:
        raise InputError(
            *(
                Problem(p.cause, line=found.lines[int(p.path[1])])
                if p.path[:1] == ("rules",) and p.path[1:]
                else p
                for p in error.problems
            )
        ) from None
