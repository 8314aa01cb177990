"""What one access-list entry matches: read from what is typed, and printed as the device rewrites it."""

import socket
from typing import Literal, NamedTuple

from agentsvc_benchmarks.router.names import ICMP, MESSAGES, PORTS, PROTOCOLS, TCP, Names
from agentsvc_benchmarks.router.words import Words

Kind = Literal["standard", "extended", "ipv6"]
VERSION: dict[Kind, int] = {"standard": 4, "extended": 4, "ipv6": 6}
ALL_ONES = {4: 2**32 - 1, 6: 2**128 - 1}
LAST_SEQUENCE = 2**31 - 1
_FAMILY = {4: (socket.AF_INET, 4), 6: (socket.AF_INET6, 16)}
_MOST_PORTS = 10
FLAGS = ("ack", "fin", "psh", "rst", "syn", "urg")


class Address(NamedTuple):
    value: int
    mask: int  # the bits that must match


class Ports(NamedTuple):
    operator: str
    numbers: tuple[int, ...]


ANY = Address(0, 0)


class Rule(NamedTuple):
    """Equal rules are duplicates. That is why `log` is kept apart."""

    action: str
    source: Address
    destination: Address = ANY
    protocol: int = 0
    source_ports: Ports | None = None
    destination_ports: Ports | None = None
    message: tuple[int, ...] = ()
    established: bool = False
    fragments: bool = False
    flags: tuple[str, ...] = ()  # one flag, or `match-all` and flags with their signs


class Typed(NamedTuple):
    rule: Rule
    log: str
    sequence: int | None  # IPv6 allows it at the end of the line


def address_text(value: int, version: int) -> str:
    family, size = _FAMILY[version]
    return socket.inet_ntop(family, value.to_bytes(size))


def read_rule(action: str, words: Words, kind: Kind, xe: bool) -> Typed:
    """Read the line from after its `permit` or `deny` to its end."""
    version = VERSION[kind]
    options = ["log"]
    if kind == "standard":
        rule = Rule(action, _read_address(words, kind))
    else:
        protocol = _read_named(words, PROTOCOLS[version], 255)
        names = PORTS.get((protocol, xe))
        source, source_ports = _read_address(words, kind), _read_ports(words, names)
        destination, ports = _read_address(words, kind), _read_ports(words, names)
        message = _read_message(words, version) if protocol == ICMP[version] else ()
        rule = Rule(action, source, destination, protocol, source_ports, ports, message)
        if protocol == TCP:
            rule = rule._replace(flags=_read_flags(words, version))
        options.append("log-input")
        options += ["established"] * (protocol == TCP and not rule.flags) + ["sequence"] * (version == 6)
        options += ["fragments"] * (not (source_ports or ports or message or rule.flags))
    log, sequence = "", None
    while option := words.maybe(options):
        if option == "sequence":
            sequence = words.number(1, LAST_SEQUENCE)
        elif option.startswith("log"):
            log = option
        else:
            rule = rule._replace(established=option == "established", fragments=option == "fragments")
            options = [other for other in options if other not in ("established", "fragments")]
    words.end()
    return Typed(rule, log, sequence)


def _read_named(words: Words, names: Names[int], highest: int) -> int:
    number = words.maybe_number(0, highest)
    return names.values[words.choose(names.values)] if number is None else number


def _read_address(words: Words, kind: Kind) -> Address:
    version = VERSION[kind]
    ones = ALL_ONES[version]

    def number(text: str) -> int:
        return int.from_bytes(socket.inet_pton(_FAMILY[version][0], text))

    def prefix(text: str) -> tuple[int, int]:
        address, length = text.split("/")
        if not (length.isdigit() and int(length) <= 128):
            raise ValueError(length)
        return number(address), ones >> int(length)

    keyword = words.maybe(("any", "host"))
    if keyword == "any":
        return ANY
    if keyword == "host":
        return Address(words.value("ADDRESS", number), ones)
    if version == 6:
        value, wildcard = words.value("X:X:X:X::X/<0-128>", prefix)
    else:
        value = words.value("A.B.C.D", number)
        alone = kind == "standard" and not words.peek()[:1].isdigit()
        wildcard = 0 if alone else words.value("A.B.C.D", number)
    return Address(value & ~wildcard, ones ^ wildcard)


def _read_ports(words: Words, names: Names[int] | None) -> Ports | None:
    if names is None or words.peek() == "log":
        return None
    if not (operator := words.maybe(("eq", "neq", "lt", "gt", "range"))):
        return None
    numbers = [_read_named(words, names, 65535)]
    if operator == "range":
        numbers = sorted([*numbers, _read_named(words, names, 65535)])
    elif operator in ("eq", "neq"):  # further names must be whole, or `host` would be read as `hostname`
        while len(numbers) < _MOST_PORTS and (words.peek().isdigit() or words.peek() in names.values):
            numbers.append(_read_named(words, names, 65535))
    return Ports(operator, tuple(dict.fromkeys(numbers) if operator != "range" else numbers))


def _read_flags(words: Words, version: int) -> tuple[str, ...]:
    if words.peek() in FLAGS:
        return (words.choose(FLAGS),)
    if version == 6 or not words.maybe(("match-all",)):
        return ()
    signed = [sign + flag for flag in FLAGS for sign in "+-"]
    found = {words.choose(signed)}
    while flag := words.maybe(signed):
        found.add(flag)
    return ("match-all", *sorted(found, key=signed.index))


def _read_message(words: Words, version: int) -> tuple[int, ...]:
    if (kind := words.maybe_number(0, 255)) is not None:
        code = words.maybe_number(0, 255)
        return (kind,) if code is None else (kind, code)
    name = words.maybe(MESSAGES[version].values)
    return MESSAGES[version].values[name] if name else ()


def rule_text(rule: Rule, log: str, kind: Kind, xe: bool, *, in_config: bool) -> str:
    padded = kind == "standard" or (kind == "extended" and in_config)
    parts = [rule.action.ljust(6) if padded else rule.action]
    version = VERSION[kind]
    if kind == "standard":
        source = _address(rule.source, 4).removeprefix("host ")
        parts.append(source if in_config else source.replace(" ", ", wildcard bits "))
    else:
        parts.append(PROTOCOLS[version].names.get(rule.protocol) or str(rule.protocol))
        for address, ports in ((rule.source, rule.source_ports), (rule.destination, rule.destination_ports)):
            parts.append(_address(address, version))
            if ports:
                names = PORTS[rule.protocol, xe].names
                parts += [ports.operator, *(names.get(port) or str(port) for port in ports.numbers)]
        if rule.message:
            parts.append(MESSAGES[version].names.get(rule.message) or " ".join(map(str, rule.message)))
    parts += rule.flags
    parts += ["established"] * rule.established + [log] * bool(log) + ["fragments"] * rule.fragments
    return " ".join(parts)


def _address(address: Address, version: int) -> str:
    if not address.mask:
        return "any"
    text = address_text(address.value, version).upper()
    if address.mask == ALL_ONES[version]:
        return f"host {text}"
    if version == 6:
        return f"{text}/{address.mask.bit_count()}"
    return f"{text} {address_text(ALL_ONES[4] ^ address.mask, 4)}"
