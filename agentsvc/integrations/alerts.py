"""Alerts, from any detector. Each address is a claim of its own, and is stored or refused alone."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from agentsvc import blocks
from agentsvc.access.roles import Sender
from agentsvc.catalog import Active
from agentsvc.dispatch import Request
from agentsvc.drafts import Draft
from agentsvc.errors import Forbidden, NotFound, Stale, StoreError
from agentsvc.integrations import reasons
from agentsvc.integrations.repeats import Repeats, is_same, outlasts, seconds_left, unchanged
from agentsvc.reports import Report, Status
from agentsvc.service import Service
from agentsvc_drivers.threads import compute
from agentsvc_policies.errors import InputError, invalid, quoted

MAX_ALERTS = 200_000
_DEFAULT_TTL = 3600  # for a sender that has no default of its own
_MOST_PLANNED = 100  # each is analysed alone
_AT_ONCE = 50  # claims between two turns of the event loop
_PAUSES = (0, 0.02, 0.1, 0.5)  # before each try of a change that another has overtaken


class Alert(NamedTuple):
    address: str
    firing: bool = True
    ttl: float | None = None
    reason: str | None = None  # the block is lifted when each of its reasons is resolved


class Outcome(Report):
    address: str | None
    result: Literal["blocked", "renewed", "repeated", "lifted", "kept", "not_blocked", "refused", "ignored"]
    """`kept`: resolved, but another reason is still firing."""
    alerts: int = 1
    """How many alerts of the request this stands for."""
    cause: str | None = None
    """Why it was refused or ignored."""
    policy: str | None = None
    deployment: str | None = None
    """Null unless this request stored a version."""
    status: Status | None = None
    notes: list[str] = []  # noqa: RUF012
    shadowed_by: list[str] = []  # noqa: RUF012


@dataclass
class Reading:
    """What a detector's message comes to."""

    alerts: list[Alert] = field(default_factory=list)
    left_out: dict[tuple[str, str], Outcome] = field(default_factory=dict)

    def leave_out(self, result: Literal["refused", "ignored"], cause: str) -> None:
        if outcome := self.left_out.get((result, cause)):
            outcome.alerts += 1
        else:
            self.left_out[result, cause] = Outcome(address=None, result=result, cause=cause)


class Kind(NamedTuple):
    """What the blocks of one request share."""

    tag: str
    targets: Sequence[str] | None = None
    destination: bool = False
    complete: bool = False  # the sender's other blocks of this kind are lifted


class Alerts:
    def __init__(self, service: Service, repeats: Repeats) -> None:
        self._service, self._repeats = service, repeats
        self._reasons = reasons.StoredReasons(service)

    async def take(self, reading: Reading, kind: Kind, request: Request) -> list[Outcome]:
        service, sender = self._service, request.sender
        service.inventory.check_targets(kind.targets or ())
        claims = await compute(len(reading.alerts) * 5, lambda: _by_claim(reading, kind, sender.name))
        if kind.complete:
            prefix = blocks.claim_prefix(sender.name, kind.tag, kind.destination)
            for name in [n for n in service.catalog.active if n.startswith(prefix) and n not in claims]:
                claims[name] = [Alert(name.removeprefix(prefix).replace("_", "/"), firing=False)]
        if request.dry_run and len(claims) > _MOST_PLANNED:
            raise invalid(f"may cover at most {_MOST_PLANNED} addresses", "dry_run")
        outcomes, at_once = list(reading.left_out.values()), replace(request, wait=0)
        for firing in (False, True):  # lifting first makes room
            group = [claim for claim in claims.items() if claim[1][-1].firing == firing]
            for start in range(0, len(group), _AT_ONCE):
                some = group[start : start + _AT_ONCE]
                outcomes += await asyncio.gather(*(self._claim(*claim, kind, at_once) for claim in some))
        for outcome in outcomes:
            if outcome.result == "refused" and not request.dry_run:
                about = f" for {quoted(outcome.address)}" if outcome.address else ""
                self._repeats.refused(sender, f"{kind.tag} alert{about}", outcome.cause or "")
        stored = {outcome.deployment: outcome for outcome in outcomes if outcome.deployment}
        service.keyring.charge_more(sender, sum(bool(each.status) for each in outcomes) - 1)  # dry runs too
        if not (stored or request.dry_run):
            service.keyring.refund(sender)
            await self._repeats.give_way()
        elif request.wait:
            await service.dispatcher.settled(stored, request.wait)
            for deployment, outcome in stored.items():
                outcome.status = (await service.dispatcher.report(deployment)).status
        return outcomes

    async def _claim(self, name: str, alerts: list[Alert], kind: Kind, request: Request) -> Outcome:
        """The change is made only to the version that it was decided on, so no other's news is lost."""
        async with self._repeats.turn(name):
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                active = self._service.catalog.active.get(name)
                outcome = Outcome(
                    address=alerts[-1].address, result="repeated", alerts=len(alerts), policy=name
                )
                try:
                    if draft := await self._decide(outcome, active, alerts, kind, request.sender):
                        self._repeats.make_way()
                        asked = replace(request, condition=unchanged(active))
                        [reply] = await self._service.change([draft], asked)
                        outcome.deployment, outcome.status = reply.deployment.id, reply.deployment.status
                        outcome.shadowed_by = reply.shadowed_by
                        outcome.notes += reply.notes
                except (NotFound, Stale):
                    continue
                except (InputError, Forbidden) as error:
                    outcome.result, outcome.cause = "refused", _cause(error)
                return outcome
        raise StoreError(f"others keep changing {quoted(name)}; send the alert again")

    async def _decide(
        self, outcome: Outcome, active: Active | None, alerts: list[Alert], kind: Kind, sender: Sender
    ) -> Draft | None:
        """Set the outcome's result, and give the change to make, if one is needed."""
        name, before = str(outcome.policy), await self._reasons.of(active) if active else frozenset()
        now = reasons.after(frozenset() if kind.complete else before, ((a.firing, a.reason) for a in alerts))
        if not now:
            outcome.result = "lifted" if active else "not_blocked"
            return Draft(name) if active else None
        ttl = _ttl(alerts, sender, outcome.notes)
        left = seconds_left(active) if active else 0
        lasts = None if left == math.inf else round(max(ttl, left, 0.001), 3)
        targets = self._widened(active, kind.targets) if active and not kind.complete else kind.targets
        document = blocks.block_document(name, alerts[-1].address, kind.destination, lasts, targets)
        draft = self._service.draft(document | reasons.described(now), sender)
        assert draft.policy
        if not (active and is_same(active, draft.policy, sender)):
            outcome.result = "blocked"
            return draft
        is_due = bool(ttl) and not outlasts(active, ttl)
        outcome.result = "renewed" if is_due else "repeated" if ttl else "kept"
        return draft if is_due or now != before else None

    def _widened(self, active: Active, asked: Sequence[str] | None) -> Sequence[str] | None:
        """An alert for some devices must not take the block off others."""
        held, wanted = set(active.devices), set(self._service.inventory.select(asked))
        if wanted <= held:
            return active.policy.targets
        return asked and [*asked, *sorted(held - wanted)]


def _ttl(alerts: list[Alert], sender: Sender, notes: list[str]) -> float:
    """The longest that is asked for and allowed. It is 0 if none is firing."""
    limits = sender.limits
    default = min(limits.default_ttl, limits.max_ttl) if limits else _DEFAULT_TTL
    ttl = max((alert.ttl or default for alert in alerts if alert.firing), default=0)
    if limits and ttl > limits.max_ttl:
        notes.append(f"cut to {limits.max_ttl:,.0f} s, the longest that {sender.name} may block for")
        return limits.max_ttl
    return ttl


def _by_claim(reading: Reading, kind: Kind, owner: str) -> dict[str, list[Alert]]:
    names: dict[str, str] = {}
    claims: dict[str, list[Alert]] = {}
    for alert in reading.alerts:
        try:
            if alert.address not in names:
                names[alert.address] = blocks.claim_name(owner, kind.tag, alert.address, kind.destination)
            claims.setdefault(names[alert.address], []).append(alert)
        except InputError as error:
            reading.leave_out("refused", _cause(error))
    return claims


def _cause(error: Exception) -> str:
    return "; ".join(p.cause for p in error.problems) if isinstance(error, InputError) else str(error)
