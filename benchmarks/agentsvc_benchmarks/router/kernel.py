"""Real filtering: the bound lists, as linear chains in the nftables of this process's network namespace.

Listing a long chain takes seconds, so edits never do. They name rules by handle, and handles are
counted here: the kernel numbers a table's chains and rules 1, 2, 3 in the order they are made.
"""

import asyncio
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface
from subprocess import DEVNULL, PIPE

from agentsvc_benchmarks.router.access_list import AccessList, Edit, Entry
from agentsvc_benchmarks.router.config import Binding, Interface
from agentsvc_benchmarks.router.nft_rules import translate

_TABLE = "inet ios"
# What the router itself sends passes neither hook, so outbound lists skip it.
_HOOKS = {"in": ("prerouting", "iifname"), "out": ("forward", "oifname")}
_COUNTER = re.compile(r"counter packets (\d+) .* # handle (\d+)")

Filters = Mapping[Binding, AccessList | None]  # None drops everything


class KernelError(OSError):
    pass


@dataclass
class _Chain:
    name: str
    handles: dict[Entry, range] = field(default_factory=dict)


class Kernel:
    def __init__(self, interfaces: Mapping[str, str], permits_neighbours: bool) -> None:
        self._interfaces = interfaces
        self._permits_neighbours = permits_neighbours
        self._lock = asyncio.Lock()
        self._chains: dict[AccessList, _Chain] = {}
        self._filters: Filters | None = None  # None until the table is known to be as we left it
        self._handle = 0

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

    async def hits(self, acl: AccessList) -> dict[Entry, int]:
        async with self._lock:
            if not (chain := self._chains.get(acl)):
                return {}
            listing = await _run("nft", "--handle", f"list chain {_TABLE} {chain.name}")
            packets = {int(handle): int(count) for count, handle in _COUNTER.findall(listing)}
            return {entry: sum(packets.get(each, 0) for each in own) for entry, own in chain.handles.items()}

    async def _commit(self, filters: Filters) -> None:
        async with self._lock:
            try:
                if script := "\n".join(self._changes(filters)):
                    await _run("nft", "-f", "-", script=script + "\n")
            except OSError:
                self._filters = None
                raise

    def _changes(self, filters: Filters) -> Iterator[str]:
        if self._filters is None:
            yield from self._start_afresh()
        wanted = dict.fromkeys(acl for acl in filters.values() if acl)
        for acl in wanted:
            if acl not in self._chains:
                self._chains[acl] = _Chain(f"list{self._take(1).start}")
                acl.edits = [Edit(entry, True) for entry in acl.entries]
                yield f"add chain {_TABLE} {self._chains[acl].name}"
            edits, acl.edits = acl.edits or [], []
            for edit in edits:
                yield from self._edit(self._chains[acl], edit, acl.version)
        if filters != self._filters:
            yield from (f"flush chain {_TABLE} {hook}" for hook, _ in _HOOKS.values())
            for binding, bound in filters.items():
                yield from self._bind(binding, bound)
        for acl in self._chains.keys() - wanted.keys():
            name, acl.edits = self._chains.pop(acl).name, None
            yield f"flush chain {_TABLE} {name}\ndelete chain {_TABLE} {name}"
        self._filters = filters

    def _start_afresh(self) -> Iterator[str]:
        for acl in self._chains:
            acl.edits = None
        self._chains, self._handle = {}, len(_HOOKS)
        yield f"add table {_TABLE}\ndelete table {_TABLE}\nadd table {_TABLE}"
        for hook, _ in _HOOKS.values():  # ahead of any reassembly, so that fragments are seen as they come
            yield f"add chain {_TABLE} {hook} {{ type filter hook {hook} priority -450; }}"

    def _edit(self, chain: _Chain, edit: Edit, version: int) -> list[str]:
        place = f"rule {_TABLE} {chain.name}"
        if not edit.added:
            return [f"delete {place} handle {handle}" for handle in chain.handles.pop(edit.entry)]
        rules = translate(edit.entry.rule, version)
        chain.handles[edit.entry] = self._take(len(rules))
        start = f"insert {place} handle {chain.handles[edit.before].start}" if edit.before else f"add {place}"
        return [f"{start} {rule}" for rule in rules]

    def _bind(self, binding: Binding, acl: AccessList | None) -> list[str]:
        hook, side = _HOOKS[binding.direction]
        rules = [f"jump {self._chains[acl].name}"] if acl else []
        if acl and binding.version == 6 and self._permits_neighbours:
            rules += [f"icmpv6 type nd-neighbor-{kind} accept" for kind in ("advert", "solicit")]
        rules.append("drop")
        self._take(len(rules))
        match = f'{side} "{self._interfaces[binding.interface]}" meta nfproto ipv{binding.version}'
        return [f"add rule {_TABLE} {hook} {match} {rule}" for rule in rules]

    def _take(self, count: int) -> range:
        self._handle += count
        return range(self._handle - count + 1, self._handle + 1)


async def _run(*command: str, script: str = "") -> str:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE if script else DEVNULL, stdout=PIPE, stderr=PIPE
    )
    output, errors = await process.communicate(script.encode() or None)
    if process.returncode:
        raise KernelError(f"{command[0]} failed: {' '.join(errors.decode().split())[:300]}")
    return output.decode()
