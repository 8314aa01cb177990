"""`agentsvc store`"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agentsvc import state
from agentsvc.cli.common import (
    FILE,
    BadInput,
    database_option,
    given,
    json_option,
    print_json,
    state_option,
    store_location,
    together,
)

if TYPE_CHECKING:
    from agentsvc.store.engines import Location

store_options = together(state_option, database_option, json_option)


@click.group()
def store() -> None:
    """Back up the store, restore it, or move it to PostgreSQL.

    \b
    Example:
      agentsvc store backup monday.db
    """


@store.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@store_options
def backup(file: Path, folder: Path, database: str | None, as_json: bool) -> None:
    """Write the whole store, as it is at one moment, to a new file. The service may be running.

    \b
    Example:
      agentsvc store backup monday.db --database postgresql://agentsvc@db/agentsvc
    """
    from agentsvc.store.copying import copy

    if file.exists():
        raise BadInput(f"{file} exists, and a backup never overwrites")
    if not file.parent.is_dir():
        raise BadInput(f"there is no folder {file.parent}")
    with _scratch_beside(file) as unfinished:
        counts = copy(_only_store(database, folder), unfinished, may="open")
        unfinished.rename(file)
    _report(counts, file, as_json)


@store.command()
@click.argument("file", type=FILE)
@store_options
def restore(file: Path, folder: Path, database: str | None, as_json: bool) -> None:
    """Fill an empty store from a backup. A service that starts on it makes the devices match.

    \b
    Example:
      agentsvc store restore monday.db --state /var/lib/agentsvc
    """
    import shutil
    from contextlib import nullcontext

    from agentsvc.errors import StoreError
    from agentsvc.store.copying import copy

    target = _only_store(database, folder)
    if file.with_name(f"{file.name}-wal").exists():
        raise BadInput(f"{file} is a store in use, or was; take a backup of it with `agentsvc store backup`")
    with (
        state.claimed(target) if isinstance(target, Path) else nullcontext(),
        state.scratch_database(folder) as own,
    ):
        shutil.copyfile(file, own)  # opening brings it to the newest format
        try:
            counts = copy(own, target)
        except StoreError as error:
            raise StoreError(str(error).replace(str(own), str(file))) from None
    _report(counts, target, as_json)


@store.command()
@store_options
def move(folder: Path, database: str | None, as_json: bool) -> None:
    """Move the state folder's store into an empty PostgreSQL database. Stop the service first.

    \b
    Example:
      agentsvc store move --database postgresql://agentsvc@db/agentsvc
    """
    from agentsvc.store.copying import copy

    source, target = folder / state.STORE, store_location(database, folder)
    if isinstance(target, Path):
        raise click.UsageError("give the --database to move to, as postgresql://USER@HOST/NAME")
    if not source.exists():
        raise BadInput(f"there is no store in {folder}; give the service's --state")
    if state.is_claimed(source):
        raise click.ClickException(f"a service is running on {source}; stop it first")
    with state.claimed(source):
        counts = copy(source, target)
        source.rename(kept := source.with_suffix(".moved.db"))  # a service on it would fight the new ones
    click.echo(f"note: the old store is kept as {kept}", err=True)
    _report(counts, target, as_json)


def _only_store(database: str | None, folder: Path) -> "Location":
    if database and given("folder", environment=False) and not given("database", environment=False):
        raise click.UsageError(
            "--state and AGENTSVC_DATABASE each name a store; unset one, or give --database"
        )
    return store_location(database, folder)


@contextmanager
def _scratch_beside(file: Path) -> Iterator[Path]:
    scratch = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        state.prepare(scratch)
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def _report(counts: dict[str, int], target: "Location", as_json: bool) -> None:
    from agentsvc.store.engines import shown

    if as_json:
        print_json({"to": shown(target), "rows": counts})
    else:
        click.echo(
            f"{shown(target)}: {counts['versions']:,} versions of policies, {counts['networks']:,} networks,"
            f" {counts['tokens']:,} tokens and {counts['changes']:,} rows of the log"
        )
