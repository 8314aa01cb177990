"""Output filters that pick entries of a list by sequence number, in the router's own regular expressions."""

from collections.abc import Iterator

from agentsvc_policies import ranges
from agentsvc_policies.addresses import Family
from agentsvc_policies.ranges import Ranges

_MOST_CHARACTERS = 150  # a line holds about 254, with the command and the list's name


def patterns(family: Family, numbers: Ranges) -> list[str]:
    """Together they match the entries with these numbers, and now and then another."""
    choices: list[str] = []
    for span in ranges.spans(numbers):
        for digits in _digits(*span):
            if choices and len(choices[-1]) + len(digits) < _MOST_CHARACTERS:
                choices[-1] += f"|{digits}"
            else:
                choices.append(digits)
    return [f"^ *({choice}) [pdeD]" if family == 4 else f"sequence ({choice})$" for choice in choices]


def _digits(start: int, stop: int) -> Iterator[str]:
    """From 1995 to 2300: `199[5-9]` and `2[0-2]..`."""
    while start < stop:
        free = min(len(str(start)) - len(str(start).rstrip("0")), len(str(stop - start)) - 1)
        head, first = divmod(start // 10**free, 10)
        last = min(9, first + (stop - start) // 10**free - 1)
        yield f"{head or ''}{first if first == last else f'[{first}-{last}]'}{'.' * free}"
        start += (last - first + 1) * 10**free
