"""Suricata's EVE records, and which end of an alert is the attacker."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter

from agentsvc.integrations.alerts import MAX_ALERTS, Alert, Reading
from agentsvc_policies import addresses, documents
from agentsvc_policies.address_text import parse_addresses, parse_host
from agentsvc_policies.errors import InputError, at, invalid

PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "::1")
_MOST_FAULTS = 100


class _End(BaseModel):
    ip: str


class _Signature(BaseModel):
    severity: int
    source: _End | None = None


class _Record(BaseModel):
    alert: _Signature
    src_ip: str | None = None  # a decoder event has no addresses
    dest_ip: str | None = None
    proto: str = ""


_RECORD = TypeAdapter(_Record)


def read(raw: bytes, home: Sequence[str], severity: int, any_protocol: bool, ttl: float | None) -> Reading:
    """A record that cannot be read is refused alone, unless none can be."""
    reading, ours, faults, sound = Reading(), parse_addresses(home), list[str](), False

    @cache
    def is_ours(address: str) -> bool:
        family, host = parse_host(address)
        return any(addresses.overlap(family, (host, host + 1), part) for part in ours.get(family, ()))

    for place, data in _records(raw):
        try:
            with at(place):
                if not (isinstance(data, dict) and "event_type" in data):
                    raise ValueError("is not an EVE record: a JSON object with an event_type")
                record = documents.validate(_RECORD, data) if data["event_type"] == "alert" else None
                ends = [end for end in (record.src_ip, record.dest_ip) if end] if record else []
                suspects = [end for end in ends if not is_ours(end)]
                names_ours = bool(record and record.alert.source and is_ours(record.alert.source.ip))
        except InputError as error:
            faults.append(str(error).replace(f"{place}.", f"{place}: "))
            continue
        sound = True
        if not record:
            reading.leave_out("ignored", "not an alert")
        elif record.alert.severity > severity:
            reading.leave_out("ignored", f"less severe than {severity}")
        elif record.proto.upper() not in ("TCP", "6", "006") and not any_protocol:
            reading.leave_out("ignored", "not TCP, so its source is easily forged")
        elif names_ours:  # such as a proxy, which every client comes through
            reading.leave_out("ignored", "the attacker that the signature names is in the home networks")
        elif record.alert.source:
            reading.alerts.append(Alert(record.alert.source.ip, ttl=ttl))
        elif len(ends) == 2 and len(suspects) == 1:
            reading.alerts.append(Alert(suspects[0], ttl=ttl))
        else:
            cause = "neither end is" if suspects or not ends else "both ends are"
            reading.leave_out("ignored", f"the signature names no attacker, and {cause} in the home networks")
    if faults and not sound:
        raise invalid(faults[0])
    for number, fault in enumerate(faults):
        reading.leave_out("refused", fault if number < _MOST_FAULTS else "more records that cannot be read")
    return reading


def _records(raw: bytes) -> Iterator[tuple[str, Any]]:
    """One on each line, as Suricata writes them; or one alone or an array, as forwarders send them."""
    whole = _json(raw)
    items = raw.splitlines() if whole is None else whole if isinstance(whole, list) else [whole]
    if len(items) > MAX_ALERTS:
        raise invalid(f"send at most {MAX_ALERTS:,} records at a time")
    for number, item in enumerate(items, 1):
        if whole is not None:
            yield f"record {number}", item
        elif item.strip():
            yield f"line {number}", _json(item)


def _json(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        return None
