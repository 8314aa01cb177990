"""The store's queries. They block, so the service calls them through the journal."""

import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, bindparam, create_engine, event, exists, func, select

from agentsvc.errors import StoreError
from agentsvc.store.tables import changes, deployments, devices, documents, versions

SELF = "agentsvc"  # the actor of expiries and automatic rollbacks


class Document(NamedTuple):
    digest: str
    body: bytes


class Change(NamedTuple):
    """A request for the next version of a policy. With no document, it is a withdrawal."""

    kind: Literal["apply", "withdraw", "expire", "rollback"]
    actor: str
    policy: str
    owner: str
    document: Document | None = None
    expires_at: float | None = None
    only_after: int | None = None  # make it only if this version is still the newest


class Version(NamedTuple):
    policy: str
    number: int
    owner: str
    created_at: float
    expires_at: float | None
    digest: str | None
    deployment: str


class DeploymentRow(NamedTuple):
    id: str
    policy: str
    version: int
    created_at: float
    status: str
    devices: bytes


_NEWEST = select(func.max(versions.c.number)).where(versions.c.policy == bindparam("policy"))
_KEEP_DOCUMENT = documents.insert().from_select(
    ["digest", "body"],
    select(*(bindparam(column.name, type_=column.type) for column in documents.c)).where(
        ~exists().where(documents.c.digest == bindparam("digest"))
    ),
)
_ADD_VERSION, _ADD_CHANGE, _ADD_DEPLOYMENT = versions.insert(), changes.insert(), deployments.insert()
_RECORD_RESULT = deployments.update().where(deployments.c.id == bindparam("key"))


class Database:
    def __init__(self, path: Path) -> None:
        self._engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
        event.listen(self._engine, "connect", _set_up_sqlite)
        event.listen(self._engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        self._connection = self._engine.connect()
        _migrate(self._connection, path)

    def close(self) -> None:
        self._connection.close()
        self._engine.dispose()

    def write(self, wanted: Sequence[Change], results: Sequence[DeploymentRow]) -> list[Version | None]:
        """Make the changes and record the results, in one transaction that is on disk when this returns."""
        run = self._connection.execute
        made: list[Version | None] = []
        newest: dict[str, int] = {}
        with self._connection.begin():
            for change in wanted:
                number = newest.get(change.policy) or run(_NEWEST, {"policy": change.policy}).scalar() or 0
                made.append(_next_version(change, number) if change.only_after in (None, number) else None)
                newest[change.policy] = number + bool(made[-1])
            done = [(change, version) for change, version in zip(wanted, made, strict=True) if version]
            bodies = [change.document._asdict() for change, _ in done if change.document]
            for statement, rows in (
                (_KEEP_DOCUMENT, bodies),
                (_ADD_VERSION, [version._asdict() for _, version in done]),
                (_ADD_CHANGE, [_log_row(change, version) for change, version in done]),
                (_ADD_DEPLOYMENT, [_pending(version)._asdict() for _, version in done]),
                (_RECORD_RESULT, [{"key": r.id, "status": r.status, "devices": r.devices} for r in results]),
            ):
                if rows:
                    run(statement, rows)
        return made

    def managed_devices(self) -> list[str]:
        return [name for (name,) in self._rows(select(devices.c.name))]

    def claim_device(self, name: str) -> None:
        with self._connection.begin():
            self._connection.execute(devices.insert(), {"name": name, "claimed_at": time.time()})

    def newest_versions(self) -> Iterator[tuple[Version, bytes | None]]:
        """The newest version of each policy that is active, or whose withdrawal is not complete."""
        newer = versions.alias()
        query = (
            select(versions, documents.c.body)
            .outerjoin(documents, documents.c.digest == versions.c.digest)
            .join(deployments, deployments.c.id == versions.c.deployment)
            .where(~exists().where(newer.c.policy == versions.c.policy, newer.c.number > versions.c.number))
            .where(versions.c.digest.is_not(None) | (deployments.c.status != "enforced"))
        )
        return ((Version(*row[:-1]), row[-1]) for row in self._rows(query))

    def versions(self, policy: str, before: int | None, limit: int) -> list[Version]:
        """Newest first."""
        query = select(versions).where(versions.c.policy == policy).order_by(versions.c.number.desc())
        query = query if before is None else query.where(versions.c.number < before)
        return [Version(*row) for row in self._rows(query.limit(limit))]

    def document(self, digest: str) -> Document:
        return Document(*self._rows(select(documents).where(documents.c.digest == digest))[0])

    def deployments(
        self, before: str | None = None, limit: int | None = None, **equal: str
    ) -> list[DeploymentRow]:
        """Newest first."""
        query = select(deployments).filter_by(**equal).order_by(deployments.c.id.desc())
        query = query if before is None else query.where(deployments.c.id < before)
        return [DeploymentRow(*row) for row in self._rows(query.limit(limit))]

    def _rows(self, query: Any) -> Sequence[Any]:
        with self._connection.begin():
            return self._connection.execute(query).all()


def _set_up_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # we begin transactions ourselves, so that they cover migrations too
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _migrate(connection: Connection, path: Path) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    try:
        with connection.begin():
            command.upgrade(config, "head")
    except CommandError:
        raise StoreError(f"{path} was written by a newer agentsvc; upgrade to open it") from None


def _next_version(change: Change, newest: int) -> Version:
    now = time.time_ns()
    digest = change.document.digest if change.document else None
    deployment = f"{now // 1000:014x}{secrets.token_hex(3)}"
    return Version(change.policy, newest + 1, change.owner, now / 1e9, change.expires_at, digest, deployment)


def _log_row(change: Change, version: Version) -> dict[str, Any]:
    where = {"at": version.created_at, "policy": version.policy, "version": version.number}
    return {"kind": change.kind, "actor": change.actor, **where}


def _pending(version: Version) -> DeploymentRow:
    return DeploymentRow(
        version.deployment, version.policy, version.number, version.created_at, "pending", b"[]"
    )
