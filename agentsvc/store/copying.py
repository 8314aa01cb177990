"""Copying a whole store, which is how it is backed up, restored, and moved between databases."""

from contextlib import closing
from typing import Literal

from sqlalchemy import select, tuple_

from agentsvc.errors import Conflict
from agentsvc.store import tables
from agentsvc.store.database import Database
from agentsvc.store.engines import Location, shown

_OF_RUNNING_INSTANCES = (tables.instances, tables.leases, tables.messages)
_ROWS_A_STEP = 200


def copy(source: Location, target: Location, may: Literal["upgrade", "open"] = "upgrade") -> dict[str, int]:
    """The source as it is at one moment, into an empty store, all or nothing. Returns each table's rows."""
    kept = [table for table in tables.metadata.sorted_tables if table not in _OF_RUNNING_INSTANCES]
    counts = dict.fromkeys((table.name for table in kept), 0)
    with (
        closing(Database(source, may=may)) as old,
        closing(Database(target)) as new,
        old.snapshot(),
        new.transaction(),
    ):
        if any(new.rows(select(1).select_from(table).limit(1)) for table in tables.metadata.sorted_tables):
            raise Conflict(f"{shown(target)} is not empty; use a new database or state folder")
        for table in kept:
            key = table.primary_key.columns
            page = first = select(table).order_by(*key).limit(_ROWS_A_STEP)
            while rows := [row._asdict() for row in old.rows(page)]:
                with new.transaction() as connection:
                    connection.execute(table.insert(), rows)
                counts[table.name] += len(rows)
                page = first.where(tuple_(*key) > tuple(rows[-1][column.name] for column in key))
    return counts
