"""A Cisco access list as a policy."""

import re
from typing import NamedTuple

from agentsvc_policies.errors import quoted
from agentsvc_policies.importing.cisco_config import Configuration, Section, read_configuration
from agentsvc_policies.importing.cisco_entries import EntryReader, Words
from agentsvc_policies.importing.common import Fields, Imported, choose, number, on_line, refusal, unsupported
from agentsvc_policies.model import Direction

_SHOWN = re.compile(r" \((?:\d+ match(?:es)?|(?:tag|hash) = \S+)\)|, wildcard bits", re.IGNORECASE)
_NUMBERS = re.compile(r"(?:(?:sequence )?(\d+) )?(.*?)(?: sequence (\d+))?", re.IGNORECASE)


class _Entry(NamedTuple):
    line: int
    action: str
    rules: list[Fields]
    remark: str


def read(text: str, name: str | None) -> Imported:
    configuration = read_configuration(text)
    lists = _chosen(configuration, name)
    bindings = [binding for each in lists for binding in configuration.bindings.get(each.name, ())]
    ways, notes = {way for _, way in bindings}, []
    direction: Direction = "both" if len(ways) == 2 else "outbound" if ways == {"out"} else "inbound"
    if not bindings and (stated := re.match(r"! For (inbound|outbound) traffic only", text)):
        direction = "inbound" if stated[1] == "inbound" else "outbound"  # as `compile` writes it
    elif not bindings and lists[0].name.startswith("agentsvc-v"):
        direction = "both"
    elif bindings:
        places = ", ".join(f"{interface} {way}" for interface, way in bindings[:10])
        note = f"it was bound to {places}{' and more' * (len(bindings) > 10)}"
        notes = [f"{note}; {direction} takes those for interfaces.outside"]
    else:
        notes = ["the file binds it to no interface; read as inbound"]
    result = Imported(lists[0].name, direction, notes=notes)
    for each in lists:
        _add(result, each, configuration)
    return result


def _chosen(configuration: Configuration, name: str | None) -> list[Section]:
    """One list, or the two halves of a compiled policy."""
    lists = list(configuration.lists.values())
    found = [each for each in lists if each.name == name] if name else lists
    if len({each.name.removesuffix(f"-v{each.family}") for each in found}) != 1:
        raise choose("access list", name, (each.name for each in lists))
    return found


def _add(result: Imported, section: Section, configuration: Configuration) -> None:
    if section.kind not in ("standard", "extended"):
        raise refusal(section.line, f"{section.kind} access lists have no equivalent in a policy")
    entries, family = (
        _entries(section, EntryReader(section.family, configuration.groups, result.networks)),
        section.family,
    )
    if not entries:
        raise refusal(section.line, f"the list {quoted(section.name)} has no entries, so it filters nothing")
    for line, action, rules, remark in entries:
        for fields in rules:
            result.add(line, action, family, fields, remark)
    if not any(fields.keys() <= {"log"} for entry in entries for fields in entry.rules):
        if family == 6:
            implicit = {"service": "icmpv6/135-136"}
            result.add(section.line, "permit", family, implicit, "the implicit permit of neighbour discovery")
        result.add(section.line, "deny", family, {}, "the implicit deny")


def _entries(section: Section, reader: EntryReader) -> list[_Entry]:
    entries: dict[int, _Entry] = {}
    remarks: list[str] = []
    last = 0
    for line, row in section.rows:
        with on_line(line):
            first, text, trailing = _NUMBERS.fullmatch(_SHOWN.sub("", row)).groups()  # type: ignore[union-attr]
            words = Words(text.split())
            if words.skip("remark"):
                remarks.append(" ".join(words))
                continue
            if text.lower() == "statistics per-entry":  # counters are always on
                continue
            if words.peek() not in ("permit", "deny"):
                raise unsupported("the line", text)
            sequence = number(first or trailing, 2**32, "sequence number") if first or trailing else last + 10
            if sequence in entries:
                raise ValueError(f"line {entries[sequence].line} has the sequence number {sequence} already")
            action, last = words.take(), max(last, sequence)
            rules = reader.standard(words) if section.kind == "standard" else reader.extended(words)
            entries[sequence] = _Entry(line, action, rules, "; ".join(remarks))
            remarks = []
    return [entries[sequence] for sequence in sorted(entries)]
