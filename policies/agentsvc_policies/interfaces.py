"""Sets of interface names. A name that ends in `*` stands for all that start like it."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentsvc_policies.errors import quoted

MAX_NAMES = 256
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,13}[A-Za-z0-9_.@*-]?")


class Interfaces(NamedTuple):
    """Those of `names` that are not in `but`. A packet with no such interface has the name ""."""

    names: tuple[str, ...] = ("*",)
    but: tuple[str, ...] = ()

    def has(self, name: str) -> bool:
        return _within(name, self.names) and not _within(name, self.but)

    def each(self) -> Iterator[tuple[str, list[str]]]:
        """Each name, with the exceptions that bear on it."""
        return ((name, [hole for hole in self.but if _within(hole, [name])]) for name in self.names)


EVERY = Interfaces()


def parse_names(items: Iterable[str]) -> list[str]:
    found = [re.sub(r"\+$", "*", item.strip()) for item in items]
    for name in found:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{quoted(name)} is not the name of a Linux interface, like eth0 or tun*")
    if len(found) > MAX_NAMES:
        raise ValueError(f"may name at most {MAX_NAMES} interfaces")
    return found


def gather(names: Iterable[str], but: Iterable[str] = ()) -> Interfaces:
    """In its shortest form, in which no two names share an interface. With no `names`, it is empty."""
    holes = _outermost(but)
    kept = tuple(name for name in _outermost(names) if not _within(name, holes))
    return Interfaces(kept, tuple(hole for hole in holes if _within(hole, kept)))


def intersect(a: Interfaces, b: Interfaces) -> Interfaces:
    shared = [name for one, other in ((a, b), (b, a)) for name in one.names if _within(name, other.names)]
    return gather(shared, a.but + b.but)


def subtract(a: Interfaces, b: Interfaces) -> list[Interfaces]:
    pieces = gather(a.names, a.but + b.names), intersect(a, Interfaces(b.but))
    return [piece for piece in pieces if piece.names]


def _within(name: str, names: Iterable[str]) -> bool:
    return any(name.startswith(other[:-1]) if other.endswith("*") else name == other for other in names)


def _outermost(names: Iterable[str]) -> tuple[str, ...]:
    given = set(names)
    wild = {name for name in given if name.endswith("*")}
    return tuple(sorted(name for name in given if not _within(name, wild - {name})))
