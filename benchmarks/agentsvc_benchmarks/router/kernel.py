"""Real filtering: the bound lists, as linear chains in the nftables of this process's network namespace.

nft lists a whole chain to insert one rule in it, which takes seconds for a long one. So a list is a row of
short chains that every packet walks in turn, and an edit writes one of them again.
"""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface
from itertools import count, islice
from subprocess import DEVNULL, PIPE

from agentsvc_benchmarks.router.access_list import AccessList, Edit, Entry
from agentsvc_benchmarks.router.config import Binding, Interface
from agentsvc_benchmarks.router.nft_rules import translate

_TABLE = "inet ios"
# What the router itself sends passes neither hook, so outbound lists skip it.
_HOOKS = {"in": ("prerouting", "iifname"), "out": ("forward", "oifname")}
_COUNTER = re.compile(r"counter packets (\d+) ")
_PART = 200  # entries

Filters = Mapping[Binding, AccessList | None]  # None drops everything


class KernelError(OSError):
    pass


@dataclass(eq=False)
class _Part:
    name: str
    entries: list[Entry] = field(default_factory=list)
    loaded: list[tuple[Entry, int]] = field(default_factory=list)  # in the kernel, with how many rules each


@dataclass
class _Chain:
    name: str
    parts: list[_Part] = field(default_factory=list)
    part_of: dict[Entry, _Part] = field(default_factory=dict)
    earlier: Counter[Entry] = field(default_factory=Counter)  # hits of rules that have been written again
    hits: dict[Entry, int] = field(default_factory=dict)  # as last read


class Kernel:
    def __init__(self, interfaces: Mapping[str, str], permits_neighbours: bool) -> None:
        self._interfaces = interfaces
        self._permits_neighbours = permits_neighbours
        self._lock = asyncio.Lock()
        self._chains: dict[AccessList, _Chain] = {}
        self._filters: Filters | None = None  # None until the table is known to be as we left it
        self._names = (f"list{number}" for number in count(1))

    async def addresses(self) -> dict[str, Interface]:
        links = {
            link["ifname"]: link["addr_info"] for link in json.loads(await _run("ip", "-json", "address"))
        }
        found = {}
        for name, link in self._interfaces.items():
            if link not in links:
                raise KernelError(f"this network namespace has no interface {link!r}")
            addresses = [f"{each['local']}/{each['prefixlen']}" for each in links[link]]
            found[name] = Interface(
                [IPv4Interface(address) for address in addresses if ":" not in address],
                [IPv6Interface(address) for address in addresses if ":" in address],
            )
        return found

    async def enforce(self, filters: Filters) -> None:
        """Bring the kernel up to date in one transaction, which is finished even if the caller is cut off."""
        if self._lock.locked() or filters != self._filters or any(acl.edits for acl in self._chains):
            await asyncio.shield(self._commit(filters))

    async def hits(self, acl: AccessList, may_lag: bool) -> dict[Entry, int]:
        """With `may_lag`, a long list's counters are those last read, as a switch's hardware counters lag."""
        async with self._lock:
            if not (chain := self._chains.get(acl)):
                return {}
            if not (may_lag and len(acl.entries) > 5 * _PART):
                chain.hits = chain.earlier + await _counters(chain.parts)
            return chain.hits

    async def _commit(self, filters: Filters) -> None:
        async with self._lock:
            try:
                if script := "\n".join(await self._changes(filters)):
                    await _run("nft", "-f", "-", script=script + "\n")
            except OSError:
                self._filters = None
                raise

    async def _changes(self, filters: Filters) -> list[str]:
        lines = list(self._start_afresh()) if self._filters is None else []
        wanted = dict.fromkeys(acl for acl in filters.values() if acl)
        for acl in wanted:
            if acl not in self._chains:
                self._chains[acl] = _Chain(next(self._names))
                acl.edits = [Edit(entry, True) for entry in acl.entries]
                lines.append(f"add chain {_TABLE} {self._chains[acl].name}")
            chain, edits, acl.edits = self._chains[acl], acl.edits or [], []
            edited = dict.fromkeys(self._edit(chain, edit) for edit in edits)
            chain.earlier += await _counters(edited)
            lines += self._rewrite(chain, edited, acl.version)
        if filters != self._filters:
            lines += (f"flush chain {_TABLE} {hook}" for hook, _ in _HOOKS.values())
            for binding, bound in filters.items():
                lines += self._bind(binding, bound)
        for acl in self._chains.keys() - wanted.keys():
            chain, acl.edits = self._chains.pop(acl), None
            for name in (chain.name, *(part.name for part in chain.parts)):
                lines.append(f"flush chain {_TABLE} {name}\ndelete chain {_TABLE} {name}")
        self._filters = filters
        return lines

    def _start_afresh(self) -> Iterator[str]:
        for acl in self._chains:
            acl.edits = None
        self._chains = {}
        yield f"add table {_TABLE}\ndelete table {_TABLE}\nadd table {_TABLE}"
        for hook, _ in _HOOKS.values():  # ahead of any reassembly, so that fragments are seen as they come
            yield f"add chain {_TABLE} {hook} {{ type filter hook {hook} priority -450; }}"

    def _edit(self, chain: _Chain, edit: Edit) -> _Part:
        if not edit.added:
            part = chain.part_of.pop(edit.entry)
            part.entries.remove(edit.entry)
            return part
        chain.parts = chain.parts or [_Part(next(self._names))]
        part = chain.part_of[edit.entry] = chain.part_of[edit.before] if edit.before else chain.parts[-1]
        part.entries.insert(part.entries.index(edit.before) if edit.before else len(part.entries), edit.entry)
        return part

    def _rewrite(self, chain: _Chain, edited: Collection[_Part], version: int) -> Iterator[str]:
        """Write the edited parts again, splitting those that have grown long."""
        for long in edited:
            pieces = [long]
            if len(entries := long.entries) > 2 * _PART:
                long.entries, place = entries[:_PART], chain.parts.index(long)
                starts = range(_PART, len(entries), _PART)
                pieces += (_Part(next(self._names), entries[start : start + _PART]) for start in starts)
                chain.parts[place : place + 1] = pieces
                chain.part_of |= {entry: part for part in pieces for entry in part.entries}
            for part in pieces:
                rules = {entry: translate(entry.rule, version) for entry in part.entries}
                part.loaded = [(entry, len(own)) for entry, own in rules.items()]
                yield f"add chain {_TABLE} {part.name}\nflush chain {_TABLE} {part.name}"
                yield from (f"add rule {_TABLE} {part.name} {rule}" for own in rules.values() for rule in own)
        if edited:
            yield f"flush chain {_TABLE} {chain.name}"
            yield from (f"add rule {_TABLE} {chain.name} jump {part.name}" for part in chain.parts)

    def _bind(self, binding: Binding, acl: AccessList | None) -> list[str]:
        hook, side = _HOOKS[binding.direction]
        rules = [f"jump {self._chains[acl].name}"] if acl else []
        if acl and binding.version == 6 and self._permits_neighbours:
            rules += [f"icmpv6 type nd-neighbor-{kind} accept" for kind in ("advert", "solicit")]
        rules.append("drop")
        match = f'{side} "{self._interfaces[binding.interface]}" meta nfproto ipv{binding.version}'
        return [f"add rule {_TABLE} {hook} {match} {rule}" for rule in rules]


async def _counters(parts: Collection[_Part]) -> Counter[Entry]:
    found: Counter[Entry] = Counter()
    for part in (part for part in parts if part.loaded):
        counts = map(int, _COUNTER.findall(await _run("nft", f"list chain {_TABLE} {part.name}")))
        found.update({entry: sum(islice(counts, rules)) for entry, rules in part.loaded})
    return found


async def _run(*command: str, script: str = "") -> str:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE if script else DEVNULL, stdout=PIPE, stderr=PIPE
    )
    output, errors = await process.communicate(script.encode() or None)
    if process.returncode:
        raise KernelError(f"{command[0]} failed: {' '.join(errors.decode().split())[:300]}")
    return output.decode()
