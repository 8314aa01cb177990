"""Access-list entries in one spelling.

A router rewrites what it is told: names for numbers, `host` for a full mask, upper-case IPv6. Everything is
compared in the spelling made here, which is also what we send: an extended entry with no sequence number.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping

from agentsvc_policies import addresses
from agentsvc_policies.address_text import parse_ip
from agentsvc_policies.addresses import BITS, Family
from agentsvc_policies.ios import names

ANY_PROTOCOL = {4: "ip", 6: "ipv6"}
_SPELLED_OUT = {4: {1: "icmp", 6: "tcp", 17: "udp"}, 6: {58: "icmp", 6: "tcp", 17: "udp"}}
_PLAIN_HOST = re.compile(r"(?:deny|permit) ip host [\d.]+ any")
_LOGGING = re.compile(r" log(?:-input)?\b")


def protocol_text(family: Family, number: int) -> str:
    return _SPELLED_OUT[family].get(number, str(number))


def address_text(family: Family, value: int, mask: int) -> str:
    full = (1 << BITS[family]) - 1
    if mask == 0:
        return "any"
    base, wildcard = addresses.texts(family, (value & mask, full ^ mask))
    if mask == full:
        return f"host {base}"
    contiguous = (full - mask + 1).bit_count() == 1
    return f"{base}/{mask.bit_count()}" if family == 6 and contiguous else f"{base} {wildcard}"


def identity(entry: str) -> str:
    """A list holds only one of two entries that differ in nothing but logging."""
    return _LOGGING.sub("", entry) if " log" in entry else entry


def canonical(text: str, family: Family, standard: bool = False) -> str:
    """An entry as we would write it. Options and forms that we do not know stay as they are."""
    if _PLAIN_HOST.fullmatch(text):
        return text
    words = deque(text.replace(", wildcard bits", "").split() if standard else text.split())
    try:
        return " ".join(_standard(words) if standard else _extended(words, family))
    except (ValueError, IndexError, OverflowError):
        return " ".join(text.split())


def _standard(words: deque[str]) -> Iterable[str]:
    action = words.popleft()
    if words[0][0].isdigit() and not (len(words) > 1 and words[1][0].isdigit()):
        words.appendleft("host")
    return action, "ip", _address(words, 4), "any", *words


def _extended(words: deque[str], family: Family) -> Iterable[str]:
    action, protocol = words.popleft(), words.popleft()
    if action not in ("permit", "deny"):
        raise ValueError(action)
    if protocol == "object-group":
        protocol += f" {words.popleft()}"
    elif protocol != "icmp" and (protocol.isdecimal() or protocol in names.PROTOCOLS):
        protocol = protocol_text(family, names.PROTOCOLS.get(protocol) or int(protocol))
    ports = names.PORTS.get(protocol, {})
    ends = [part for _ in range(2) for part in (_address(words, family), *_ports(words, ports))]
    if protocol == "icmp" and words and words[0] in names.ICMP_TYPES[family]:
        words[0] = names.ICMP_TYPES[family][words[0]].replace("/", " ")
    flags = iter(sorted((word for word in words if word[0] in "+-"), key=lambda word: word[1:]))
    return action, protocol, *ends, *(next(flags) if word[0] in "+-" else word for word in words)


def _address(words: deque[str], family: Family) -> str:
    word, full = words.popleft(), (1 << BITS[family]) - 1
    if word == "any":
        return word
    if word in ("object-group", "addrgroup"):
        return f"{word} {words.popleft()}"
    if word == "host":
        return address_text(family, parse_ip(words.popleft())[1], full)
    base, slash, length = word.partition("/")
    mask = (
        addresses.netmask(family, BITS[family] - int(length))
        if slash
        else full ^ parse_ip(words.popleft())[1]
    )
    return address_text(family, parse_ip(base)[1], mask)


def _ports(words: deque[str], known: Mapping[str, int]) -> list[str]:
    if not words or words[0] not in ("eq", "neq", "lt", "gt", "range"):
        return []
    found = [words.popleft()]
    while words and (words[0].isdecimal() or words[0] in known):
        word = words.popleft()
        found.append(str(known.get(word, word)))
    return found
