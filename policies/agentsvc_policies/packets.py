"""Single packets as people write and read them, and the written rule that one meets."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from agentsvc_policies import addresses, composition, interfaces, tcp_flags
from agentsvc_policies.address_text import parse_host
from agentsvc_policies.composition import Met, Packet
from agentsvc_policies.errors import at, invalid
from agentsvc_policies.model import Path, State
from agentsvc_policies.parsing import Networks, rules_of
from agentsvc_policies.schema import PolicyDocument
from agentsvc_policies.services import TCP, WITH_PORTS, WITH_TYPES, parse_protocol, protocol_name


class PacketDocument(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    source: str = Field(examples=["198.51.100.7"])
    destination: str = Field(examples=["203.0.113.10"])
    protocol: str = "tcp"
    port: int = Field(0, ge=0, le=65535, examples=[22])
    """The destination port, or the ICMP type."""
    code: int = Field(0, ge=0, le=255)
    """The ICMP code."""
    source_port: int = Field(49152, ge=0, le=65535)
    direction: Literal["inbound", "outbound"] | None = None
    """Default: inbound, unless the device originated it."""
    path: Path | None = None
    """Needed if the packet meets a policy that has a path."""
    established: bool = False
    """Short for the flag ack."""
    tcp_flags: str | None = Field(None, examples=["syn"])
    """The flags that are set, like `syn ack`, or `none`. Default: syn."""
    state: State = "new"
    in_interface: str | None = Field(None, examples=["eth0"])
    """Default: one that no rule names."""
    out_interface: str | None = Field(None, examples=["eth1"])

    def packet(self) -> Packet:
        with at("source"):
            family, source = parse_host(self.source)
        with at("destination"):
            other, destination = parse_host(self.destination)
            if other != family:
                raise ValueError("is not of the source's IP family")
        with at("protocol"):
            protocol = parse_protocol(self.protocol)
        if protocol in WITH_TYPES and self.port > 255:
            raise invalid("an ICMP type is at most 255", "port")
        with at("tcp_flags"):
            text = self.tcp_flags or ("ack" if self.established else "syn")
            flags = 0 if text.lower() == "none" else tcp_flags.parse_test(text)[0]
            if self.established and not tcp_flags.ESTABLISHED >> flags & 1:
                raise ValueError("an established packet has ack or rst")
        details = self.model_dump(include={"port", "code", "source_port", "path", "state"})
        details["direction"] = self.direction or ("outbound" if self.path == "originated" else "inbound")
        if self.path == "originated" and (self.in_interface or self.direction == "inbound"):
            raise invalid("a packet that the device originated is outbound, and has no in_interface", "path")
        if self.path == "delivered" and self.out_interface:
            raise invalid("a packet that is delivered has no out_interface", "path")
        for field in ("in_interface", "out_interface"):
            if name := getattr(self, field):
                with at(field):
                    [details[field]] = interfaces.parse_names([name])
                    if details[field].endswith("*"):
                        raise ValueError("a packet has one interface; name it in full")
        return Packet(family, source, destination, protocol, flags=flags, **details)


def describe(packet: Packet) -> dict[str, Any]:
    """As a PacketDocument, without the fields that its protocol lacks."""
    source, destination = addresses.texts(packet.family, (packet.source, packet.destination))
    found: dict[str, Any] = {"source": source, "destination": destination}
    found["protocol"] = protocol_name(packet.protocol)
    if packet.protocol in WITH_PORTS:
        found |= {"port": packet.port, "source_port": packet.source_port}
    elif packet.protocol in WITH_TYPES:
        found |= {"port": packet.port, "code": packet.code}
    if packet.protocol == TCP:
        found["tcp_flags"] = " ".join(tcp_flags.names(packet.flags)) or "none"
    named = {"in_interface": packet.in_interface, "out_interface": packet.out_interface, "path": packet.path}
    return (
        found | {"direction": packet.direction, "state": packet.state} | {k: v for k, v in named.items() if v}
    )


def written_index(
    document: PolicyDocument, met: Met, packet: Packet, shared: Networks | None = None
) -> int | None:
    """Which written rule a packet met, among those that were joined or optimised."""
    policy, rule = met
    indexes = range(len(document["rules"])) if policy.optimized and rule.action != "limit" else rule.written
    if len(indexes) == 1:
        return indexes.start
    alike = (each for each in rules_of(document, indexes, shared) if each.action == rule.action)
    return next((each.written.start for each in alike if composition.matches(each, packet)), None)
