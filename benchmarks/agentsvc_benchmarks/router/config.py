"""The running configuration, and its text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import IPv4Interface, IPv6Interface
from typing import NamedTuple

from agentsvc_benchmarks.router.access_list import AccessList
from agentsvc_benchmarks.router.words import Words

BIND = {4: "ip access-group", 6: "ipv6 traffic-filter"}
DIRECTIONS = ("in", "out")


@dataclass
class Interface:
    ipv4: list[IPv4Interface] = field(default_factory=list)
    ipv6: list[IPv6Interface] = field(default_factory=list)


class Binding(NamedTuple):
    interface: str
    version: int
    direction: str


@dataclass
class Config:
    xe: bool
    interfaces: dict[str, Interface]
    hostname: str = "Router"
    lists: dict[str, AccessList] = field(default_factory=dict)
    built_in: frozenset[AccessList] = frozenset()  # listed by `show`, and absent from the text
    bindings: dict[Binding, str] = field(default_factory=dict)
    switches: set[str] = field(default_factory=set)  # global commands that are either there or not
    archive_path: str | None = None

    def find(self, name: str, version: int | None = None) -> AccessList | None:
        found = self.lists.get(name)
        return found if found and found.exists and version in (None, found.version) else None

    def ordered_lists(self) -> list[AccessList]:
        def place(acl: AccessList) -> tuple[object, ...]:
            return acl.version, acl.kind != "standard", acl.name.zfill(4) if acl.name.isdigit() else acl.name

        return sorted((acl for acl in self.lists.values() if acl.exists), key=place)

    def in_force(self) -> dict[Binding, AccessList]:
        """The bindings that filter. One to a missing or empty list permits everything."""
        return {
            binding: acl
            for binding, name in self.bindings.items()
            if (acl := self.find(name, binding.version)) and acl.entries
        }

    def read_interface(self, words: Words) -> str:
        """Read a name such as `Gi0/1` or `gig 0/1`, and return it in full."""
        start, typed = words.at, words.word()
        if typed.isalpha() and words.peek()[:1].isdigit():
            typed += words.word()
        if match := re.fullmatch(r"([a-z-]+)(\d[\d/.]*)", typed.lower()):
            for name in self.interfaces:
                if re.fullmatch(rf"{match[1]}\D*{re.escape(match[2])}", name.lower()):
                    return name
        words.at = start
        words.fail()

    def interface_lines(self, name: str) -> Iterator[str]:
        interface = self.interfaces[name]
        yield f"interface {name}"
        for index, address in enumerate(interface.ipv4):
            yield f" ip address {address.ip} {address.netmask}{' secondary' * bool(index)}"
        if not interface.ipv4:
            yield " no ip address"
        yield from self._binding_lines(name, 4)
        yield from (f" ipv6 address {str(each).upper()}" for each in interface.ipv6 if not each.is_link_local)
        yield from self._binding_lines(name, 6)

    def text(self) -> str:
        lines = ["!", f"version {'17.18' if self.xe else '15.9'}", "!", f"hostname {self.hostname}", "!"]
        if self.archive_path:
            lines += ["archive", f" path {self.archive_path}", "!"]
        for name in self.interfaces:
            lines += [*self.interface_lines(name), "!"]
        lines += [*sorted(self.switches), "!"]
        for acl in self.ordered_lists():
            if acl not in self.built_in:
                lines += acl.configured()
        return "\n".join([*lines, "!", "end", ""])

    def _binding_lines(self, interface: str, version: int) -> Iterator[str]:
        for direction in DIRECTIONS:
            if name := self.bindings.get(Binding(interface, version, direction)):
                yield f" {BIND[version]} {name} {direction}"
