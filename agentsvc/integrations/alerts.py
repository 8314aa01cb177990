"""Alerts, from any detector. Each address is a claim of its own, and is stored or refused alone."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from agentsvc import blocks
from agentsvc.catalog import Active
from agentsvc.dispatch import Request
from agentsvc.drafts import Draft
from agentsvc.errors import Forbidden, NotFound
from agentsvc.integrations.repeats import Repeats, is_same, outlasts, seconds_left
from agentsvc.reports import Report, Status
from agentsvc.service import Service
from agentsvc_drivers.threads import compute
from agentsvc_policies.errors import InputError, quoted

MAX_ALERTS = 200_000
_DEFAULT_TTL = 3600  # for a sender that has no default of its own
_AT_ONCE = 50  # claims between two turns of the event loop
_STORED_REASONS, _KEPT_REASONS = 16, 20_000
_MANY = "(many)"  # stands for reasons that were too many to keep; no alert resolves it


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
        self._reasons: dict[str, tuple[str, set[str]]] = {}  # by policy, with the deployment they belong to

    async def take(self, reading: Reading, kind: Kind, request: Request) -> list[Outcome]:
        service, sender = self._service, request.sender
        service.inventory.check_targets(kind.targets or ())
        claims = await compute(len(reading.alerts) * 5, lambda: _by_claim(reading, kind, sender.name))
        if kind.complete:
            prefix = blocks.claim_prefix(sender.name, kind.tag, kind.destination)
            for name in [n for n in service.catalog.active if n.startswith(prefix) and n not in claims]:
                claims[name] = [Alert(name.removeprefix(prefix).replace("_", "/"), firing=False)]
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
        service.keyring.charge_more(sender, len(stored) - 1)
        if not (stored or request.dry_run):
            service.keyring.refund(sender)
        elif request.wait:
            await service.dispatcher.settled(stored, request.wait)
            for deployment, outcome in stored.items():
                outcome.status = (await service.dispatcher.report(deployment)).status
        return outcomes

    async def _claim(self, name: str, alerts: list[Alert], kind: Kind, request: Request) -> Outcome:
        outcome = Outcome(address=alerts[-1].address, result="repeated", alerts=len(alerts), policy=name)
        async with self._repeats.turn(name):
            active = self._service.catalog.active.get(name)
            reasons = await self._take_reasons(name, active, alerts, request.dry_run)
            deployment = active and active.version.deployment
            try:
                if draft := self._decide(outcome, name, active, reasons, alerts, kind, request):
                    [reply] = await self._service.change([draft], request)
                    deployment = outcome.deployment = reply.deployment.id
                    outcome.status, outcome.shadowed_by = reply.deployment.status, reply.shadowed_by
                    outcome.notes += reply.notes
            except NotFound:  # it has just expired
                outcome.result = "not_blocked"
            except (InputError, Forbidden) as error:
                outcome.result, outcome.cause = "refused", _cause(error)
            else:
                if deployment and reasons and not request.dry_run:
                    self._remember(name, deployment, reasons)
        return outcome

    def _decide(
        self,
        outcome: Outcome,
        name: str,
        active: Active | None,
        reasons: set[str],
        alerts: list[Alert],
        kind: Kind,
        request: Request,
    ) -> Draft | None:
        """Set the outcome's result, and give the change to make, if one is needed."""
        sender, described = request.sender, _describe(reasons)
        for alert in alerts:
            if alert.firing and alert.reason and len(reasons) <= _KEPT_REASONS:
                reasons.add(alert.reason if len(reasons) < _KEPT_REASONS else _MANY)
            elif not alert.firing:
                reasons.discard(alert.reason) if alert.reason else reasons.clear()
        if not (reasons or alerts[-1].firing):
            outcome.result = "lifted" if active else "not_blocked"
            return Draft(name) if active else None
        default = min(sender.limits.default_ttl, sender.limits.max_ttl) if sender.limits else _DEFAULT_TTL
        ttl = max((alert.ttl or default for alert in alerts if alert.firing), default=0)
        if sender.limits and ttl > sender.limits.max_ttl:
            ttl = sender.limits.max_ttl
            outcome.notes.append(f"cut to {ttl:,.0f} s, the longest that {sender.name} may block for")
        left = seconds_left(active) if active else 0
        lasts = None if active and not active.version.expires_at else round(max(ttl, left, 0.001), 3)
        document = blocks.block_document(name, alerts[-1].address, kind.destination, lasts, kind.targets)
        if description := _describe(reasons):
            document["description"] = description
        draft = self._service.draft(document, sender)
        assert draft.policy
        if not (active and is_same(active, draft.policy, sender)):
            outcome.result = "blocked"
            return draft
        is_due = bool(ttl) and not outlasts(active, ttl)
        outcome.result = "renewed" if is_due else "repeated" if ttl else "kept"
        return draft if is_due or description != described else None

    async def _take_reasons(
        self, name: str, active: Active | None, alerts: list[Alert], dry_run: bool
    ) -> set[str]:
        """A claim's reasons, to change. Memory has them all, and its description a few, for a restart."""
        deployment, reasons = (self._reasons.get if dry_run else self._reasons.pop)(name, ("", set()))
        if active and deployment == active.version.deployment:
            return set(reasons) if dry_run else reasons
        if not (active and any(alert.reason for alert in alerts)):
            return set()
        stored = await self._service.journal.run(lambda store: store.document(active.version.digest or ""))
        return set(json.loads(stored.body).get("description", "").split())

    def _remember(self, name: str, deployment: str, reasons: set[str]) -> None:
        self._reasons[name] = deployment, reasons
        active = self._service.catalog.active
        if len(self._reasons) > 2 * len(active) + 1000:  # expiry leaves old entries behind
            self._reasons = {name: kept for name, kept in self._reasons.items() if name in active}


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


def _describe(reasons: set[str]) -> str:
    return " ".join(sorted(reasons)) if len(reasons) <= _STORED_REASONS else _MANY


def _cause(error: Exception) -> str:
    return "; ".join(p.cause for p in error.problems) if isinstance(error, InputError) else str(error)
