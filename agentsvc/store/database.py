"""The store's connection and queries. They block, so the service calls them through the journal."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, column, create_engine, event, exists, select, table
from sqlalchemy.exc import DBAPIError

from agentsvc.errors import StoreError
from agentsvc.store.records import Batch, DeploymentRow, Document, Event, Version
from agentsvc.store.tables import changes, deployments, devices, documents, versions
from agentsvc.store.writing import Outcome, Writer

_UNFINISHED = deployments.c.status.in_(("pending", "partial", "rolling_back")) | (
    (deployments.c.status == "enforced") & deployments.c.confirm_by.is_not(None)
)


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
        event.listen(self._engine, "connect", _set_up_sqlite)
        # The token commands write too, and a transaction that began as a reader could not wait for them.
        event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
        with self._explained():
            self._connection = self._engine.connect()
        with self.transaction() as connection:
            _migrate(connection, path)

    def close(self) -> None:
        self._connection.close()
        self._engine.dispose()

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """What it writes is on disk when the block ends."""
        with self._explained(), self._connection.begin():
            yield self._connection

    def rows(self, query: Any) -> Sequence[Any]:
        with self.transaction() as connection:
            return connection.execute(query).all()

    def write(
        self, batches: Sequence[Batch], results: Sequence[DeploymentRow] = (), events: Iterable[Event] = ()
    ) -> tuple[list[Outcome], list[Event]]:
        """All in one transaction. Returns what became of each batch, and the new rows of the log."""
        with self.transaction() as connection:
            writer = Writer(connection)
            outcomes = [writer.add(batch) for batch in batches]
            writer.finish(results, events)
        return outcomes, writer.events

    def check(self, batch: Batch) -> None:
        """Raise what writing the batch would meet."""
        with self.transaction() as connection:
            Writer(connection).check(batch)

    def managed_devices(self) -> list[str]:
        return [name for (name,) in self.rows(select(devices.c.name))]

    def claim_device(self, name: str) -> None:
        self.write([Batch(statements=[devices.insert().values(name=name, claimed_at=time.time())])])

    def newest_versions(self) -> Iterator[tuple[Version, bytes | None]]:
        """The newest version of each policy that is active, or whose withdrawal is not complete."""
        newer = versions.alias()
        query = (
            select(versions, documents.c.body)
            .outerjoin(documents, documents.c.digest == versions.c.digest)
            .join(deployments, deployments.c.id == versions.c.deployment)
            .where(~exists().where(newer.c.policy == versions.c.policy, newer.c.number > versions.c.number))
            .where(versions.c.digest.is_not(None) | _UNFINISHED)
        )
        return ((Version(*row[:-1]), row[-1]) for row in self.rows(query))

    def versions(self, policy: str, before: int | None, limit: int) -> list[Version]:
        """Newest first."""
        query = select(versions).where(versions.c.policy == policy).order_by(versions.c.number.desc())
        query = query if before is None else query.where(versions.c.number < before)
        return [Version(*row) for row in self.rows(query.limit(limit))]

    def document(self, digest: str) -> Document:
        return Document(*self.rows(select(documents).where(documents.c.digest == digest))[0])

    def deployments(
        self, before: str | None = None, limit: int | None = None, **equal: str
    ) -> list[DeploymentRow]:
        """Newest first."""
        query = select(deployments).filter_by(**equal).order_by(deployments.c.id.desc())
        query = query if before is None else query.where(deployments.c.id < before)
        return [DeploymentRow(*row) for row in self.rows(query.limit(limit))]

    def unfinished_deployments(self) -> list[DeploymentRow]:
        return [DeploymentRow(*row) for row in self.rows(select(deployments).where(_UNFINISHED))]

    def log_end(self) -> int:
        """The last number given out, even if its row has been forgotten."""
        given: Any = (
            select(column("seq")).select_from(table("sqlite_sequence")).where(column("name") == changes.name)
        )
        return next((number for (number,) in self.rows(given)), 0)

    def log_after(self, number: int, limit: int) -> list[dict[str, Any]]:
        """Oldest first."""
        return self._log(select(changes).where(changes.c.number > number).order_by(changes.c.number), limit)

    def log_before(self, number: int | None, limit: int, **equal: str) -> list[dict[str, Any]]:
        """Newest first."""
        query = select(changes).filter_by(**equal).order_by(changes.c.number.desc())
        return self._log(query if number is None else query.where(changes.c.number < number), limit)

    def _log(self, query: Any, limit: int) -> list[dict[str, Any]]:
        rows = self.rows(query.limit(limit))
        return [row._asdict() | {"detail": json.loads(row.detail or "{}")} for row in rows]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise StoreError(f"cannot use the store {self._path}: {error.orig}") from None


def _set_up_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # we begin transactions ourselves, so that they cover migrations too
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _migrate(connection: Connection, path: Path) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise StoreError(f"{path} was written by a newer agentsvc; upgrade to open it") from None
