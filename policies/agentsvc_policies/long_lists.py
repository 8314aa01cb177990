"""Long lists of IPv4 addresses, as arrays. Import it only for one, since numpy is slow to import.

Work goes in steps, because other threads can run only between two of them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from socket import AF_INET, inet_pton

import numpy
from numpy.typing import NDArray

from agentsvc_policies.ranges import Ranges, Span

Numbers = NDArray[numpy.int64]

_STEP = 16_384
_SIZES = {str(length): 1 << 32 - length for length in range(17, 33)}  # wider ones may cover a private range
_OCTETS = numpy.frombuffer(b"".join((b"%d." % n).rjust(4, b"\0") for n in range(256)), numpy.uint32)


def read(items: Sequence[str]) -> tuple[list[Numbers], list[str]]:
    """The plainly written hosts and prefixes, as rows of start and stop; and the items that are left."""
    found, left = [], list[str]()
    for first in range(0, len(items), _STEP):
        some = others = items[first : first + _STEP]
        hosts = [item for item in some if "/" not in item and ":" not in item]
        rest = [item for item in some if "/" in item or ":" in item] if len(hosts) < len(some) else []
        prefixes = [parts for item in rest if (parts := item.partition("/"))[2] in _SIZES and ":" not in item]
        with suppress(OSError, ValueError):
            packed = b"".join(map(partial(inet_pton, AF_INET), hosts + [parts[0] for parts in prefixes]))
            starts = numpy.frombuffer(packed, ">u4").astype(numpy.int64)
            sizes = numpy.ones_like(starts)
            sizes[len(hosts) :] = [_SIZES[parts[2]] for parts in prefixes]
            if not (starts % sizes).any():
                found.append(numpy.stack((starts, starts + sizes), axis=1))
                others = [item for item in rest if len(prefixes) < len(rest) and _is_left(item)]
        left += others
    return found, left


def _is_left(item: str) -> bool:
    return ":" in item or item.partition("/")[2] not in _SIZES


def merge(arrays: Sequence[Numbers], spans: Sequence[Span]) -> Ranges:
    rows = numpy.concatenate([*arrays, numpy.array(spans, numpy.int64).reshape(-1, 2)])
    starts, stops = numpy.sort(rows[:, 0]), numpy.sort(rows[:, 1])
    gaps = numpy.flatnonzero(starts[1:] > stops[:-1])
    edges = numpy.concatenate(
        (starts[:1], numpy.stack((stops[gaps], starts[gaps + 1]), axis=1).ravel(), stops[-1:])
    )
    merged: list[int] = []
    for first in range(0, len(edges), _STEP):
        merged += edges[first : first + _STEP].tolist()
    return tuple(merged) if len(rows) else ()


def prefixes(part: Ranges, expanded: Sequence[int]) -> Iterator[tuple[int, Numbers]]:
    """The starts of the prefixes that cover `part`, by length. One of length N becomes `expanded[N]`."""
    for first in range(0, len(part), 2 * _STEP):
        some = part[first : first + 2 * _STEP]
        starts, stops = numpy.fromiter(some, numpy.int64, len(some)).reshape(-1, 2).T
        while len(starts):
            fitting = numpy.int64(1) << numpy.frexp(stops - starts)[1] - 1
            sizes = numpy.minimum(fitting, numpy.where(starts, starts & -starts, fitting))
            free_bits = numpy.frexp(sizes)[1] - 1
            for free in numpy.flatnonzero(numpy.bincount(free_bits)).tolist():
                length = expanded[32 - free]
                offsets = numpy.arange(0, 1 << free, 1 << 32 - length)
                yield length, (starts[free_bits == free, None] + offsets).ravel()
            unfinished = starts + sizes < stops
            starts, stops = (starts + sizes)[unfinished], stops[unfinished]


def texts(numbers: Numbers) -> list[str]:
    octets = _OCTETS[numbers.astype(">u4").view(numpy.uint8)].view(numpy.uint8)
    octets[15::16] = ord(" ")
    return octets.tobytes().replace(b"\0", b"").decode().split()
