"""One transaction's worth of changes."""

import json
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Executable, bindparam, exists, func, select

from agentsvc.errors import Forbidden, Stale
from agentsvc.store.records import Batch, Change, DeploymentRow, Event, Key, Repeated, Terms, Version
from agentsvc.store.tables import changes, deployments, documents, requests, versions

Outcome = list[Version | None] | Exception  # of a batch

_NEWEST = (
    select(versions, deployments.c.confirm_by)
    .join(deployments, deployments.c.id == versions.c.deployment)
    .where(versions.c.policy == bindparam("policy"))
    .order_by(versions.c.number.desc())
    .limit(1)
)
_EARLIER_REQUEST = select(requests.c.fingerprint, requests.c.replies).where(
    requests.c.actor == bindparam("actor"), requests.c.key == bindparam("key")
)
_KEEP_DOCUMENT = documents.insert().from_select(
    ["digest", "body"],
    select(*(bindparam(column.name, type_=column.type) for column in documents.c)).where(
        ~exists().where(documents.c.digest == bindparam("digest"))
    ),
)
_ADD_VERSION, _ADD_DEPLOYMENT, _ADD_REQUEST = versions.insert(), deployments.insert(), requests.insert()
_NEXT_NUMBER = select(func.coalesce(func.max(changes.c.number), 0) + 1).scalar_subquery()
_ADD_EVENT = changes.insert().values(number=_NEXT_NUMBER).inline()  # a sequence would leave gaps
_RESULT = ("status", "devices", "reason", "progress", "revision")
_RECORD_RESULT = deployments.update().where(deployments.c.id == bindparam("key"))


class Writer:
    """Collects rows, so that each table takes one statement however many batches there are."""

    def __init__(self, connection: Connection) -> None:
        self._run = connection.execute
        self._rows: defaultdict[Executable, list[dict[str, Any]]] = defaultdict(list)
        self._newest: dict[str, tuple[Version | None, float | None]] = {}
        self._keys: dict[tuple[str, str], Repeated] = {}
        self._terms: dict[str, Terms] = {}
        self.events: list[Event] = []

    def check(self, batch: Batch) -> None:
        """Raise Repeated, Forbidden or Stale if the batch must not be written."""
        if batch.key:
            self._check_key(batch.key)
        for change in batch.changes:
            version, confirm_by = self._newest_of(change.policy)
            number = version.number if version and version.digest else None
            owner = version.owner if version and (number or (confirm_by or 0) > time.time()) else None
            batch.condition.check(change.policy, number, owner)

    def add(self, batch: Batch) -> Outcome:
        try:
            self.check(batch)
        except (Repeated, Forbidden, Stale) as refusal:
            return refusal
        for statement in batch.statements:
            self._run(statement)
        self._rows[_KEEP_DOCUMENT] += (document._asdict() for document in batch.documents)
        self.events += batch.events
        made = [self._add_change(change) for change in batch.changes]
        if key := batch.key:
            replies = [
                {**remarks, "deployment": version.deployment, "expires_at": version.expires_at}
                for remarks, version in zip(batch.remarks, made, strict=True)
                if version
            ]
            self._keys[key[:2]] = Repeated(key.fingerprint, replies)
            self._rows[_ADD_REQUEST].append(
                {**key._asdict(), "at": time.time(), "replies": json.dumps(replies)}
            )
        return made

    def finish(self, results: Sequence[DeploymentRow], events: Iterable[Event]) -> None:
        self.events[:0] = events
        self._rows[_ADD_EVENT] = [_log_row(event) for event in self.events]
        self._rows[_RECORD_RESULT] = [
            {"key": row.id} | {name: getattr(row, name) for name in _RESULT} for row in results
        ]
        for statement, rows in self._rows.items():
            if rows:
                self._run(statement, rows)

    def _check_key(self, key: Key) -> None:
        if key[:2] in self._keys:
            raise self._keys[key[:2]]
        if row := self._run(_EARLIER_REQUEST, key._asdict()).first():
            raise Repeated(row.fingerprint, json.loads(row.replies))

    def _newest_of(self, policy: str) -> tuple[Version | None, float | None]:
        if policy not in self._newest:
            row = self._run(_NEWEST, {"policy": policy}).first()
            self._newest[policy] = (Version(*row[:-1]), row[-1]) if row else (None, None)
        return self._newest[policy]

    def _add_change(self, change: Change) -> Version | None:
        newest, _ = self._newest_of(change.policy)
        number, now = newest.number if newest else 0, time.time_ns()
        if change.only_after not in (None, number):
            return None
        version = Version(
            policy=change.policy,
            number=number + 1,
            owner=change.owner,
            created_at=now / 1e9,
            expires_at=change.expires_at,
            digest=change.document.digest if change.document else None,
            deployment=f"{now // 1000:014x}{secrets.token_hex(3)}",
            networks=change.networks,
            strict=change.strict,
        )
        self._newest[change.policy] = version, change.confirm_by
        pending = DeploymentRow(
            version.deployment,
            change.policy,
            number + 1,
            now / 1e9,
            "pending",
            b"[]",
            None,
            change.confirm_by,
            self._agreed(change.policy, change.terms) if change.terms else None,
        )
        if change.document:
            self._rows[_KEEP_DOCUMENT].append(change.document._asdict())
        self._rows[_ADD_VERSION].append(version._asdict())
        self._rows[_ADD_DEPLOYMENT].append(pending._asdict())
        detail = {"deployment": version.deployment}
        self.events.append(
            Event(change.kind, change.actor, change.policy, number + 1, None, detail, now / 1e9)
        )
        return version

    def _agreed(self, policy: str, terms: Terms) -> str | None:
        """Terms were drawn up with no sight of an earlier change in the same commit."""
        if earlier := self._terms.get(policy):
            terms.dropping = sorted({*terms.dropping, *earlier.holding} - {*terms.holding})
        self._terms[policy] = terms
        return json.dumps(asdict(terms)) if terms.origin else None


def _log_row(event: Event) -> dict[str, Any]:
    row = {name: getattr(event, name) for name in ("at", "kind", "actor", "policy", "version", "device")}
    return row | {"detail": json.dumps(event.detail) if event.detail else None}
