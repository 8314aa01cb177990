"""Sets of integers, held as sorted edges: `(start, stop, start, stop, ...)`, each stop exclusive."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

Ranges = tuple[int, ...]
Span = tuple[int, int]


def merge(spans: Iterable[Span]) -> Ranges:
    edges: list[int] = []
    end = -1
    for start, stop in sorted(spans):
        if start > end:
            edges += (start, stop)
            end = stop
        elif stop > end:
            edges[-1] = end = stop
    return tuple(edges)


def spans(ranges: Ranges) -> Iterator[Span]:
    edges = iter(ranges)
    return zip(edges, edges, strict=True)


def values(ranges: Ranges) -> Iterator[int]:
    return (value for span in spans(ranges) for value in range(*span))


def size(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2])


def overlap(a: Ranges, b: Ranges) -> bool:
    """Whether they share a value. The cost follows the smaller of the two."""
    small, large = (a, b) if len(a) < len(b) else (b, a)
    for start, stop in spans(small):
        index = bisect_right(large, start)
        if index % 2 or (index < len(large) and large[index] < stop):
            return True
    return False


def subtract(ranges: Ranges, holes: Ranges) -> Ranges:
    edges: list[int] = []
    done = 0
    for start, stop in spans(holes):
        first = bisect_left(ranges, start, done)
        edges += ranges[done:first]
        done = bisect_right(ranges, stop, first)
        if first % 2:
            edges.append(start)
        if done % 2:
            edges.append(stop)
    return (*edges, *ranges[done:])


def blocks(ranges: Ranges) -> Iterator[tuple[int, int]]:
    """The fewest aligned blocks that cover `ranges`, each as its start and its number of free bits."""
    for start, stop in spans(ranges):
        while start < stop:
            free = (stop - start).bit_length() - 1
            if free and start:
                free = min(free, (start & -start).bit_length() - 1)
            yield start, free
            start += 1 << free


def block_count(ranges: Ranges) -> int:
    """How many `blocks` gives, without making them."""
    if size(ranges) == len(ranges) // 2:
        return len(ranges) // 2
    count = 0
    for start, stop in spans(ranges):
        free = (start ^ stop).bit_length() - 1
        middle = stop >> free << free  # the roundest number in the span; blocks grow up to it, then shrink
        count += (middle - start).bit_count() + (stop - middle).bit_count()
    return count


def describe(ranges: Ranges, dash: str = "-") -> list[str]:
    return [str(start) if stop == start + 1 else f"{start}{dash}{stop - 1}" for start, stop in spans(ranges)]
