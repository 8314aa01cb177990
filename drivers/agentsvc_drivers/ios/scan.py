"""Comparing long lists with what we know of them, a slice at each check."""

from bisect import bisect_left

from agentsvc_drivers.ios import router
from agentsvc_drivers.ios.cli import Cli
from agentsvc_policies.ios.held import LAST_SEQUENCE, ListId, Listing

ENTRIES_A_CHECK = 2000


class Scan:
    """Slices cover every sequence number, used or not, so that a stray entry is found as well."""

    def __init__(self) -> None:
        self._next: dict[ListId, int] = {}

    async def agrees(self, cli: Cli, each: ListId, known: Listing) -> bool:
        """Whether the next slice of the list is as known."""
        numbers, start = known.numbers, self._next.pop(each, 1)
        first = bisect_left(numbers, start)
        if first + ENTRIES_A_CHECK < len(numbers):
            self._next[each] = numbers[first + ENTRIES_A_CHECK]
        seen = await router.some(cli, each, (start, self._next.get(each, LAST_SEQUENCE + 1)))
        due = numbers[first : first + ENTRIES_A_CHECK]
        return all(seen.get(number) == known.entries.get(number) for number in (*due, *seen))
