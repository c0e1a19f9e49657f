"""The master key, and the store's own key that it wraps.

The store's key is random and never changes; each use (audit, records) derives its own from it.
Changing the master key therefore means rewrapping one row. A key file holds the current key and,
each below a line that starts with "# retired", the earlier ones, which older backups need.
"""

import os
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from sqlalchemy import Connection, Row, insert, select, update

from gatepost.core.errors import GatepostError
from gatepost.core.faults import logger
from gatepost.settings import Settings
from gatepost.store import tables
from gatepost.store.files import create_private, replace_private

MIN_LENGTH = 32
_NONCE_BYTES = 12
_RETIRED = re.compile(r"^# retired.*$", flags=re.M)


def derive(key: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=f"gatepost {purpose}".encode()).derive(key)


def create_store_key(connection: Connection, settings: Settings) -> bytes:
    store_id, key = secrets.token_hex(8), os.urandom(32)
    if settings.key is None:
        _create_if_missing(_key_file(settings, store_id))
    wrapped = _wrap(key, store_id, settings)
    connection.execute(insert(tables.store_key).values(store_id=store_id, wrapped=wrapped))
    return key


def unwrap_store_key(connection: Connection, settings: Settings, place: str) -> bytes:
    row = connection.execute(select(tables.store_key)).first()
    if row is None:
        raise GatepostError(f"The store in {place} has lost its key. Restore a backup.")
    ciphers, source = _masters(settings, row.store_id)
    if key := _unwrapped(row, ciphers):
        return key
    raise GatepostError(
        f"The master key in {source} does not open the store in {place}. Give the key "
        "that the store was made with or last rotated to, in GATEPOST_KEY_FILE or GATEPOST_KEY. "
        "Nothing was changed."
    )


def require_usable(settings: Settings) -> None:
    """For a key that the settings name."""
    _masters(settings, "")


def rotate(connection: Connection, settings: Settings, place: str, new_file: Path | None) -> Path:
    """Wrap the store's key under a new master key, and return the file that holds it.

    That file is on disk before the transaction ends, and the old key is not erased, so the store
    opens wherever the process is killed.
    """
    key = unwrap_store_key(connection, settings, place)
    row = connection.execute(select(tables.store_key)).one()
    store_id = row.store_id
    if new_file is not None:
        _create_if_missing(path := new_file)
    elif settings.key is None:
        _put_new_key_first(path := _key_file(settings, store_id), settings)
    else:
        raise GatepostError(
            "The master key is in GATEPOST_KEY, which this command cannot change. Name a file for "
            "the new key with --new-key-file, then put its content in GATEPOST_KEY."
        )
    renewed = settings.model_copy(update={"key": None, "key_file": path})
    if _unwrapped(row, _masters(renewed, store_id)[0][:1]):
        raise GatepostError(f"{path} holds the current master key. Name a new file, or none.")
    wrapped = _wrap(key, store_id, renewed)
    connection.execute(update(tables.store_key).values(wrapped=wrapped))
    return path


def _unwrapped(row: Row[*tuple[Any, ...]], ciphers: list[AESGCM]) -> bytes | None:
    for cipher in ciphers:
        with suppress(InvalidTag, ValueError, TypeError):
            nonce, sealed = row.wrapped[:_NONCE_BYTES], row.wrapped[_NONCE_BYTES:]
            return cipher.decrypt(nonce, sealed, row.store_id.encode())
    return None


def _wrap(key: bytes, store_id: str, settings: Settings) -> bytes:
    (current, *_), _ = _masters(settings, store_id)
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + current.encrypt(nonce, key, store_id.encode())


def _masters(settings: Settings, store_id: str) -> tuple[list[AESGCM], str]:
    if settings.key is not None:
        text, source = settings.key.get_secret_value(), "GATEPOST_KEY (or the setting `key`)"
    else:
        path = _key_file(settings, store_id)
        text, source = _read(path, settings), str(path)
    keys = [key.strip() for key in _RETIRED.split(text)]
    if len(keys[0]) < MIN_LENGTH:
        raise GatepostError(
            f"The master key in {source} is shorter than {MIN_LENGTH} characters. Use a random "
            "one, such as the output of `openssl rand -base64 32`."
        )
    return [AESGCM(derive(os.fsencode(key), "master key")) for key in keys], source


def _create_if_missing(path: Path) -> None:
    try:
        if not path.exists():
            create_private(path, f"{secrets.token_urlsafe(32)}\n".encode())
    except OSError as error:
        raise GatepostError(
            f"Cannot create the master key file {path}: {error.strerror}. Set "
            "GATEPOST_KEY_FILE to a place that can be written, or set GATEPOST_KEY."
        ) from None


def _put_new_key_first(path: Path, settings: Settings) -> None:
    retired = f"# retired {datetime.now(UTC):%Y-%m-%d %H:%M} UTC\n{_read(path, settings)}"
    try:
        replace_private(path, f"{secrets.token_urlsafe(32)}\n{retired}".encode())
    except OSError as error:
        raise GatepostError(
            f"Cannot rewrite the master key file {path}: {error.strerror}. Name a file for the "
            "new key with --new-key-file. Nothing was changed."
        ) from None


def _read(path: Path, settings: Settings) -> str:
    if path.is_relative_to(settings.data):
        logger.warning("The master key is inside the data folder, so a copy of that exposes both.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GatepostError(f"The master key file {path} is not text. Save it as UTF-8.") from None
    except OSError as error:
        raise GatepostError(
            f"Cannot read the master key file {path}: {error.strerror}. The store opens only "
            "with its own key. Point GATEPOST_KEY_FILE at that file, or put the key in "
            "GATEPOST_KEY."
        ) from None


def _key_file(settings: Settings, store_id: str) -> Path:
    folder = platformdirs.user_config_path("gatepost", appauthor=False)
    return settings.key_file or folder / "keys" / f"{store_id}.key"
