"""Copying a SQLite store into PostgreSQL, row for row. Its master key stays the same."""

from collections.abc import Callable
from contextlib import closing

from sqlalchemy import Connection, Table, func, insert, select
from sqlalchemy.exc import DBAPIError, StatementError

from gatepost.core.errors import GatepostError
from gatepost.core.outcomes import Unavailable
from gatepost.settings import Settings
from gatepost.store import migrate, tables
from gatepost.store.database import cause_of
from gatepost.store.store import Store, cannot_open, open_database

ROWS_AT_ONCE = 2000


def copy_store(source: Store, target: Settings, report: Callable[[str, int], None]) -> None:
    """All of it or nothing. No server can change the source meanwhile."""
    with closing(open_database(target)) as database:
        try:
            with source.database.transaction() as old, database.transaction() as new:
                if migrate.stored_revision(new) is not None:
                    raise GatepostError(
                        f"There is a store in {database.place} already. Name an empty database. "
                        "Nothing was changed."
                    )
                migrate.upgrade(new, None)
                for table in tables.metadata.sorted_tables:
                    if table is not tables.notices:
                        report(table.name, _copy_table(table, old, new))
                last = select(func.max(tables.audit.c.id)).scalar_subquery()
                new.execute(select(func.setval(func.pg_get_serial_sequence("audit", "id"), last)))
        except Unavailable as error:
            raise cannot_open(target, error, "its URL") from None
        except (DBAPIError, StatementError) as error:
            raise GatepostError(
                f"PostgreSQL refused the copy: {cause_of(error)}. Nothing was changed."
            ) from None


def _copy_table(table: Table, old: Connection, new: Connection) -> int:
    for rows in old.execute(select(table)).mappings().partitions(ROWS_AT_ONCE):
        new.execute(insert(table), list(map(dict, rows)))
    return new.scalars(select(func.count()).select_from(table)).one()
