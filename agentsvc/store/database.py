"""The store's connection and queries. They block, so the service calls them through the journal."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import Connection, exists, func, inspect, literal, select
from sqlalchemy.exc import DataError, DBAPIError

from agentsvc.errors import StoreError
from agentsvc.store.engines import Location, open_engine, shown
from agentsvc.store.records import Batch, DeploymentRow, Document, Event, Version
from agentsvc.store.tables import changes, deployments, devices, documents, versions
from agentsvc.store.writing import Outcome, Writer
from agentsvc_drivers.errors import one_line

# One that is enforced may still await a confirmation, or a device's guard.
_UNFINISHED = deployments.c.status.in_(("pending", "partial", "rolling_back")) | (
    (deployments.c.status == "enforced")
    & (deployments.c.confirm_by.is_not(None) | deployments.c.progress.startswith('[["'))
)


class Database:
    def __init__(
        self,
        location: Location,
        session: str = "agentsvc",
        may: Literal["create", "upgrade", "open"] = "create",
    ) -> None:
        """PostgreSQL lists the connection under `session`. `may` is the most that opening may do."""
        self.name = shown(location)
        if may != "create" and isinstance(location, Path) and not location.exists():
            raise StoreError(f"there is no store at {self.name}")
        self._engine, self._beginnings = open_engine(location, session)
        with self._explained():
            self._connection = self._engine.connect()
        try:
            with self.transaction() as connection:
                if may != "create" and not inspect(connection).has_table(versions.name):
                    raise StoreError(f"{self.name} is not a store of agentsvc")
                _migrate(connection, self.name, may_change=may != "open")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()
        self._engine.dispose()

    def transaction(self) -> AbstractContextManager[Connection]:
        """What it writes is on disk when the block ends. Inside another, it is part of that one."""
        return self._begun(self._beginnings.writer)

    def snapshot(self) -> AbstractContextManager[Connection]:
        """Every query in the block sees the same moment."""
        return self._begun(self._beginnings.reader)

    def statements(self) -> AbstractContextManager[Connection]:
        """Each is a transaction of its own, which takes no turn among the writers."""
        return self._begun(None)

    def rows(self, query: Any, **values: Any) -> Sequence[Any]:
        with self.statements() as connection:
            return connection.execute(query, values).all()

    def lookup(self, query: Any) -> Sequence[Any]:
        """For a user's values. One that PostgreSQL cannot hold, such as text with a NUL, matches no row."""
        with self.statements() as connection:
            try:
                return connection.execute(query).all()
            except DataError:
                return []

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
        with self.statements() as connection:
            Writer(connection).check(batch)

    def managed_devices(self) -> list[str]:
        return [name for (name,) in self.rows(select(devices.c.name))]

    def claim_device(self, name: str) -> None:
        row = select(literal(name), literal(time.time())).where(~exists().where(devices.c.name == name))
        self.write([Batch(statements=[devices.insert().from_select(list(devices.c), row)])])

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
        return [Version(*row) for row in self.lookup(query.limit(limit))]

    def document(self, digest: str) -> Document:
        return Document(*self.rows(select(documents).where(documents.c.digest == digest))[0])

    def deployments(
        self, before: str | None = None, limit: int | None = None, **equal: str
    ) -> list[DeploymentRow]:
        """Newest first."""
        query = select(deployments).filter_by(**equal).order_by(deployments.c.id.desc())
        query = query if before is None else query.where(deployments.c.id < before)
        return [DeploymentRow(*row) for row in self.lookup(query.limit(limit))]

    def unfinished_deployments(self) -> list[DeploymentRow]:
        return [DeploymentRow(*row) for row in self.rows(select(deployments).where(_UNFINISHED))]

    def log_end(self) -> int:
        end: int = self.rows(select(func.coalesce(func.max(changes.c.number), 0)))[0][0]
        return end

    def log_after(self, number: int, limit: int) -> list[dict[str, Any]]:
        """Oldest first."""
        return self._log(select(changes).where(changes.c.number > number).order_by(changes.c.number), limit)

    def log_before(self, number: int | None, limit: int, **equal: str) -> list[dict[str, Any]]:
        """Newest first."""
        query = select(changes).filter_by(**equal).order_by(changes.c.number.desc())
        return self._log(query if number is None else query.where(changes.c.number < number), limit)

    def _log(self, query: Any, limit: int) -> list[dict[str, Any]]:
        rows = self.lookup(query.limit(limit))
        return [row._asdict() | {"detail": json.loads(row.detail or "{}")} for row in rows]

    @contextmanager
    def _begun(self, beginning: str | None) -> Iterator[Connection]:
        with self._explained():
            if self._connection.in_transaction():
                yield self._connection
                return
            with self._connection.begin():
                if beginning:
                    self._connection.exec_driver_sql(beginning)
                yield self._connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise StoreError(f"cannot use the store {self.name}: {one_line(str(error.orig))}") from None


def _migrate(connection: Connection, name: str, may_change: bool) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    if not may_change:
        newest = ScriptDirectory.from_config(config).get_current_head()
        if MigrationContext.configure(connection).get_current_revision() != newest:
            raise StoreError(f"{name} is in the format of another release of agentsvc; use that one")
        return
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise StoreError(f"{name} was written by a newer agentsvc; upgrade to open it") from None
