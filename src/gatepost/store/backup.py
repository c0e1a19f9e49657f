"""A backup: one zip file of the database and the audit chains' heads, without the master key."""

import re
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from gatepost.core.errors import GatepostError
from gatepost.settings import Settings
from gatepost.store.files import creating_private, sync_folder
from gatepost.store.sqlite import Sqlite
from gatepost.store.store import FILE_NAME, HEADS_FOLDER, Store, make_data_folder

_MEMBER = re.compile(rf"{re.escape(FILE_NAME)}|{HEADS_FOLDER}/[0-9a-f]{{16}}")


def back_up(store: Store, target: Path) -> None:
    """Safe while a server runs."""
    if not isinstance(store.database, Sqlite):
        raise _for_sqlite("pg_dump")
    try:
        with (
            creating_private(target) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
            tempfile.TemporaryDirectory(dir=store.folder) as scratch,
        ):
            # Heads first, so that none is ahead of the copy.
            heads = _heads(store)
            with closing(sqlite3.connect(copy := Path(scratch, FILE_NAME))) as destination:
                store.database.copy_to(destination)
            archive.write(copy, FILE_NAME)
            for name, head in heads.items():
                archive.writestr(name, head)
            if _heads(store).keys() != heads.keys():
                raise GatepostError("Another process began to write meanwhile. Back up again.")
    except FileExistsError:
        raise GatepostError(f"{target} exists. Name a new file for the backup.") from None
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", error)
        raise GatepostError(f"Cannot write {target}: {cause}. Check the path and disk.") from None


def restore(source: Path, settings: Settings, check: Callable[[Store], object]) -> None:
    """Fill an empty data folder. The database arrives last, once it has passed `check`."""
    if settings.database_url:
        raise _for_sqlite("pg_restore")
    folder = settings.data
    # A write-ahead log that was left behind would be replayed over the backup.
    if any(folder.glob(f"{FILE_NAME}*")) or (folder / HEADS_FOLDER).exists():
        raise GatepostError(
            f"{folder} already holds a store, or part of one. Move that folder aside, or name "
            "another with --data."
        )
    try:
        make_data_folder(folder)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _unpack(source, Path(scratch))
            try:
                with Store(settings.model_copy(update={"data": Path(scratch)})) as store:
                    check(store)
            except GatepostError as error:
                raise GatepostError(str(error).replace(scratch, str(source))) from None
            for name in (HEADS_FOLDER, FILE_NAME):
                if Path(scratch, name).exists():
                    Path(scratch, name).rename(folder / name)
        sync_folder(folder)
    except OSError as error:
        raise GatepostError(
            f"Cannot restore {source}: {error.strerror}. Check the paths."
        ) from None


def _for_sqlite(program: str) -> GatepostError:
    return GatepostError(
        f"This command is for SQLite. Use {program} for PostgreSQL, or unset GATEPOST_DATABASE_URL."
    )


def _heads(store: Store) -> dict[str, bytes]:
    paths = {f"{HEADS_FOLDER}/{path.name}": path for path in store.folder.glob(f"{HEADS_FOLDER}/*")}
    return {name: path.read_bytes() for name, path in paths.items() if _MEMBER.fullmatch(name)}


def _unpack(source: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(source) as archive:
            if not archive.getinfo(FILE_NAME).file_size:  # an empty one would be made a new store
                raise KeyError(FILE_NAME)
            for name in filter(_MEMBER.fullmatch, archive.namelist()):
                with archive.open(name) as member, creating_private(folder / name) as file:
                    shutil.copyfileobj(member, file)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError):
        raise GatepostError(
            f"{source} is not a whole backup. Give a file that `gatepost store backup` wrote."
        ) from None
