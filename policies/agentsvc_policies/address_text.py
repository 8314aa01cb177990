"""Reading addresses as people write them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from socket import AF_INET, AF_INET6, inet_pton
from typing import Any, NamedTuple

from agentsvc_policies import addresses
from agentsvc_policies.addresses import BITS, EVERYTHING, FAMILIES, LONG_LIST, Addresses, Family, Masked
from agentsvc_policies.errors import invalid, quoted
from agentsvc_policies.ranges import Span

MAX_ADDRESSES = 2_000_000
_MAPPED = 0xFFFF  # the upper 96 bits of ::ffff:a.b.c.d
_LEADING_ZERO = re.compile(r"(?:^|[.:])0\d+\.|\.0\d+$")


class _Found(NamedTuple):
    spans: dict[Family, list[Span]]
    masked: dict[Family, list[Masked]]
    arrays: list[Any]  # of IPv4 spans


class AddressReader:
    """Reads the address fields of one policy, and keeps the notes that they give rise to."""

    def __init__(self, networks: Mapping[str, Sequence[str]] | None = None) -> None:
        self.networks = networks or {}
        self.admit: Callable[[Family, Span], bool] | None = None  # sees each prefix before it is merged
        self.cleared: dict[str, str] = {}  # what was written with host bits, and how it was read
        self.count = 0

    def read(self, items: Sequence[str]) -> Addresses:
        found = _Found({4: [], 6: []}, {4: [], 6: []}, [])
        self._collect(items, found, self.networks)
        spans, masked, arrays = found
        if not arrays:
            return {f: addresses.gather(f, spans[f], masked[f]) for f in FAMILIES if spans[f] or masked[f]}
        from agentsvc_policies import long_lists

        four = [*filter(None, [long_lists.merge(arrays, spans[4])]), *addresses.gather(4, [], masked[4])]
        parts: Addresses = {4: four, 6: addresses.gather(6, spans[6], masked[6])}
        return {family: each for family, each in parts.items() if each}

    def _collect(self, items: Sequence[str], found: "_Found", networks: Mapping[str, Sequence[str]]) -> None:
        self.count += len(items)
        if self.count > MAX_ADDRESSES:
            raise invalid(f"a policy may use at most {MAX_ADDRESSES:,} addresses")
        left = items
        if len(items) >= LONG_LIST:
            from agentsvc_policies import long_lists

            arrays, left = long_lists.read(items)
            found.arrays.extend(arrays)
        for item in left:
            try:
                if (text := item.strip()) in networks:
                    self._collect(networks[text], found, {})
                    continue
                for family, entry in self._entry(text):
                    if isinstance(entry, Masked):
                        found.masked[family].append(entry)
                    elif self.admit is None or self.admit(family, entry):
                        found.spans[family].append(entry)
            except ValueError as error:
                raise invalid(str(error), *([items.index(item)] if len(items) > 1 else [])) from None

    def _entry(self, item: str) -> Iterable[tuple[Family, Span | Masked]]:
        if item.lower() == "any":
            return [(family, (0, EVERYTHING[family][1])) for family in FAMILIES]
        if "," in item or ";" in item:
            raise ValueError(f"{quoted(item)} holds several values; write a list: [a, b]")
        if "/" in item:
            return [self._network(item)]
        first, dash, last = item.partition("-")
        if not dash or not any(mark in first for mark in ".:"):
            family, host = parse_host(item)
            return [(family, (host, host + 1))]
        (family, low), (other, high) = parse_host(first), parse_host(last)
        if family != other or low > high:
            raise ValueError(f"the range {quoted(item)} must run from low to high within one IP family")
        return [(family, (low, high + 1))]

    def _network(self, item: str) -> tuple[Family, Span | Masked]:
        base, _, suffix = item.partition("/")
        family, value = parse_ip(base)
        bits, suffix = BITS[family], suffix.strip()
        if suffix.isdecimal() and len(suffix) <= 3 and int(suffix) <= bits:
            mask = (1 << bits) - (1 << bits - int(suffix))
        elif suffix.isdecimal() or ("." if family == 4 else ":") not in suffix:
            raise ValueError(f"{quoted(item)} needs a prefix length from 0 to {bits}, or a netmask")
        else:
            mask = parse_ip(suffix)[1]
            if (mask + 1).bit_count() == 1 and value & ~mask:
                raise ValueError(f"{quoted(item)} has a wildcard mask; write a netmask or a prefix length")
        if family == 6 and value >> 32 == _MAPPED and mask >> 32 == (1 << 96) - 1:
            family, bits, value, mask = 4, 32, value & 0xFFFFFFFF, mask & 0xFFFFFFFF
        start, count = value & mask, (1 << bits) - mask
        entry = (start, start + count) if count.bit_count() == 1 else Masked(start, mask)
        if start != value:
            self.cleared[item] = next(addresses.describe(family, entry))
        return family, entry


def parse_host(item: str) -> tuple[Family, int]:
    family, value = parse_ip(item)
    return (4, value & 0xFFFFFFFF) if family == 6 and value >> 32 == _MAPPED else (family, value)


def parse_addresses(items: Sequence[str]) -> Addresses:
    return AddressReader().read(items)


def parse_ip(item: str) -> tuple[Family, int]:
    item = item.strip()
    try:
        if ":" in item:
            return 6, int.from_bytes(inet_pton(AF_INET6, item))
        return 4, int.from_bytes(inet_pton(AF_INET, item))
    except (OSError, ValueError):
        if _LEADING_ZERO.search(item):
            cause = "has a leading zero, which some tools read as octal; write it without"
        elif item[:1].isalpha() and ":" not in item:
            cause = "is neither an IP address nor the name of a network"
        else:
            cause = "is not an IP address"
        raise ValueError(f"{quoted(item)} {cause}") from None
