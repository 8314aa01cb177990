"""One iptables rule: the packets that it matches, and its target."""

import re
from collections import deque
from typing import Any, NamedTuple

from agentsvc_policies import interfaces, ranges, services, tcp_flags
from agentsvc_policies.address_text import parse_addresses
from agentsvc_policies.addresses import Family, Part
from agentsvc_policies.errors import quoted
from agentsvc_policies.importing import boxes
from agentsvc_policies.importing.boxes import ALL, Box
from agentsvc_policies.importing.common import number, on_line, unsupported
from agentsvc_policies.importing.iptables_dump import Row
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.ios.names import PORTS
from agentsvc_policies.ranges import Ranges
from agentsvc_policies.services import ALL_PORTS, ICMP, ICMPV6, TCP, WITH_PORTS

LOGGING = ("LOG", "NFLOG", "ULOG")
_WORD = re.compile(r'"((?:[^"\\]|\\.)*)"|(\S+)')
_MODULES = {
    "tcp", "udp", "sctp", "icmp", "icmp6", "icmpv6", "multiport", "state", "conntrack", "iprange", "set",
    "comment", "limit",
}  # fmt: skip
_SHORT = {
    "--source": "-s", "--src": "-s", "--src-range": "-s", "--destination": "-d", "--dst": "-d",
    "--dst-range": "-d", "--protocol": "-p", "--in-interface": "-i", "--out-interface": "-o", "--jump": "-j",
    "--goto": "-g", "--match": "-m", "--source-port": "--sport", "--sports": "--sport",
    "--source-ports": "--sport", "--destination-port": "--dport", "--dports": "--dport",
    "--destination-ports": "--dport", "--ctstate": "--state", "--icmpv6-type": "--icmp-type",
}  # fmt: skip
_LOG_SWITCHES = {
    "--log-uid",
    "--log-tcp-sequence",
    "--log-tcp-options",
    "--log-ip-options",
    "--log-macdecode",
}
_ICMP_NAMES = {
    4: {"echo-reply": "0", "destination-unreachable": "3", "port-unreachable": "3/3", "source-quench": "4",
        "fragmentation-needed": "3/4", "redirect": "5", "echo-request": "8", "ping": "8",
        "time-exceeded": "11", "parameter-problem": "12", "timestamp-request": "13", "timestamp-reply": "14"},
    6: {"destination-unreachable": "1", "packet-too-big": "2", "time-exceeded": "3", "parameter-problem": "4",
        "echo-request": "128", "ping": "128", "echo-reply": "129", "router-solicitation": "133",
        "router-advertisement": "134", "neighbour-solicitation": "135", "neighbor-solicitation": "135",
        "neighbour-advertisement": "136", "neighbor-advertisement": "136", "redirect": "137"},
}  # fmt: skip


class ChainRule(NamedTuple):
    line: int
    packets: list[Box]
    target: str  # empty if it only counts
    goto: bool
    comment: str


class RuleReader:
    def __init__(self, family: Family, sets: dict[str, list[Row]], root: str) -> None:
        """`root` is the chain from which the rules are reached."""
        self._family, self._sets = family, sets
        self._lacking = {"INPUT": "-o", "PREROUTING": "-o", "OUTPUT": "-i"}.get(root)
        self._protocol: int | None = None

    def read(self, row: Row) -> ChainRule:
        words = deque(bare or re.sub(r"\\(.)", r"\1", inside) for inside, bare in _WORD.findall(row.text))
        packets, target, goto, comment, limited = [ALL], "", False, "", False
        self._protocol = None
        with on_line(row.line):
            while words:
                negated = words[0] == "!" and bool(words.popleft())
                option = _SHORT.get(word := words.popleft(), word)
                if words and words[0] == "!" and option not in ("--syn", "--comment", *_LOG_SWITCHES):
                    negated = bool(words.popleft())  # where old versions put it
                if option in ("-j", "-g"):
                    target, goto = words.popleft(), option == "-g"
                elif option == "-m":
                    if (module := words.popleft()) not in _MODULES:
                        raise unsupported("the match", f"-m {module}")
                    limited |= module == "limit"
                elif option == "--comment":
                    comment = words.popleft()
                elif option in ("--limit", "--limit-burst", "--reject-with") or (
                    target in LOGGING and option.startswith(f"--{target.lower()}-")
                ):
                    if option not in _LOG_SWITCHES:
                        words.popleft()
                elif (chosen := self._match(option, words, negated)) is not None:
                    chosen = boxes.subtract(self._family, [ALL], chosen) if negated else chosen
                    packets = boxes.intersect(self._family, packets, chosen)
                elif target and target not in ("ACCEPT", "DROP", "REJECT", "RETURN", *LOGGING):
                    raise unsupported("the target", f"{target} {word}")
                else:
                    raise unsupported("the option", word)
            if limited and target not in LOGGING:
                raise unsupported("the match", "-m limit")
        return ChainRule(row.line, packets, target, goto, comment)

    def _match(self, option: str, words: deque[str], negated: bool) -> list[Box] | None:
        match option:
            case "-s" | "-d":
                parts = self._addresses(words.popleft().split(","))
                return [Box(source=parts) if option == "-s" else Box(destination=parts)]
            case "-i" | "-o":
                return self._interfaces(option, [words.popleft()])
            case "-p":
                return self._read_protocol(words.popleft().lower(), negated)
            case "--sport" | "--dport" | "--ports":
                protocol = self._needs(option, *WITH_PORTS)
                ports = _ports(words.popleft(), protocol)
                either = Box(source_ports=ports), _service(protocol, ports)
                return list({"--sport": either[:1], "--dport": either[1:], "--ports": either}[option])
            case "--syn" | "--tcp-flags":
                self._needs(option, TCP)
                given = (
                    ("FIN,SYN,RST,ACK", "SYN") if option == "--syn" else (words.popleft(), words.popleft())
                )
                mask, value = map(_flag_bits, given)
                return [Box(flags=flags)] if (flags := tcp_flags.passing(value, mask)) else []
            case "--icmp-type":
                return [self._icmp(self._needs(option, ICMP, ICMPV6), words.popleft().lower())]
            case "--state":
                states = frozenset(words.popleft().lower().split(","))
                if unknown := states.difference(boxes.STATES):
                    raise unsupported("the state", min(unknown).upper())
                return [Box(states=states)]
            case "--match-set":
                return self._set(words.popleft(), words.popleft().split(","))
        return None

    def _needs(self, option: str, *protocols: int) -> int:
        if self._protocol is None or self._protocol not in protocols:
            raise ValueError(f"{option} needs -p {services.NAMES[min(protocols)]} or the like before it")
        return self._protocol

    def _read_protocol(self, name: str, negated: bool) -> list[Box]:
        if name in ("all", "0", "ip"):
            return [ALL]
        name = {"ipv6": "41", "ipencap": "4", "ipip": "94", "udplite": "136", "dccp": "33"}.get(name, name)
        try:
            protocol = services.parse_protocol(f"proto/{name}" if name.isdecimal() else name)
        except ValueError:
            raise unsupported("the protocol", name) from None
        if protocol == (ICMPV6 if self._family == 4 else ICMP):
            raise unsupported(f"in IPv{self._family}, the protocol", name)
        self._protocol = None if negated else protocol
        return [_service(protocol, ALL_PORTS)]

    def _icmp(self, protocol: int, kind: str) -> Box:
        if kind == "any" or (protocol == ICMP and kind.partition("/")[0] == "255"):
            return _service(protocol, ALL_PORTS)
        text = f"{services.NAMES[protocol]}/{_ICMP_NAMES[self._family].get(kind, kind)}"
        return Box(services=services.flattened(services.parse_services([text], {})))

    def _addresses(self, items: list[str]) -> tuple[Part, ...]:
        found = parse_addresses(items)
        if set(found) != {self._family}:
            raise ValueError(
                f"{quoted(items[0])} is not a plain IPv{self._family} address, as the others are"
            )
        return tuple(found[self._family])

    def _interfaces(self, option: str, names: list[str]) -> list[Box]:
        if "+" in names:
            return [ALL]
        if option == self._lacking:
            return []
        if any("*" in name for name in names):
            raise ValueError("iptables takes + for a wildcard, not *")
        chosen: Interfaces = interfaces.gather(interfaces.parse_names(names))
        return [Box(in_interface=chosen) if option == "-i" else Box(out_interface=chosen)]

    def _set(self, name: str, sides: list[str]) -> list[Box]:
        if name not in self._sets or not self._sets[name][0].text.startswith("create"):
            raise ValueError(
                f"the set {quoted(name)} is not in the file; put the output of `ipset save` in it"
            )
        header, *rows = self._sets[name]
        kind = header.text.split()[1]
        shape = re.fullmatch(r"hash:(?:ip|net)(?:,(port|iface))?", kind)
        if not shape or len(sides) != 1 + bool(shape[1]) or not {*sides} <= {"src", "dst"}:
            raise unsupported("the set lookup", f"{kind} {','.join(sides)}")
        groups: dict[str, list[str]] = {}
        for line, text in self._sets[name]:
            with on_line(line):
                if found := re.search(r" (nomatch|netmask|bitmask|timeout|wildcard|physdev)\b", text):
                    raise unsupported("the set option", found[1])
        for _, text in rows:
            address, _, detail = text.split()[1].partition(",")
            groups.setdefault(detail, []).append(address)
        lookups = []
        for detail, members in groups.items():
            side: dict[str, Any] = {
                "source" if sides[0] == "src" else "destination": self._addresses(members)
            }
            lookups += [box._replace(**side) for box in self._set_detail(shape[1], detail, sides[-1])]
        return lookups

    def _set_detail(self, kind: str | None, detail: str, side: str) -> list[Box]:
        if kind != "port":
            return self._interfaces("-i" if side == "src" else "-o", [detail]) if kind else [ALL]
        name, _, port = detail.rpartition(":")
        if (protocol := services.parse_protocol(name or "tcp")) not in WITH_PORTS:
            raise unsupported("the set element", detail)
        ports = _ports(port, protocol)
        return [
            _service(protocol, ports)
            if side == "dst"
            else _service(protocol, ALL_PORTS)._replace(source_ports=ports)
        ]


def _service(protocol: int, ports: Ranges) -> Box:
    return Box(services=tuple((protocol << 16) + edge for edge in ports))


def _ports(text: str, protocol: int) -> Ranges:
    known, spans = PORTS.get(services.NAMES[protocol], {}), []
    for item in text.split(","):
        low, colon, high = item.partition(":")
        ends = (low or "0", high or "65535") if colon else (low, low)
        first, last = (known.get(end) or number(end, 65536, "port") for end in ends)
        if first > last:
            raise ValueError(f"the range {quoted(item)} must run from low to high")
        spans.append((first, last + 1))
    return ranges.merge(spans)


def _flag_bits(text: str) -> int:
    known, bits = tcp_flags.BITS | {"all": 63, "none": 0}, 0
    for name in text.lower().split(","):
        if name not in known:
            raise unsupported("the TCP flag", name.upper())
        bits |= known[name]
    return bits
