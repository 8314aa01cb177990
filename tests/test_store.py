"""The store, on SQLite and on PostgreSQL."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import text

from agentsvc.deployments import stored_report
from agentsvc.drafts import stored_draft
from agentsvc.errors import Conflict, Stale, StoreError
from agentsvc.store import pruning
from agentsvc.store.copying import copy
from agentsvc.store.database import Database
from agentsvc.store.engines import locate, open_engine
from agentsvc.store.journal import Journal
from agentsvc.store.records import Batch, Change, Condition, Document, Key, Repeated
from agentsvc.store.tables import metadata
from tests.conftest import cli, eventually
from tests.test_changes import DENY_A, FROM_A, FROM_B, B

APPLY = Change("apply", "admin", "p", "admin", Document("digest", b"{}"))


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "s.db"
    return locate(request.getfixturevalue("postgres").new_database())


@pytest.fixture
def database(store):
    with closing(Database(store)) as opened:
        yield opened


@contextmanager
def raw(store):
    engine, _ = open_engine(store, "test")
    with engine.begin() as connection:
        yield connection
    engine.dispose()


def query(store, sql):
    with raw(store) as connection:
        result = connection.exec_driver_sql(sql)
        return result.all() if result.returns_rows else None


def test_the_migrations_build_the_tables_that_the_code_uses(database):
    with database.statements() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_each_change_is_a_version_and_a_numbered_row_of_the_log(database, store):
    stale, current = (Change("expire", "agentsvc", "p", "admin", only_after=number) for number in (1, 2))
    [made], _ = database.write([Batch([APPLY, APPLY, stale, current])])
    assert [version and version.number for version in made] == [1, 2, None, 3]
    log = query(store, "select number, kind, version from changes order by number")
    assert log == [(1, "apply", 1), (2, "apply", 2), (3, "expire", 3)]
    assert query(store, "select count(*) from documents") == [(1,)]


def test_writers_take_turns_and_leave_no_gap(store):
    def write(_):
        with closing(Database(store)) as own:
            return [own.write([Batch([APPLY])])[0][0][0].number for _ in range(10)]

    Database(store).close()
    with ThreadPoolExecutor(4) as pool:
        assert sorted(number for numbers in pool.map(write, range(4)) for number in numbers) == [
            *range(1, 41)
        ]
    assert query(store, "select number, version from changes order by 1") == [(n, n) for n in range(1, 41)]


def test_a_condition_or_a_used_key_refuses_only_its_own_batch(database):
    keyed = Batch([APPLY], key=Key("admin", "k", "f"), remarks=[{}])
    database.write([keyed])
    outcomes, _ = database.write([keyed, Batch([APPLY], Condition(if_match={"9"})), Batch([APPLY])])
    assert [type(each) for each in outcomes] == [Repeated, Stale, list]
    assert database.versions("p\0", None, 9) == database.deployments(id="\0") == []


def test_pruning_keeps_what_is_in_force_and_the_place_in_the_log(database, store):
    database.write([Batch([APPLY, APPLY._replace(document=Document("other", b"{}"))])])
    query(store, "update deployments set status = 'enforced'")
    for prune in (pruning.prune_history, pruning.prune_log, pruning.prune_requests):
        list(prune(database, time.time() + 1))
    assert [version.digest for version, _ in database.newest_versions()] == ["other"]
    assert query(store, "select digest from documents") == [("other",)]
    database.write([Batch([APPLY])])
    assert database.log_end() == 3


async def test_a_write_that_fails_leaves_nothing_and_is_not_followed(store):
    journal, followed = Journal(store), []
    await journal.open()
    query(store, "alter table changes rename to broken")
    with pytest.raises(StoreError, match="changes"):
        await journal.append(Batch([APPLY]), followed.append)
    query(store, "alter table broken rename to changes")
    await journal.append(Batch([APPLY]), followed.append)
    await journal.close()
    assert [version.number for [version] in followed] == [1]


def test_a_store_from_a_newer_release_is_left_alone(store):
    Database(store).close()
    query(store, "update alembic_version set version_num = '999'")
    with pytest.raises(StoreError, match="newer agentsvc"):
        Database(store)


def test_a_store_of_the_first_format_opens_whole(store):
    body = b'{"name":"p","rules":[{"action":"deny","source":"192.0.2.7"}]}'
    with raw(store) as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "agentsvc.store:migrations")
        command.upgrade(config, "1")
        for table, row in {
            "documents": ("d", body),
            "versions": ("p", 1, "admin", 1.0, None, "d", "id"),
            "deployments": ("id", "p", 1, 1.0, "enforced", b"[]"),
            "changes": (1, 1.0, "apply", "admin", "p", 1),
        }.items():
            values = {f"v{n}": value for n, value in enumerate(row)}
            connection.execute(text(f"insert into {table} values (:{', :'.join(values)})"), values)
    with closing(Database(store)) as database:
        [(version, _)] = database.newest_versions()
        assert stored_draft(database, version).document.body == body
        assert stored_report(database.deployments()[0]).status == "enforced"
        assert [(row["kind"], row["detail"]) for row in database.log_after(0, 9)] == [("apply", {})]


def test_a_copy_has_every_row_and_never_goes_over_a_store(database, store, tmp_path, postgres):
    database.write([Batch([APPLY._replace(policy=f"{'pP_'[n % 3]}{n % 70}") for n in range(450)])])
    there = locate(postgres.new_database())
    assert copy(store, tmp_path / "copy.db") == copy(tmp_path / "copy.db", there)
    for table in metadata.tables:
        with closing(Database(there)) as copied:
            rows = [sorted(each.rows(metadata.tables[table].select())) for each in (database, copied)]
        assert rows[0] == rows[1]
    with pytest.raises(Conflict, match="is not empty"):
        copy(store, there)


def test_a_service_goes_on_from_a_store_that_was_moved_backed_up_and_restored(nft, postgres, tmp_path):
    def store(*arguments):
        done = cli("store", *arguments, "--state", tmp_path, "--json")
        return json.loads(done.stdout)["rows"] if done.returncode == 0 else done.stderr

    nft.database = f"sqlite:///{tmp_path}/agentsvc.db"
    nft.start().api.put_network("staff", [B])
    nft.enforce(DENY_A, {"action": "deny", "source": "staff"}, ttl="1h")
    token, before = nft.token(), nft.api.get("/policies/test")
    nft.stop()
    nft.database = postgres.new_database()
    assert store("move", "--database", nft.database)["versions"] == 1
    assert not (tmp_path / "agentsvc.db").exists()
    assert nft.start().api.get("/policies/test") == before
    assert store("backup", tmp_path / "backup", "--database", nft.database)["tokens"] == 1
    assert "never overwrites" in store("backup", tmp_path / "backup", "--database", nft.database)
    assert "is not empty" in store("restore", tmp_path / "backup", "--database", nft.database)
    assert "inventory.yaml: file is not a database" in store("restore", tmp_path / "inventory.yaml")
    nft.withdraw()
    nft.stop()
    nft.database = f"sqlite:///{tmp_path}/agentsvc.db"
    assert store("restore", tmp_path / "backup")["networks"] == 1
    assert type(nft.start().api)(nft.url, token).get("/policies/test") == before
    eventually(lambda: nft.wire.passes(FROM_A, FROM_B) == [False, False])
