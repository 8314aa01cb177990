"""The two agents of the closed-loop example: one finds the attacker, and one chooses what to do about it."""

import ipaddress
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from traffic import LINK_MBPS, SERVER, Arrival

from agentsvc.client import ApiError, Client

_WINDOW_SECONDS, _WINDOWS = 0.25, 4


class Finding(NamedTuple):
    attacker: str
    mbps: float
    bystanders: set[str]  # the others that use the server


def detect(arrivals: Sequence[Arrival]) -> Finding:
    """Wait for a source whose UDP takes half of the server's link in four windows in a row."""
    read, strikes = len(arrivals), Counter[str]()
    for _ in range(10 * _WINDOWS):
        time.sleep(_WINDOW_SECONDS)
        window, rates = arrivals[read:], dict[str, float]()
        read += len(window)
        for arrival in window:
            if arrival.sent_at:
                rates[arrival.source] = rates.get(arrival.source, 0) + arrival.size * 8e-6 / _WINDOW_SECONDS
        strikes = Counter({source: strikes[source] + 1 for source in rates if rates[source] > LINK_MBPS / 2})
        for source, count in strikes.items():
            if count == _WINDOWS:
                return Finding(source, rates[source], {each.source for each in arrivals[:read]} - {source})
    raise TimeoutError("the detector saw no flood")


def decide(client: Client, finding: Finding, ttl: float, say: Callable[[str], object]) -> dict[str, Any]:
    """Of the policies that the service would take: the fewest bystanders hurt, then the quickest."""
    network = ipaddress.ip_network(f"{finding.attacker}/24", strict=False)
    neighbours = sum(ipaddress.ip_address(each) in network for each in finding.bystanders)
    candidates = [
        ({"destination": SERVER}, len(finding.bystanders)),
        ({"source": str(network)}, neighbours),
        ({"source": finding.attacker}, 0),
    ]
    costs = []
    for match, hurt in candidates:
        policy = {"name": "flood", "ttl": ttl, "rules": [{"action": "deny", **match}]}
        label = "dry run, deny {} {}".format(*next(iter(match.items())))
        try:
            plan = client.plan(policy)
        except ApiError as error:
            say(f"{label}: refused: {error}")
            continue
        devices = plan["deployment"]["devices"]
        if plan["shadowed_by"] or any(device["error"] for device in devices):
            say(f"{label}: it would not hold")
            continue
        entries = sum(device["added"] for device in devices)
        forecast = max((d["predicted_ms"]["median"] for d in devices if d["predicted_ms"]), default=None)
        expected = "no forecast yet" if forecast is None else f"about {forecast:.1f} ms"
        say(f"{label}: entries +{entries}, {expected}, good clients cut off: {hurt}")
        costs.append(((hurt, forecast or 0, entries), policy))
    return min(costs, key=lambda each: each[0])[1]
