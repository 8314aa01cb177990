"""Sets of TCP flag combinations. Bit n of a set says whether it holds the packets whose flags byte is n."""

import re
from collections.abc import Iterable
from functools import lru_cache

from agentsvc_policies.errors import quoted

BITS = {"ack": 16, "fin": 1, "psh": 8, "rst": 4, "syn": 2, "urg": 32}
ALL = (1 << 64) - 1

Test = tuple[int, int]  # the flags that must be set, and those that are looked at


def passing(value: int, mask: int) -> int:
    return sum(1 << flags for flags in range(64) if flags & mask == value)


def any_of(names: Iterable[str]) -> int:
    return ALL ^ passing(0, sum(BITS[name] for name in set(names)))


ESTABLISHED = any_of(("ack", "rst"))


def parse(items: Iterable[str]) -> int:
    """The packets that pass one of the tests, each like `+syn -ack`."""
    found = 0
    for item in items:
        found |= passing(*parse_test(item))
    return found


def parse_test(item: str) -> Test:
    value = mask = 0
    for word in re.split(r"[\s,]+", item.strip().lower()):
        bit = BITS.get(word[1:] if word[:1] in ("+", "-") else word)
        if not bit or bit & mask:
            raise ValueError(f"{quoted(item)} is not like +syn -ack, with each of {', '.join(BITS)} once")
        value, mask = value | (0 if word[0] == "-" else bit), mask | bit
    return value, mask


@lru_cache(maxsize=1024)
def tests(flags: int) -> tuple[Test, ...]:
    """A few tests that come to `flags`. No packet passes two, so a limit charges none twice."""
    found = []
    for mask in sorted(range(64), key=int.bit_count):
        for value in range(64):
            if flags and not value & ~mask and not (cube := passing(value, mask)) & ~flags:
                found.append((value, mask))
                flags ^= cube
    return tuple(found)


def names(bits: int) -> list[str]:
    return [name for name, bit in BITS.items() if bits & bit]


def describe(test: Test) -> str:
    return " ".join(("+" if test[0] & BITS[name] else "-") + name for name in names(test[1]))
