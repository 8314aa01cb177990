"""What other instances have written since this one last looked."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from sqlalchemy import bindparam, func, select

from agentsvc.errors import Lost
from agentsvc.store.database import Database
from agentsvc.store.records import DeploymentRow, Event, Terms, Version
from agentsvc.store.tables import changes, deployments, documents, versions

_ENDS = select(
    select(func.coalesce(func.max(changes.c.number), 0)).scalar_subquery(),
    select(func.coalesce(func.max(deployments.c.revision), 0)).scalar_subquery(),
)
_MADE = (
    (changes.c.policy == versions.c.policy)
    & (changes.c.version == versions.c.number)
    & changes.c.kind.in_(("apply", "withdraw", "expire", "rollback", "redeploy"))
)
_LOG = (
    select(changes.c.kind, changes.c.detail, documents.c.body, deployments.c.terms, deployments.c.confirm_by)
    .add_columns(versions)
    .select_from(changes)
    .outerjoin(versions, _MADE)
    .outerjoin(deployments, deployments.c.id == versions.c.deployment)
    .outerjoin(documents, documents.c.digest == versions.c.digest)
    .where(changes.c.number.between(bindparam("first"), bindparam("last")))
    .order_by(changes.c.number)
)
_REVISED = (
    select(deployments)
    .where(deployments.c.revision.between(bindparam("first"), bindparam("last")))
    .order_by(deployments.c.version)
)


class Position(NamedTuple):
    log: int
    revision: int  # of the deployments' results

    @classmethod
    def newest(cls, database: Database) -> Self:
        return cls(*database.rows(_ENDS)[0])

    def next_revision(self) -> int:
        """The clock keeps it growing even if the row with the highest has been forgotten."""
        return max(self.revision + 1, time.time_ns() // 1000)


class NewVersion(NamedTuple):
    version: Version
    body: bytes | None
    terms: Terms
    confirm_by: float | None


class News(NamedTuple):
    position: Position
    versions: Sequence[NewVersion] = ()
    events: Sequence[Event] = ()  # their kinds and details alone
    results: Sequence[DeploymentRow] = ()

    @classmethod
    def after(cls, database: Database, known: Position) -> Self:
        end = Position.newest(database)
        rows = database.rows(_LOG, first=known.log + 1, last=end.log) if end.log > known.log else []
        if len(rows) != end.log - known.log:
            raise Lost("the store is not the one that this instance has followed; start it again")
        results = (
            database.rows(_REVISED, first=known.revision + 1, last=end.revision)
            if end.revision > known.revision
            else []
        )
        return cls(
            Position(end.log, max(end.revision, known.revision)),
            [
                NewVersion(Version(*row[5:]), row.body, Terms(**json.loads(row.terms)), row.confirm_by)
                for row in rows
                if row.terms
            ],
            [Event(row.kind, detail=json.loads(row.detail or "{}")) for row in rows if not row.terms],
            [DeploymentRow(*row) for row in results],
        )
