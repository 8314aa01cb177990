"""Reading what a router prints."""

import re
from dataclasses import dataclass, field
from statistics import mean
from typing import Literal, NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.ios.entries import canonical

Way = Literal["in", "out"]

_SHOWN_HEADER = re.compile(
    r"(?:(Standard|Extended|Reflexive|FQDN|Role-based) )?(IP|IPv6|MAC) access list (\S+)"
)
_CONFIGURED_HEADER = re.compile(r"(?:ip access-list (standard|extended)|(ipv6) access-list) (\S+)")
_NUMBERED = re.compile(r"access-list (\d+) (.*)")
_ENTRY = re.compile(r"(?:(?:sequence )?(\d+) )?((?:permit|deny|evaluate|[Dd]ynamic) .*?)(?: sequence (\d+))?")
_REMARKS = re.compile(r" \((?:(\d+) match(?:es)?|(?:in)?active|(?:tag|hash) = \S+)\)")
_BINDING = re.compile(r" *(ip access-group|ipv6 traffic-filter) (\S+) (in|out)")
_CPU = re.compile(r"^\s*(Core \d+: )?CPU utilization for five seconds: +(\d+)%", re.MULTILINE)


class Entry(NamedTuple):
    sequence: int
    text: str  # canonical
    hits: int = 0


@dataclass
class AccessList:
    name: str
    family: Family
    kind: str  # standard, extended, or a kind that we cannot copy
    entries: list[Entry] = field(default_factory=list)  # in the order in which they are matched
    uncopyable: str | None = None  # a line that is temporary, or that we do not understand


class Slot(NamedTuple):
    """A place that takes one list."""

    interface: str
    family: Family
    way: Way


def parse_lists(text: str, continuing: AccessList | None = None) -> list[AccessList]:
    """The IP lists in `show access-lists` output or in a configuration.

    Filtered output has no header; its entries go to `continuing`.
    """
    lists = [continuing] if continuing else []
    current, numbered = continuing, dict[str, AccessList]()
    for row in text.splitlines():
        line, hits = row.strip(), 0
        if "(" in line:
            hits = sum(int(count or 0) for count in _REMARKS.findall(line))
            line = _REMARKS.sub("", line)
        if found := _NUMBERED.match(line):
            name, line = found.groups()
            if name not in numbered:
                standard = int(name) < 100 or 1300 <= int(name) < 2000
                lists.append(
                    numbered.setdefault(name, AccessList(name, 4, "standard" if standard else "extended"))
                )
            current = numbered[name]
        if current and (found := _ENTRY.fullmatch(line)):
            entries = current.entries
            if "(" in line or found[2].lower().startswith("dynamic"):
                current.uncopyable = line
            sequence = int(found[1] or found[3] or (entries[-1].sequence if entries else 0) + 10)
            entries.append(
                Entry(sequence, canonical(found[2], current.family, current.kind == "standard"), hits)
            )
        elif found := _SHOWN_HEADER.match(line):
            kind, family, name = found.groups("extended")
            current = (
                None if family == "MAC" else AccessList(name, 6 if family == "IPv6" else 4, kind.lower())
            )
            lists += filter(None, [current])
        elif found := _CONFIGURED_HEADER.match(line):
            lists.append(current := AccessList(found[3], 6 if found[2] else 4, found[1] or "extended"))
        elif line.startswith("mac access-list"):
            current = None
        elif current and row.startswith("    ") and line and "remark" not in line.split()[:3]:
            current.uncopyable = line
    for each in lists:
        each.entries.sort(key=lambda entry: entry.sequence)  # a standard list prints its hosts first
    return lists


def parse_interfaces(configuration: str) -> dict[str, list[str]]:
    """Each interface's lines."""
    found: dict[str, list[str]] = {}
    lines: list[str] = []
    for row in configuration.splitlines():
        if row.startswith("interface ") and len(row.split()) > 1:
            lines = found[row.split()[1]] = []
        elif row.startswith(" "):
            lines.append(row.strip())
        else:
            lines = []
    return found


def parse_bindings(configuration: str) -> dict[Slot, str]:
    return {
        Slot(interface, 6 if found[1].startswith("ipv6") else 4, "in" if found[3] == "in" else "out"): found[
            2
        ]
        for interface, lines in parse_interfaces(configuration).items()
        for found in filter(None, map(_BINDING.fullmatch, lines))
    }


def parse_cpu(text: str) -> float | None:
    """The five-second load. The figure after a slash is the part spent on interrupts, not more on top."""
    rows = _CPU.findall(text)
    loads = [int(load) for core, load in rows if not core] or [int(load) for _, load in rows]
    return mean(loads) if loads else None
