"""One access-list entry, with the object groups that it names, as the fields of rules."""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from agentsvc_policies import addresses, ranges, services, tcp_flags
from agentsvc_policies.address_text import parse_ip
from agentsvc_policies.addresses import BITS, Family, Masked
from agentsvc_policies.errors import quoted
from agentsvc_policies.importing.cisco_config import Row, Section
from agentsvc_policies.importing.common import Fields, address_texts, number, on_line, unsupported
from agentsvc_policies.ios import names
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import ALL_PORTS, ICMP, ICMPV6, TCP, UDP, WITH_PORTS, WITH_TYPES, Service

_OPERATORS = ("eq", "neq", "lt", "gt", "range")
_PROTOCOLS = names.PROTOCOLS | {"ah": 51, "vrrp": 112, "icmpv6": ICMPV6, "icmp6": ICMPV6}
_MOST_DEPTH = 50


class Words(deque[str]):
    """The rest of a line. Keywords may be in any case, but names keep theirs."""

    def peek(self) -> str:
        return self[0].lower() if self else ""

    def take(self) -> str:
        return self.popleft().lower()

    def skip(self, *keywords: str) -> bool:
        return self.peek() in keywords and bool(self.popleft())

    def end(self) -> None:
        if self:
            raise unsupported("the option", " ".join(self))


class _Kind(NamedTuple):
    service: Service | None  # None for every protocol
    source_ports: Ranges | None = None


class EntryReader:
    def __init__(self, family: Family, groups: dict[str, Section], networks: dict[str, list[str]]) -> None:
        """The address groups that entries use are put into `networks`."""
        self._family, self._groups, self._networks = family, groups, networks
        self._network_names: dict[str, str] = {}

    def standard(self, words: Words) -> list[Fields]:
        fields = self._address("source", words) | ({"log": True} if words.skip("log") else {})
        words.end()
        return [fields]

    def extended(self, words: Words) -> list[Fields]:
        grouped = words.skip("object-group")
        kinds = self._service_group(words.popleft()) if grouped else []
        protocol = None if grouped else self._protocol(words.take())
        fields = self._address("source", words)
        source_ports = self._ports(words, protocol)
        fields |= self._address("destination", words)
        if not grouped:
            kinds = [
                _Kind(Service(protocol, self._detail(words, protocol)) if protocol else None, source_ports)
            ]
        options = _options(words, protocol)
        return [fields | transport | options for transport in _transports(kinds)]

    def _protocol(self, word: str) -> int | None:
        if word == ("ip" if self._family == 4 else "ipv6"):
            return None
        own, foreign = (ICMP, ICMPV6) if self._family == 4 else (ICMPV6, ICMP)
        protocol = own if word == "icmp" else _PROTOCOLS.get(word)
        protocol = number(word, 256, "protocol") if protocol is None else protocol
        if protocol == foreign:
            raise unsupported(f"in IPv{self._family}, the protocol", word)
        return services.parse_protocol(f"proto/{protocol}")

    def _address(self, side: str, words: Words) -> Fields:
        if words.skip("any"):
            return {}
        if words.skip("object-group", "addrgroup"):
            return {side: self._network(words.popleft())}
        return {side: self._addresses(words, wildcard=True)}

    def _addresses(self, words: Words, wildcard: bool) -> list[str]:
        family, full = self._family, (1 << BITS[self._family]) - 1
        is_host = words.skip("host")
        base, slash, length = words.take().partition("/")
        if not slash and words.peek().startswith("/"):
            slash, length = "/", words.take()[1:]
        value, mask = self._ip(base), full
        if slash:
            mask = addresses.netmask(family, BITS[family] - number(length, BITS[family] + 1, "prefix length"))
        elif not is_host and re.fullmatch(r"[\d.]+\.\d+|[0-9a-f]*:[0-9a-f:.]*", words.peek()):
            mask = self._ip(given := words.take()) ^ (full if wildcard else 0)
            if (
                value and not value & mask and (mask + 1).bit_count() == 1
            ):  # every bit that was written is lost
                kinds = ("netmask", "wildcard") if wildcard else ("wildcard", "netmask")
                raise ValueError(f"{base} {given} has a {kinds[0]} where IOS takes a {kinds[1]}")
        return address_texts(family, addresses.gather(family, [], [Masked(value & mask, mask)]))

    def _ip(self, word: str) -> int:
        if not re.search("[.:]", word):
            raise ValueError(
                f"{quoted(word)} stands where an address should, and has no equivalent in a policy"
            )
        family, value = parse_ip(word)
        if family != self._family:
            raise ValueError(f"{quoted(word)} is not an IPv{self._family} address")
        return value

    def _detail(self, words: Words, protocol: int) -> Ranges | None:
        if protocol not in WITH_TYPES:
            return self._ports(words, protocol)
        if words.peek() in names.ICMP_TYPES[self._family]:
            words.extendleft(reversed(names.ICMP_TYPES[self._family][words.take()].split("/")))
        if not words.peek().isdecimal():
            return None
        first = number(words.take(), 256, "ICMP type") * 256
        if not words.peek().isdecimal():
            return first, first + 256
        first += number(words.take(), 256, "ICMP code")
        return first, first + 1

    def _ports(self, words: Words, protocol: int | None) -> Ranges | None:
        if protocol not in WITH_PORTS:
            return None
        if words.skip("portgroup"):
            spans: list[ranges.Span] = []
            for line, member in self._members(words.popleft(), "port"):
                with on_line(line):
                    spans += ranges.spans(_operator(member, protocol))
                    member.end()
            return ranges.merge(spans)
        return _operator(words, protocol) if words.peek() in _OPERATORS else None

    def _network(self, group: str) -> str:
        if group not in self._network_names:
            found: list[str] = []
            for line, words in self._members(group, "network", "address"):
                with on_line(line):
                    if words.skip("any"):
                        found += address_texts(self._family, [addresses.EVERYTHING[self._family]])
                    elif words.skip("range"):
                        low, high = sorted((self._ip(words.take()), self._ip(words.take())))
                        found += address_texts(self._family, [(low, high + 1)])
                    else:  # IOS groups have netmasks, and those of NX-OS wildcards
                        found += self._addresses(words, wildcard=self._groups[group].kind == "address")
                    words.end()
            name = "group-" + re.sub(r"[^A-Za-z0-9._-]", "_", group)[:150]
            name += f"-{len(self._networks)}" if name in self._networks else ""
            self._networks[name], self._network_names[group] = found, name
        return self._network_names[group]

    def _service_group(self, group: str) -> list[_Kind]:
        kinds = []
        for line, member in self._members(group, "service"):
            with on_line(line):
                name = member.take()
                for protocol in (TCP, UDP) if name == "tcp-udp" else (self._protocol(name),):
                    words, named_as = Words(member), None if name == "tcp-udp" else protocol
                    if protocol in (TCP, UDP):
                        source_ports = _operator(words, named_as, False) if words.skip("source") else None
                        ports = _operator(words, named_as) if words else None
                    else:
                        source_ports, ports = None, self._detail(words, protocol) if protocol else None
                    kinds.append(_Kind(Service(protocol, ports) if protocol else None, source_ports))
                    words.end()
        return kinds

    def _members(self, group: str, *kinds: str) -> list[tuple[int, Words]]:
        seen: set[str] = set()

        def rows(name: str, path: tuple[str, ...]) -> Iterator[Row]:
            if name not in self._groups or self._groups[name].kind not in kinds:
                raise ValueError(f"the {kinds[0]} object-group {quoted(name)} is not defined in the file")
            if name in path or len(path) > _MOST_DEPTH:
                raise ValueError(f"the object-group {quoted(name)} contains itself, or is nested too deep")
            for row in () if name in seen else self._groups[name].rows:
                if (words := Words(row.text.split())).skip("group-object"):
                    yield from rows(words.popleft(), (*path, name))
                elif words.peek() != "description":
                    yield Row(row.line, re.sub(r"^\d+ (?=\S)", "", row.text))
            seen.add(name)

        if not (found := [(line, Words(text.split())) for line, text in rows(group, ())]):
            raise ValueError(
                f"the object-group {quoted(group)} is empty, and releases differ on what that matches"
            )
        return found


def _operator(words: Words, protocol: int | None, several: bool = True) -> Ranges:
    """With no protocol, the names of both TCP and UDP hold. `several`: eq and neq take a list."""
    known = (
        names.PORTS.get(services.NAMES[protocol], {}) if protocol else names.PORTS["tcp"] | names.PORTS["udp"]
    )

    def port() -> int:
        return known.get(word := words.take()) or number(word, 65536, "port")

    operator = words.take() if words.peek() in _OPERATORS else "eq"
    ports = [port(), *([port()] if operator == "range" else [])]
    while several and operator in ("eq", "neq") and (words.peek().isdecimal() or words.peek() in known):
        ports.append(port())
    listed = ranges.merge((each, each + 1) for each in ports)
    found = {
        "eq": listed,
        "neq": ranges.subtract(ALL_PORTS, listed),
        "lt": ranges.subtract(ALL_PORTS, (ports[0], 65536)),
        "gt": ranges.subtract(ALL_PORTS, (0, ports[0] + 1)),
        "range": (min(ports), max(ports) + 1),
    }[operator]
    if not found:
        raise ValueError(f"`{operator} {ports[0]}` matches no port")
    return found


def _options(words: Words, protocol: int | None) -> Fields:
    found: Fields = {}
    while words:
        word = words.peek()
        if words.skip("log", "log-input"):
            found["log"] = True
        elif protocol != TCP or word not in ("established", "match-all", "match-any", *tcp_flags.BITS):
            words.end()
        elif found.keys() - {"log"}:
            raise ValueError(
                "several TCP flags with no match-all or match-any: releases differ on what that means"
            )
        elif words.skip("established"):
            found["established"] = True
        elif words.skip("match-all", "match-any"):
            flags = [words.take()]
            while words.peek()[:1] in ("+", "-"):
                flags.append(words.take())
            found["tcp_flags"] = " ".join(flags) if word == "match-all" else flags
        else:
            found["tcp_flags"] = f"+{words.take()}"
    return found


def _transports(kinds: list[_Kind]) -> Iterator[Fields]:
    """A rule has one set of source ports."""
    groups: dict[Ranges | None, list[str]] = {}
    for service, source_ports in kinds:
        if service is None:
            yield {}
            return
        groups.setdefault(source_ports, []).extend(services.describe((service,)))
    for source_ports, texts in groups.items():
        yield {"service": texts} | ({"source_port": ranges.describe(source_ports)} if source_ports else {})
