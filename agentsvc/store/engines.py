"""What differs between SQLite and PostgreSQL."""

from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError

from agentsvc_policies.errors import invalid

Location = Path | URL  # a SQLite file, or a PostgreSQL database

CHANNEL = "agentsvc"  # notified of every commit, with the name of the session that made it
_WRITE_LOCK = int.from_bytes(b"agentsvc")
_LIBPQ_DEFAULTS = {  # a server that has gone silent must look like one that is down
    "connect_timeout": "2",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


class Beginnings(NamedTuple):
    """Writers take turns, so the log is numbered in the order of commit. Readers never wait."""

    writer: str
    reader: str


def locate(url: str) -> Location:
    """The messages never quote the URL, since it may hold a password."""
    try:
        parsed = make_url(url.strip())
    except (ArgumentError, ValueError):
        parsed = URL.create("unknown")
    kind = parsed.get_backend_name().lower()
    if kind == "sqlite" and parsed.database not in (None, "", ":memory:"):
        return Path(parsed.database or "")
    if kind not in ("postgresql", "postgres"):
        raise invalid("must be like postgresql://USER@HOST/NAME or sqlite:///FILE", "--database")
    if "@" in (parsed.host or ""):
        raise invalid("write each @ in the password as %40, or give it in PGPASSWORD", "--database")
    parsed = parsed.set(drivername="postgresql+psycopg", query=_LIBPQ_DEFAULTS | dict(parsed.query))
    try:
        libpq_arguments(parsed)
    except ArgumentError:
        raise invalid("give several servers as ?host=a:5432&host=b:5432", "--database") from None
    return parsed


def libpq_arguments(url: URL) -> dict[str, Any]:
    return dict(url.get_dialect()().create_connect_args(url)[1])


def servers(url: URL) -> frozenset[tuple[str, int]]:
    """Each address and port that the URL now stands for."""
    from psycopg.conninfo import conninfo_attempts

    attempts = conninfo_attempts(libpq_arguments(url))
    return frozenset((str(a["hostaddr"]), int(a.get("port") or 5432)) for a in attempts if a.get("hostaddr"))


def shown(location: Location) -> str:
    if isinstance(location, Path):
        return str(location)
    return str(URL.create("postgresql", location.username, None, *location[3:6]))


def open_engine(location: Location, session: str) -> tuple[Engine, Beginnings]:
    """Its connections begin no transaction by themselves."""
    if isinstance(location, Path):
        engine = create_engine(URL.create("sqlite", database=str(location)), hide_parameters=True)
        event.listen(engine, "connect", _set_up_sqlite)
        return engine, Beginnings("BEGIN IMMEDIATE", "BEGIN")
    engine = create_engine(
        location, hide_parameters=True, use_native_hstore=False, connect_args=libpq_settings(session)
    )
    return engine, Beginnings(
        "BEGIN ISOLATION LEVEL READ COMMITTED;"
        " SELECT set_config('lock_timeout', '30s', true),"  # a writer that has frozen loses its turn first
        " set_config('idle_in_transaction_session_timeout', '15s', true),"
        " CASE current_setting('synchronous_commit') WHEN 'off'"
        " THEN set_config('synchronous_commit', 'on', true) END;"
        f" SELECT pg_advisory_xact_lock({_WRITE_LOCK}),"
        f" pg_notify('{CHANNEL}', current_setting('application_name'))",
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    )


def libpq_settings(session: str) -> dict[str, Any]:
    return {"autocommit": True, "application_name": session, "client_encoding": "utf8"}


def _set_up_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
