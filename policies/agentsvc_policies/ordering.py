"""Which items of a list can stay where they are."""

from bisect import bisect_right
from collections.abc import Sequence


def longest_ordered(ranks: Sequence[int]) -> Sequence[int]:
    """The indexes of a longest subsequence in which the ranks never fall."""
    if list(ranks) == sorted(ranks):
        return range(len(ranks))
    tails: list[int] = []  # for each length, the lowest rank that such a subsequence can end in
    ends: list[int] = []
    links: list[int | None] = []
    for index, rank in enumerate(ranks):
        length = bisect_right(tails, rank)
        links.append(ends[length - 1] if length else None)
        tails[length : length + 1], ends[length : length + 1] = [rank], [index]
    found = [ends[-1]]
    while (link := links[found[-1]]) is not None:
        found.append(link)
    return found[::-1]
