"""An access-list rule in the language of nftables."""

from itertools import product

from agentsvc_benchmarks.router.rules import ALL_ONES, Address, Ports, Rule, address_text

_LATER_FRAGMENT = {4: "ip frag-off & 0x1fff != 0", 6: "frag frag-off != 0"}
_COMPARISONS = {"lt": ["<"], "gt": [">"], "range": [">=", "<="]}


def translate(rule: Rule, version: int) -> list[str]:
    """Rules that together do what this one does. None uses a set, which would take a handle of its own."""
    network = _address("saddr", rule.source, version) + _address("daddr", rule.destination, version)
    if rule.protocol:
        network += f"meta l4proto {rule.protocol} "
    verdict = "counter accept" if rule.action == "permit" else "counter drop"
    later_fragment = f"{network}{_LATER_FRAGMENT[version]} {verdict}"
    if rule.fragments:
        return [later_fragment]
    transport = "".join(f"@th,{8 * index},8 {value} " for index, value in enumerate(rule.message))
    if rule.established:
        transport += "tcp flags & (ack | rst) != 0 "
    for flag in rule.flags:
        if flag != "match-all":
            transport += f"tcp flags & {flag.lstrip('+-')} {'==' if flag[0] == '-' else '!='} 0 "
    if not (transport or rule.source_ports or rule.destination_ports):
        return [network + verdict]
    ports = product(_ports("sport", rule.source_ports), _ports("dport", rule.destination_ports))
    rules = [network + source + destination + transport + verdict for source, destination in ports]
    # A later fragment has no transport header: it matches a permit on the rest alone, and skips a deny.
    return [*rules, later_fragment] if rule.action == "permit" else rules


def _address(field: str, address: Address, version: int) -> str:
    if not address.mask:
        return ""
    mask = "" if address.mask == ALL_ONES[version] else f"& {address_text(address.mask, version)} == "
    return f"{'ip' if version == 4 else 'ip6'} {field} {mask}{address_text(address.value, version)} "


def _ports(field: str, ports: Ports | None) -> list[str]:
    """Alternatives, of which one must match."""
    if ports is None:
        return [""]
    if ports.operator == "eq":
        return [f"th {field} {port} " for port in ports.numbers]
    signs = _COMPARISONS.get(ports.operator) or ["!="] * len(ports.numbers)
    return ["".join(f"th {field} {sign} {port} " for sign, port in zip(signs, ports.numbers, strict=True))]
