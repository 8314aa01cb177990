"""Finding the access lists and object groups in a configuration, or in `show` output."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.errors import quoted
from agentsvc_policies.importing.common import refusal
from agentsvc_policies.ios import names

_LISTS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<family>ipv?[46]?) access-list (?:(?P<kind>standard|extended|role-based) )?(?P<name>\S+)",
        r"(?:(?P<kind>\S+) )?(?P<family>IP|IPv6) access list (?P<name>\S+)(?: \(.*\))?",
    )
]
_GROUP = re.compile(
    r"(?:object-group (?:ipv?6? |v6-)?(network|service|address|port)|(?:v6-)?(network|service) object group)"
    r" (\S+)",
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"access-list (\S+) (.*)", re.IGNORECASE)
_ENTRY = re.compile(r"(?:(?:sequence )?\d+ )?(?:permit|deny|remark|evaluate|dynamic)\b", re.IGNORECASE)
_LIKE_ENTRY = re.compile(r"(?:\d+ )?\S+ (?:ip|ipv6|tcp|udp|icmp) (?:any|host|\S+[.:])", re.IGNORECASE)
_MISSPELT = re.compile(r"(?:[^a-z ]+ )?\S*(?:ac+es|li?st)\S*(?: \d+)? (?:permit|deny) ", re.IGNORECASE)
_OF_A_LIST = re.compile(r"permit|deny|access.(?:list|group)|object.group", re.IGNORECASE)
_REMOVAL = re.compile(r"no (?:\d|sequence |permit |deny )", re.IGNORECASE)
_CONTINUATION = re.compile(  # no command starts like this
    r"\d[^#>]*$|[+-][a-z]|(?:eq|neq|lt|gt|range|any|host|established|log|log-input|match-all|match-any|ack|fin|psh|rst|syn"
    r"|urg|dscp|precedence|tos|ttl|fragments|option|reflect|sequence|routing|flow-label)(?: |$)",
    re.IGNORECASE,
)
_DETAILS = {*names.PORTS["tcp"], *names.PORTS["udp"], *names.ICMP_TYPES[4], *names.ICMP_TYPES[6], "log"}
_PROMPT = re.compile(r"^\S+\(config[\w-]*\)#", re.MULTILINE)
_BINDING = re.compile(
    r"(?:ip(?:v[46])?(?: port)? (?:access-group|traffic-filter)) (\S+) (in|out|ingress|egress)", re.IGNORECASE
)
_BANNER = re.compile(r"banner \S+ (\^C|\S)(.*)", re.IGNORECASE)
_OTHER_COMMAND = re.compile(  # needed only where nothing is indented
    r"(?:exit|end|interface|ip|ipv6|mac|line|router|route-map|hostname|conf\w*|write|show|\S+[#>].*)(?: |$)",
    re.IGNORECASE,
)
_OTHER_LIST = re.compile(r"(?:\S+ )?(?:mac|arp)(?: \S+)? access.list ", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    text: str


@dataclass
class Section:
    """A list or a group. Its rows are not read unless it is imported."""

    name: str
    kind: str
    line: int
    family: Family = 4
    rows: list[Row] = field(default_factory=list)
    indented: bool = False  # so that the first line that is not ends it


@dataclass
class Configuration:
    lists: dict[tuple[str, Family], Section] = field(default_factory=dict)
    groups: dict[str, Section] = field(default_factory=dict)
    bindings: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # each interface and way

    def open_list(self, name: str, kind: str, line: int, family: Family = 4) -> Section:
        section = self.lists.setdefault((name, family), Section(name, kind, line, family))
        if kind not in (section.kind, "extended"):
            section.kind = kind
        return section


def read_configuration(text: str) -> Configuration:
    found, interface, banner = Configuration(), "", None
    current: Section | None = None
    after_list = False  # an entry that turns up now has been cut off from its list
    depth = 0  # the indentation of the last line that was not part of a section
    hostname, last_entry = "", 0
    for line, raw in enumerate(_PROMPT.sub("", text).split("\n"), 1):
        row, indent = " ".join(raw.split()), len(raw) - len(raw.lstrip())
        if banner:
            banner = None if banner.text in row else banner
        elif "--More--" in row:
            raise refusal(line, "the output was paged (--More--); capture it after `terminal length 0`")
        elif not row or row[0] == "!":
            last_entry = 0 if row else last_entry
        elif _ENTRY.match(row):
            last_entry = line if current or not indent else 0
            if current is None and not (found.lists or found.groups or interface) and indent <= depth:
                current = found.open_list("acl", "extended", line)  # entries with no header at all
            if current is not None:
                current.rows.append(Row(line, row))
                current.indented |= indent > depth
            elif indent <= depth or after_list:
                raise refusal(line, f"{quoted(row)} stands outside any access list")
        elif section := _header(found, line, row):
            current, depth, last_entry = section, indent, 0
        elif numbered := _NUMBERED.fullmatch(row):
            name, entry = numbered.groups()
            if name.lower() != "rate-limit":
                found.open_list(name, _kind_of_number(name), line).rows.append(Row(line, entry))
            current, depth, after_list, last_entry = None, indent, True, line
        elif current and _is_inside(current, row, indent > depth):
            current.rows.append(Row(line, row))
            current.indented |= indent > depth
        elif last_entry and (_CONTINUATION.match(row) or _DETAILS.issuperset(row.lower().split())):
            raise refusal(line, f"{quoted(row)} looks like the rest of line {last_entry}; join the two")
        elif not row.isprintable() and _OF_A_LIST.search(row):
            raise refusal(line, f"{quoted(row)} holds colour codes or other invisible characters")
        elif _MISSPELT.match(row):
            raise refusal(line, f"{quoted(row)} looks like an entry, but does not start with access-list")
        else:
            last_entry = 0
            after_list = bool(current and current.name) or (after_list and not _OTHER_COMMAND.match(row))
            current, depth = None, indent
            if opened := _BANNER.match(row):
                banner = None if opened[1] in opened[2] else Row(line, opened[1])
            elif row.lower().startswith("interface "):
                interface = row.split()[1]
            elif row.lower().startswith("hostname "):
                if hostname not in ("", row) and found.lists:
                    raise refusal(line, "a second device's configuration starts here; import one at a time")
                hostname = row
            elif bound := _BINDING.fullmatch(row):
                way = "in" if bound[2].lower().startswith("in") else "out"
                found.bindings.setdefault(bound[1], []).append((interface, way))
            else:
                _edit(found, line, row)
    if banner:
        raise refusal(banner.line, "this banner never ends")
    return found


def _header(found: Configuration, line: int, row: str) -> Section | None:
    for pattern in _LISTS:
        if header := pattern.fullmatch(row):
            family: Family = 6 if "6" in header["family"] else 4
            if header["name"].lower() in ("persistent", "match-local-traffic", "standard", "extended"):
                return Section("", "", line)
            kind = (header["kind"] or "extended").lower()
            return found.open_list(header["name"], kind, line, family)
    if group := _GROUP.fullmatch(row):
        return found.groups.setdefault(group[3], Section(group[3], (group[1] or group[2]).lower(), line))
    return (
        Section("", "", line) if _OTHER_LIST.match(row) or row.lower().startswith("object-group ") else None
    )


def _is_inside(section: Section, row: str, indented: bool) -> bool:
    """Whether a line that is no entry is part of a section. In doubt it is, so that it cannot be skipped."""
    if _REMOVAL.match(row) or (section.kind == "service" and row.lower() in ("ip", "ipv6")):
        return True
    return not _OTHER_COMMAND.match(row) and bool(indented or not section.indented or _LIKE_ENTRY.match(row))


def _kind_of_number(name: str) -> str:
    if not name.isdecimal() or len(name) > 4:
        return "ASA"
    if 1 <= int(name) < 100 or 1300 <= int(name) < 2000:
        return "standard"
    return "extended" if 100 <= int(name) < 200 or 2000 <= int(name) < 2700 else "non-IP"


def _edit(found: Configuration, line: int, row: str) -> None:
    """Scripts often delete a list before they define it."""
    words = row.split()
    lowered = row.lower().split()
    if lowered[0] == "no" and "access-list" in lowered[1:3]:
        name = words[2] if lowered[1] == "access-list" and len(words) > 2 else words[-1]
        found.lists.pop((name, 6 if lowered[1] == "ipv6" else 4), None)
    elif lowered[:2] == ["no", "object-group"]:
        found.groups.pop(words[-1], None)
    elif lowered[1:3] == ["access-list", "resequence"]:
        raise refusal(line, "resequencing has no equivalent in a policy; import the router's own listing")
