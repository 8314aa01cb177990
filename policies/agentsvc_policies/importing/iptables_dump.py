"""The chains in the output of iptables-save or `iptables -S`, and the sets of `ipset save` beside it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from agentsvc_policies.addresses import Family
from agentsvc_policies.errors import quoted
from agentsvc_policies.importing.common import number, on_line, refusal

BUILT_IN = ("INPUT", "FORWARD", "OUTPUT", "PREROUTING", "POSTROUTING")
_TOOL = re.compile(r"\bip(6?)tables(?:-nft|-legacy)?-(?:save|restore)")
_SIGNS_OF_IPV6 = re.compile(r" (?:-[sd] [0-9a-fA-F]*:|-p (?:ipv6-icmp|icmpv6)|--reject-with icmp6)")
_JUMP = re.compile(r'"(?:[^"\\]|\\.)*"|(?<!\S)(?:-[jg]|--jump|--goto)\s+(\S+)')
_EDIT = re.compile(  # as against a title or a prompt
    r"-[AIP] [A-Z]| (?:-[AIPDRFXEjg]|--append|--insert|--delete|--policy|--flush)(?: |$)"
    r"|^(?:ipset )?(?:del|flush|swap|destroy|rename)\b|^ipset (?:add|create) "
)
_COUNTERS = re.compile(r"^\[\d+:\d+\]\s*")


class Row(NamedTuple):
    line: int
    text: str


class Place(NamedTuple):
    family: Family
    table: str
    chain: str


@dataclass
class Chain:
    line: int
    policy: str | None = None
    rows: list[Row] = field(default_factory=list)


@dataclass
class Dump:
    chains: dict[Place, Chain] = field(default_factory=dict)
    sets: dict[str, list[Row]] = field(default_factory=dict)  # the `create` row, then each `add`
    family_is_assumed: bool = False

    def targets(self, start: Place) -> set[str]:
        """The targets and chains that a chain leads to, by any number of jumps."""
        found, waiting = set[str](), [start]
        while waiting:
            for row in chain.rows if (chain := self.chains.get(waiting.pop())) else ():
                new = {target for target in _JUMP.findall(row.text) if target} - found
                found |= new
                waiting += (start._replace(chain=target) for target in new)
        return found


def read_dump(text: str) -> Dump:
    dump, table, opened, adding = Dump(), "filter", None, False
    rows = [Row(line, _COUNTERS.sub("", row.strip())) for line, row in enumerate(text.split("\n"), 1)]
    family: Family = 6 if any(_SIGNS_OF_IPV6.search(r.text) for r in rows if r.text[:1] == "-") else 4
    dump.family_is_assumed = family == 4 and not re.search(rf"{_TOOL.pattern}|\d+\.\d+\.\d+\.\d+", text)
    for line, row in rows:
        word, rest = [*row.split(None, 1), "", ""][:2]
        with on_line(line):
            if not opened and word[:1] != "-" and (tool := _TOOL.search(row)):
                family, adding = 6 if tool[1] else 4, "--noflush" in row
            elif not row or row[0] == "#" or row in ("END", "ipset restore <<'END'"):
                continue
            elif row[0] == "*":
                if opened:
                    raise ValueError(f"the table {quoted(table)} before this one has no COMMIT")
                table, opened = row[1:].strip().lower(), line
                if not adding and any(place[:2] == (family, table) for place in dump.chains):
                    raise ValueError(f"the table {quoted(table)} appears twice; import one dump at a time")
            elif row.upper() == "COMMIT":
                opened = None
            elif word in ("create", "add"):
                name, details = [*rest.split(None, 1), ""][:2]
                dump.sets.setdefault(name, []).append(Row(line, f"{word} {details}"))
            elif row[0] in ":-":
                _command(dump, family, table, Row(line, row))
            elif opened or _EDIT.search(row):
                raise ValueError(f"{quoted(row)} is not a line that iptables-save or `ipset save` writes")
    if opened:
        raise refusal(opened, f"the table {quoted(table)} has no COMMIT, so the dump may have been cut short")
    return dump


def _command(dump: Dump, family: Family, table: str, row: Row) -> None:
    text = f"-P {row.text[1:]}" if row.text[0] == ":" else row.text
    command, name, *more = text.split(None, 2)
    rest = "".join(more)
    chain = dump.chains.setdefault(Place(family, table, name), Chain(row.line))
    if command in ("-A", "--append"):
        chain.rows.append(Row(row.line, rest))
    elif command in ("-I", "--insert"):
        place, rest = rest.split(None, 1) if rest[:1].isdecimal() else ("1", rest)
        chain.rows.insert(max(number(place, len(chain.rows) + 2, "position") - 1, 0), Row(row.line, rest))
    elif command in ("-P", "--policy"):
        if (policy := rest.split()[0]) not in ("ACCEPT", "DROP", "-"):
            raise ValueError(f"{quoted(policy)} is not ACCEPT or DROP")
        if policy == "-" and chain.rows:
            raise ValueError(f"the chain {quoted(name)} is declared after its rules, which would flush them")
        if chain.policy:
            raise ValueError(f"the chain {quoted(name)} is declared twice; import one dump at a time")
        chain.line, chain.policy = row.line, None if policy == "-" else policy
    elif command not in ("-N", "--new-chain"):
        raise ValueError(f"{quoted(command)} is not a command that iptables-save writes")
