"""ClassBench filter sets. Their rules have no action."""

import re

from agentsvc_policies import ranges, services, tcp_flags
from agentsvc_policies.errors import quoted
from agentsvc_policies.importing.common import Fields, Imported, on_line, unsupported
from agentsvc_policies.services import ALL_PORTS, ICMP, TCP, WITH_PORTS, Service

_RANGE, _MASKED = r"\s+(\d+)\s*:\s*(\d+)", r"\s+(0x[0-9a-f]{1,4})/(0x[0-9a-f]{1,4})"
_ROW = re.compile(rf"@(\S+)\s+(\S+){_RANGE}{_RANGE}{_MASKED}(?:{_MASKED})?", re.IGNORECASE)


def read(text: str, action: str) -> Imported:
    result = Imported("", "inbound", notes=[f"ClassBench rules have no action; each is read as {action}"])
    for line, row in enumerate(map(str.strip, text.split("\n")), 1):
        if row and row[0] != "#" and (result.rules or "@" in row or re.search(r"\d/\d+\s.*:", row)):
            with on_line(line):
                if not (found := _ROW.fullmatch(row)):
                    raise ValueError(
                        f"{quoted(row)} is not like @source destination ports ports protocol flags"
                    )
                result.add(line, action, 4, {"source": found[1], "destination": found[2]} | _transport(found))
    return result


def _transport(row: re.Match[str]) -> Fields:
    source_ports, ports = (services.parse_ports([f"{row[n]}-{row[n + 1]}"]) for n in (3, 5))
    protocol, protocol_mask, flags, mask = (int(row[n] or "0", 16) for n in range(7, 11))
    if protocol_mask not in (0, 255):
        raise unsupported("the protocol mask", row[8])
    protocol &= protocol_mask
    if protocol not in WITH_PORTS and not source_ports == ports == ALL_PORTS:
        raise ValueError("it has ports, but no protocol that has them")
    found: Fields = {}
    if source_ports != ALL_PORTS:
        found["source_port"] = ranges.describe(source_ports)
    if protocol == ICMP and mask in (0xFF00, 0xFFFF):  # the type, then the code
        ports = flags & mask, (flags & mask) + 0x10000 - mask
    elif protocol == TCP and mask and not mask & ~0x3F00:
        found["tcp_flags"] = tcp_flags.describe(((flags & mask) >> 8, mask >> 8))
    elif mask:
        raise unsupported("the flags mask", row[10])
    kinds = [Service(protocol, None if ports == ALL_PORTS else ports)] if protocol_mask else []
    return ({"service": list(services.describe(tuple(kinds)))} if kinds else {}) | found
