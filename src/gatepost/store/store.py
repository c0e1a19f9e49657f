"""Opening a store: its folder, its database, its schema and its key."""

import sqlite3
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from gatepost.core.errors import GatepostError, needing_extra
from gatepost.core.faults import logger
from gatepost.core.outcomes import Unavailable
from gatepost.settings import Settings
from gatepost.store import master_key, migrate, tables
from gatepost.store.database import Database, Statement, cause_of
from gatepost.store.sqlite import Sqlite
from gatepost.store.writer import Writer

FILE_NAME = "gatepost.db"
HEADS_FOLDER = "audit-heads"

_ID = select(tables.store_key.c.store_id)
_PROBE = Statement(_ID)


def make_data_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")


def open_database(settings: Settings) -> Database:
    if settings.database_url is None:
        return Sqlite(settings.data / FILE_NAME)
    with needing_extra("postgres"):
        from gatepost.store.postgres import Postgres

    return Postgres(settings.database_url.get_secret_value())


def cannot_open(
    settings: Settings, error: Exception, source: str = "GATEPOST_DATABASE_URL"
) -> GatepostError:
    if settings.database_url is None:
        return GatepostError(
            f"Cannot open {settings.data / FILE_NAME}: {cause_of(error)}. Check the file's "
            "permissions and the disk, or restore a backup."
        )
    return GatepostError(
        f"Cannot open the PostgreSQL database: {cause_of(error)}. Check {source}, that the server "
        "runs, and that the database exists and is this user's."
    )


class Store:
    """An open store. Opening blocks the thread."""

    def __init__(self, settings: Settings, *, create: bool = True) -> None:
        """Without `create`, it raises `NoStore` where there is none."""
        self.folder = settings.data
        self.is_new = False
        if not (create or settings.database_url or (self.folder / FILE_NAME).is_file()):
            raise NoStore(
                f"There is no store in {self.folder}. Name its folder with --data or GATEPOST_DATA."
            )
        with ExitStack() as on_failure:
            try:
                if create:
                    make_data_folder(self.folder)
                self.database = open_database(settings)
                on_failure.callback(self.database.close)
                self._key, store_id = self._prepare(settings, create)
            except OSError as error:
                raise GatepostError(
                    f"Cannot use the data folder {self.folder}: {error.strerror}. Set "
                    "GATEPOST_DATA to a folder that can be written."
                ) from None
            except (sqlite3.Error, DBAPIError, Unavailable) as error:
                raise cannot_open(settings, error) from None
            on_failure.pop_all()
        self.place = self.database.place
        # One data folder may see several databases come and go.
        self.heads = self.folder / (HEADS_FOLDER + f"-{store_id}" * self.database.remote)
        self.writer = Writer(self.database)

    def key(self, purpose: str) -> bytes:
        return master_key.derive(self._key, purpose)

    async def require_working(self) -> None:
        await self.database.first(_PROBE)

    def close(self) -> None:
        self.writer.close()
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, settings: Settings, create: bool) -> tuple[bytes, str]:
        # One transaction: of two processes starting together, the second finds the work done.
        with self.database.transaction() as connection:
            revision = migrate.stored_revision(connection)
            if revision is None:
                self._before_creating(create)
                migrate.upgrade(connection, revision)
                key = master_key.create_store_key(connection, settings)
            else:
                key = master_key.unwrap_store_key(connection, settings, self.database.place)
                migrate.upgrade(connection, revision)
            return key, connection.scalars(_ID).one()

    def _before_creating(self, create: bool) -> None:
        self.is_new = True
        if not self.database.remote:
            if (self.folder / HEADS_FOLDER).exists():
                raise GatepostError(
                    f"The database in {self.folder} is gone or empty, but its audit heads are "
                    "there. Restore a backup, or move the folder aside to start afresh."
                )
        elif not create:
            raise NoStore(
                f"There is no store in {self.database.place}. Check GATEPOST_DATABASE_URL."
            )
        elif (self.folder / FILE_NAME).exists():
            logger.warning(
                "Making a new store in %s, without what is in %s. To move that, run `gatepost "
                "store copy` with an empty database.",
                self.database.place,
                self.folder / FILE_NAME,
            )


class NoStore(GatepostError):
    pass
