"""The row about the forecast."""

import random
from collections.abc import Iterator
from statistics import median
from typing import Any

from peers.figures import Figure, limit
from peers.rig import OURS, WAIT, Client, rig_for
from peers.trial import Trial, expect

_UNJUDGED, _JUDGED = 50, 100


def forecast(trial: Trial) -> Iterator[Figure]:
    """Each change is new, and is forecast by a dry run from the changes before it."""
    dice, errors, held = random.Random(1), [], []
    with rig_for(trial, OURS) as rig:
        client = Client(rig.serve(OURS))
        for number in range(-2, 2) if trial.tiny else range(-_UNJUDGED, _JUDGED):
            addresses = trial.addresses(trial.size(round(10 ** dice.uniform(0, 4))), seed=number + _UNJUDGED)
            for method, path, policy in (
                ("POST", "/policies", _policy(addresses, dice)),
                ("DELETE", "/policies/p", None),
            ):
                planned = client.call(method, f"{path}?dry_run=true", policy) if number >= 0 else None
                ms = client.call(method, path + WAIT, policy).device["timing_ms"]["total"]
                if planned:
                    expect(predicted := planned.device["predicted_ms"], "a dry run had no forecast")
                    errors.append(100 * abs(predicted["median"] / ms - 1))
                    held.append(predicted["low"] <= ms <= predicted["high"])
    yield limit("Forecast, median error, 20%", median(errors), 20, "%", len(errors))
    share = 100 * sum(held) / len(held)
    yield Figure("Forecast, within its interval", share, "all", 100, "share", 0.85, "%", (len(held), 0))


def _policy(addresses: list[str], dice: random.Random) -> dict[str, Any]:
    """One list, one rule each, or runs of permits and denies with a port."""
    form, rules = dice.randrange(3), [{"action": "deny", "source": address} for address in addresses]
    if form == 0:
        return {"name": "p", "rules": [{"action": "deny", "source": addresses}]}
    for index, rule in enumerate(rules if form == 1 else ()):
        rule |= {"action": ("deny", "permit")[index * 8 // len(rules) % 2], "service": "tcp/22"}
    return {"name": "p", "rules": rules}
