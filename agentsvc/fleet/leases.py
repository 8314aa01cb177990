"""Who is alive, and who drives which device, as PostgreSQL records it.

Each statement commits by itself, so an instance that freezes here holds no lock. Ages are by the
database's clock, so the instances' own need not agree.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Double, Text, bindparam, cast, column, extract, func, select, table, values
from sqlalchemy.dialects.postgresql import insert

from agentsvc.store.database import Database
from agentsvc.store.engines import CHANNEL
from agentsvc.store.tables import instances, leases, messages

LEASE_SECONDS = 2.5
REMEMBERED_SECONDS = 7 * 86400  # devices let an instance in for this long after it was last seen
LEASES_CHANGED = "leases"

_NOW = cast(extract("epoch", func.clock_timestamp()), Double)
_IS_SILENT = instances.c.seen_at < _NOW - LEASE_SECONDS
_MEMBERS = select(instances, _IS_SILENT).order_by(instances.c.seen_at)
_BEAT = (
    instances.update().where(instances.c.id == bindparam("me")).values(seen_at=_NOW).returning(instances.c.id)
)
_SESSIONS = table("pg_stat_activity", column("pid"), column("application_name"))


class Member(NamedTuple):
    id: str
    name: str
    seen_at: float
    profile: str
    is_silent: bool


class Lease(NamedTuple):
    device: str
    instance: str | None
    lost_by: str | None
    state: str | None


class View(NamedTuple):
    members: Sequence[Member]
    leases: Sequence[Lease]
    servers: frozenset[tuple[str, int]]  # the address and port at which PostgreSQL answered, if over TCP


def session_name(id: str) -> str:
    return f"agentsvc {id}"


def show_life(database: Database, id: str) -> bool:
    return bool(database.rows(_BEAT, me=id))


def any_is_live(database: Database) -> bool:
    return bool(database.rows(select(instances.c.id).where(~_IS_SILENT)))


class Leases:
    """One instance's connection for them. The methods block."""

    def __init__(self, database: Database, id: str, name: str) -> None:
        self._database, self._id, self._name = database, id, name
        self._profile: str | None = None
        self._told: dict[str, str] = {}

    def earlier_profiles(self) -> list[str]:
        """Of the processes that had this instance's name, oldest first."""
        members = map(Member._make, self._database.rows(_MEMBERS))
        return [member.profile for member in members if member.name == self._name]

    def renew(self, profile: str, states: Mapping[str, str]) -> View:
        """The leases that the view gives this instance hold for LEASE_SECONDS from before this call."""
        database = self._database
        if profile != self._profile or not show_life(database, self._id):
            row = {"name": self._name, "seen_at": _NOW, "profile": profile}
            added = (
                insert(instances)
                .values(id=self._id, **row)
                .on_conflict_do_update(index_elements=["id"], set_=row)
            )
            self._run(added, notify=True)
            self._profile = profile
        if news := [(name, text) for name, text in states.items() if self._told.get(name) != text]:
            self._tell(news)
        self._told = dict(states)
        members = list(map(Member._make, database.rows(_MEMBERS)))
        return View(members, list(map(Lease._make, database.rows(select(leases)))), self._servers())

    def claim(self, devices: Collection[str]) -> None:
        rows = insert(leases).values([{"device": name, "instance": self._id} for name in sorted(devices)])
        mine = {"instance": self._id, "state": None}
        self._run(
            rows.on_conflict_do_update(
                index_elements=["device"], set_=mine, where=leases.c.instance.is_(None)
            ),
            True,
        )

    def release(self, devices: Collection[str], has_driven: bool) -> None:
        mine = leases.update().where(leases.c.device.in_(devices), leases.c.instance == self._id)
        self._run(mine.values({"instance": None} | ({"lost_by": None} if has_driven else {})), notify=True)

    def sweep(self) -> None:
        """Free the leases of silent instances, and end their sessions, which may hold the writers' lock.

        The row lock orders this against a late renewal: either that comes first and nothing is freed, or
        it comes second and its view shows the loss.
        """
        silent = select(instances.c.id).where(_IS_SILENT)
        locked = silent.where(instances.c.id.in_(select(leases.c.instance))).with_for_update()
        freed = leases.update().where(leases.c.instance.in_(locked))
        self._run(freed.values(instance=None, lost_by=leases.c.instance), notify=True)
        names = select(session_name("") + instances.c.id).where(_IS_SILENT, instances.c.id != self._id)
        self._run(
            select(func.pg_terminate_backend(_SESSIONS.c.pid)).where(_SESSIONS.c.application_name.in_(names))
        )
        self._run(messages.delete().where(messages.c.recipient.in_(silent)))

    def forget(self) -> None:
        """Instances that are long gone, and those that this one has taken the place of."""
        is_old = (instances.c.name == self._name) | (instances.c.seen_at < _NOW - REMEMBERED_SECONDS)
        named = select(leases.c.instance).where(leases.c.instance.is_not(None))
        self._run(instances.delete().where(_IS_SILENT, is_old, instances.c.id.not_in(named)))

    def leave(self) -> None:
        gone = instances.update().where(instances.c.id == self._id)
        self._run(gone.values(seen_at=_NOW - LEASE_SECONDS))
        self._run(leases.update().where(leases.c.instance == self._id).values(instance=None), notify=True)

    def _servers(self) -> frozenset[tuple[str, int]]:
        with self._database.statements() as connection:
            driver: Any = connection.connection.driver_connection
            return frozenset([(driver.info.hostaddr, driver.info.port)] if driver.info.hostaddr else [])

    def _tell(self, states: list[tuple[str, str]]) -> None:
        given = values(column("name", Text), column("text", Text), name="given").data(states)
        mine = leases.update().where(leases.c.device == given.c.name, leases.c.instance == self._id)
        self._run(mine.values(state=given.c.text))

    def _run(self, statement: Any, notify: bool = False) -> None:
        with self._database.statements() as connection:
            if connection.execute(statement).rowcount and notify:
                connection.execute(select(func.pg_notify(CHANNEL, LEASES_CHANGED)))
