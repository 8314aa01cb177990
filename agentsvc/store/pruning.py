"""Forgetting old history. Each step is one short transaction, so that changes go on in between."""

import json
from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, bindparam, exists, select, tuple_

from agentsvc.store.database import Database
from agentsvc.store.tables import changes, deployments, documents, networks, requests, versions

NETWORK = "network-"  # the start of the digest of a shared network's document
_STEP = 500

_DROP_VERSION = versions.delete().where(
    versions.c.policy == bindparam("name"), versions.c.number == bindparam("version")
)
_PAGE = (
    select(versions, deployments.c.status, deployments.c.confirm_by)
    .join(deployments, deployments.c.id == versions.c.deployment)
    .order_by(versions.c.policy.desc(), versions.c.number.desc())
    .limit(_STEP)
)


def prune_history(database: Database, before: float) -> Iterator[None]:
    """Forget the versions that were replaced on every device before that time, and old withdrawals."""
    lists = select(documents.c.digest).where(documents.c.digest.startswith(NETWORK))
    unused = {digest for (digest,) in database.rows(lists.except_(select(networks.c.digest)))}
    last, replaced = None, False
    while page := database.rows(
        _PAGE.where(tuple_(versions.c.policy, versions.c.number) < last[:2]) if last else _PAGE
    ):
        old = []
        for row in page:
            is_newest = last is None or row.policy != last.policy
            settled = row.created_at < before and row.status == "enforced" and row.confirm_by is None
            replaced &= not is_newest
            if replaced or (settled and is_newest and row.digest is None):
                old.append(row)
            else:
                unused.difference_update(json.loads(row.networks or "{}").values())
            last, replaced = row, replaced or settled
        with database.transaction() as connection:
            _forget(connection, old, last if len(page) == _STEP else None)
        yield
    with database.transaction() as connection:  # the same list may have come back meanwhile
        gone = documents.c.digest.in_(list(unused)[:10_000]) & documents.c.digest.not_in(
            select(networks.c.digest)
        )
        connection.execute(documents.delete().where(gone))


def prune_log(database: Database, before: float) -> Iterator[None]:
    """The last row stays, since the next takes its number from it."""
    oldest = select(changes.c.number).where(changes.c.number < database.log_end())
    oldest = oldest.order_by(changes.c.number).limit(_STEP)
    return _drain(database, changes.delete().where(changes.c.number.in_(oldest), changes.c.at < before))


def prune_requests(database: Database, before: float) -> Iterator[None]:
    oldest = select(requests.c.at).where(requests.c.at < before).limit(_STEP)
    return _drain(database, requests.delete().where(requests.c.at.in_(oldest)))


def _drain(database: Database, statement: Any) -> Iterator[None]:
    while True:
        with database.transaction() as connection:
            if not connection.execute(statement).rowcount:
                return
        yield


def _forget(connection: Connection, old: list[Any], last: Any) -> None:
    """A withdrawal stays while versions below it remain, or one of those would be the newest, and active."""
    if last:
        unfinished = next((row for row in old if row.policy == last.policy and row.digest is None), None)
        old = [row for row in old if row is not unfinished]
    if not old:
        return
    connection.execute(_DROP_VERSION, [{"name": row.policy, "version": row.number} for row in old])
    connection.execute(deployments.delete().where(deployments.c.id.in_([row.deployment for row in old])))
    connection.execute(
        documents.delete().where(
            documents.c.digest.in_({row.digest for row in old if row.digest}),
            ~exists().where(versions.c.digest == documents.c.digest),
        )
    )
