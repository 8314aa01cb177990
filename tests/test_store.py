import sqlite3

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from agentsvc.deployments import stored_report
from agentsvc.drafts import stored_draft
from agentsvc.errors import StoreError
from agentsvc.store.database import Database
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Change, Document
from agentsvc.store.tables import metadata

APPLY = Change("apply", "admin", "p", "admin", Document("digest", b"{}"))


def query(path, sql):
    with sqlite3.connect(path) as connection:
        return connection.execute(sql).fetchall()


def test_the_migrations_build_the_tables_that_the_code_uses(tmp_path):
    Database(tmp_path / "s.db").close()
    with create_engine(f"sqlite:///{tmp_path}/s.db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_each_change_is_a_version_and_a_numbered_row_of_the_log(tmp_path):
    database = Database(tmp_path / "s.db")
    stale, current = (Change("expire", "agentsvc", "p", "admin", only_after=number) for number in (1, 2))
    [made], _ = database.write([Batch([APPLY, APPLY, stale, current])])
    assert [version and version.number for version in made] == [1, 2, None, 3]
    log = query(tmp_path / "s.db", "select number, kind, version from changes")
    assert log == [(1, "apply", 1), (2, "apply", 2), (3, "expire", 3)]
    assert query(tmp_path / "s.db", "select count(*) from documents") == [(1,)]


async def test_a_write_that_fails_leaves_nothing_and_is_not_followed(tmp_path):
    journal, followed = Journal(tmp_path / "s.db"), []
    await journal.open()
    query(
        tmp_path / "s.db",
        "create trigger t before insert on changes begin select raise(fail, 'disk is full'); end",
    )
    with pytest.raises(StoreError, match="disk is full"):
        await journal.append(Batch([APPLY]), followed.append)
    query(tmp_path / "s.db", "drop trigger t")
    await journal.append(Batch([APPLY]), followed.append)
    await journal.close()
    assert [version.number for [version] in followed] == [1]


def test_a_store_from_a_newer_release_is_left_alone(tmp_path):
    Database(tmp_path / "s.db").close()
    query(tmp_path / "s.db", "update alembic_version set version_num = '999'")
    with pytest.raises(StoreError, match="newer agentsvc"):
        Database(tmp_path / "s.db")


def test_a_store_of_the_first_format_opens_whole(tmp_path):
    path, body = tmp_path / "s.db", b'{"name":"p","rules":[{"action":"deny","source":"192.0.2.7"}]}'
    with create_engine(f"sqlite:///{path}").begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "agentsvc.store:migrations")
        command.upgrade(config, "1")
        for table, row in {
            "documents": ("d", body),
            "versions": ("p", 1, "admin", 1.0, None, "d", "id"),
            "deployments": ("id", "p", 1, 1.0, "enforced", b"[]"),
            "changes": (1, 1.0, "apply", "admin", "p", 1),
        }.items():
            connection.exec_driver_sql(f"insert into {table} values ({','.join('?' * len(row))})", row)
    database = Database(path)
    [(version, _)] = database.newest_versions()
    assert stored_draft(database, version).document.body == body
    assert stored_report(database.deployments()[0]).status == "enforced"
    assert [(row["kind"], row["detail"]) for row in database.log_after(0, 9)] == [("apply", {})]
