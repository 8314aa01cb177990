"""Sets of IP addresses, and their arithmetic."""

from collections.abc import Iterable, Iterator, Sequence
from socket import AF_INET, AF_INET6, inet_ntop
from typing import Literal, NamedTuple

from agentsvc_policies import ranges
from agentsvc_policies.ranges import Ranges

Family = Literal[4, 6]
FAMILIES: tuple[Family, ...] = (4, 6)
BITS = {4: 32, 6: 128}
EVERYTHING: dict[Family, Ranges] = {family: (0, 1 << BITS[family]) for family in FAMILIES}
MAX_MASKED = 4096
LONG_LIST = 500  # from here on, `long_lists` is quicker for IPv4


class Masked(NamedTuple):
    """The addresses that equal `value` under `mask`. Used where the mask is not contiguous."""

    value: int
    mask: int


# Addresses of one family that a firewall can test in one step. A set is a sequence of parts.
Part = Ranges | Masked
Addresses = dict[Family, Sequence[Part]]


def text(family: Family, address: int) -> str:
    return texts(family, [address])[0]


def texts(family: Family, many: Iterable[int]) -> list[str]:
    kind, size = (AF_INET, 4) if family == 4 else (AF_INET6, 16)
    return [inet_ntop(kind, address.to_bytes(size)) for address in many]


def prefix_text(family: Family, start: int, free_bits: int) -> str:
    return f"{text(family, start)}/{BITS[family] - free_bits}" if free_bits else text(family, start)


def describe(family: Family, part: Part) -> Iterator[str]:
    """Each piece of `part` as a policy would write it: an address, a prefix, a range or a netmask."""
    if isinstance(part, Masked):
        yield f"{text(family, part.value)}/{text(family, part.mask)}"
        return
    for start, stop in ranges.spans(part):
        count = stop - start
        if count.bit_count() == 1 and start % count == 0:
            yield prefix_text(family, start, count.bit_length() - 1)
        else:
            yield f"{text(family, start)}-{text(family, stop - 1)}"


def netmask(family: Family, free_bits: int) -> int:
    return (1 << BITS[family]) - (1 << free_bits)


def overlap(family: Family, a: Part, b: Part) -> bool:
    if isinstance(a, Masked):
        return any(_meet(a, other) for other in _as_masked(family, b))
    return overlap(family, b, a) if isinstance(b, Masked) else ranges.overlap(a, b)


def subtract(family: Family, parts: Sequence[Part], holes: Sequence[Part]) -> Sequence[Part]:
    for hole in holes:
        parts = [left for part in parts for left in _subtract(family, part, hole)]
        _check_count(parts)
    return parts


def disjoint(family: Family, parts: Sequence[Part]) -> list[Part]:
    """The same addresses, none of them in two parts."""
    return [piece for n, part in enumerate(parts) for piece in subtract(family, [part], parts[:n])]


def _subtract(family: Family, part: Part, hole: Part) -> Sequence[Part]:
    if not overlap(family, part, hole):
        return [part]
    if not isinstance(part, Masked) and not isinstance(hole, Masked):
        return [left] if (left := ranges.subtract(part, hole)) else []
    pieces = list(_as_masked(family, part))
    for cut in _as_masked(family, hole):
        pieces = [left for piece in pieces for left in _cut(piece, cut)]
        if isinstance(part, Masked):
            _check_count(pieces)
    return gather(family, [], pieces)


def gather(family: Family, spans: list[ranges.Span], masked: Sequence[Masked]) -> list[Part]:
    """One merged part for all that is contiguous, then a part for each mask that is not."""
    scattered: dict[Masked, None] = {}
    for piece in masked:
        count = (1 << BITS[family]) - piece.mask
        if count.bit_count() == 1:
            spans.append((piece.value, piece.value + count))
        else:
            scattered[piece] = None
    parts: list[Part] = [ranges.merge(spans), *scattered] if spans else [*scattered]
    _check_count(parts)
    return parts


def _as_masked(family: Family, part: Part) -> Iterator[Masked]:
    if isinstance(part, Masked):
        return iter([part])
    return (Masked(start, netmask(family, free)) for start, free in ranges.blocks(part))


def _meet(a: Masked, b: Masked) -> bool:
    return not (a.value ^ b.value) & a.mask & b.mask


def _cut(piece: Masked, hole: Masked) -> Iterator[Masked]:
    """Split `piece` on each bit that only `hole` fixes, keeping the half that `hole` misses."""
    if not _meet(piece, hole):
        yield piece
        return
    value, mask = piece
    while open_bits := hole.mask & ~mask:
        bit = 1 << open_bits.bit_length() - 1
        mask |= bit
        yield Masked(value | (~hole.value & bit), mask)
        value |= hole.value & bit


def _check_count(parts: Sequence[Part]) -> None:
    if len(parts) > MAX_MASKED:
        raise ValueError(f"the non-contiguous masks come to more than {MAX_MASKED:,} separate matches")
