"""An application's own records, sealed in the service's store."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sqlalchemy import Connection, bindparam, delete, select, text

from gatepost.core.errors import DefinitionError, GatepostError
from gatepost.core.faults import logger
from gatepost.core.outcomes import Unavailable
from gatepost.store.database import Statement
from gatepost.store.envelope import Unopenable, seal, unseal
from gatepost.store.shared_reads import SharedReads
from gatepost.store.store import Store
from gatepost.store.tables import records

T = TypeVar("T")

_IS_KEY = records.c.key == bindparam("id")
_HAS_PREFIX = (records.c.key >= bindparam("low")) & (records.c.key < bindparam("high"))
_VALUE = select(records.c.envelope).where(_IS_KEY)
_KEYS = select(records.c.key).where(_HAS_PREFIX).order_by(records.c.key)
_QUICK_VALUE, _QUICK_KEYS = Statement(_VALUE), Statement(_KEYS)
_PUT = Statement(
    text(
        "INSERT INTO records (key, envelope) VALUES (:key, :envelope) "
        "ON CONFLICT (key) DO UPDATE SET envelope = excluded.envelope"
    )
)


class Shelf:
    """One storage's part of one open store."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.root = f"{name}/"
        self.key = store.key("records")
        self.rows = SharedReads(store.database, _QUICK_VALUE)

    def span(self, prefix: str) -> dict[str, str]:
        return {"low": self.root + prefix, "high": f"{self.root}{prefix}\U0010ffff"}

    def open(self, key: str, envelope: Any) -> bytes:
        try:
            return unseal(self.key, self.root + key, envelope)
        except Unopenable as cause:
            message = f"The stored record {self.root + key!r} is damaged: {cause}."
            logger.error("%s", message)
            raise Unavailable(f"{message} Restore a backup, or remove it.") from None


class Transaction:
    """Reads and writes that land together or not at all."""

    def __init__(self, shelf: Shelf, connection: Connection) -> None:
        self._shelf = shelf
        self._connection = connection

    def get(self, key: str) -> bytes | None:
        if not key.isprintable():
            return None
        row = self._connection.execute(_VALUE, {"id": self._shelf.root + key}).first()
        return None if row is None else self._shelf.open(key, row[0])

    def keys(self, prefix: str = "") -> list[str]:
        span = self._shelf.span(prefix)
        found = self._connection.scalars(_KEYS, span) if prefix.isprintable() else ()
        return [key.removeprefix(self._shelf.root) for key in found]

    def put(self, key: str, value: bytes) -> None:
        if not key.isprintable():
            raise ValueError("A storage key must be printable text.")
        place = self._shelf.root + key
        envelope = seal(self._shelf.key, place, value)
        _PUT.run(self._connection, {"key": place, "envelope": envelope})

    def delete(self, key: str) -> bool:
        """Whether there was such a record. A damaged one can be deleted too."""
        place = {"id": self._shelf.root + key}
        statement = delete(records).where(_IS_KEY)
        return key.isprintable() and bool(self._connection.execute(statement, place).rowcount)


class Storage:
    """Bytes under text keys, encrypted and bound to their key. Keys themselves are not secret.

    It works while the service that was given it is running. Reading a record that was edited or
    moved refuses the call with 503.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_-]+", name):
            raise DefinitionError('Name a storage in lower case, as in Storage("orders").')
        self._name = name
        self._shelves: list[Shelf] = []

    async def get(self, key: str) -> bytes | None:
        shelf = self._shelf
        rows = await shelf.rows.of(shelf.root + key)
        return shelf.open(key, rows[0]["envelope"]) if rows else None

    async def keys(self, prefix: str = "") -> list[str]:
        """The keys that start with `prefix`, in order."""
        shelf = self._shelf
        rows = await shelf.store.database.all(_QUICK_KEYS, **shelf.span(prefix))
        return [row["key"].removeprefix(shelf.root) for row in rows]

    async def change(self, function: Callable[[Transaction], T]) -> T:
        """Run `function` with no other change in between, and return once its work is on disk.

        If it raises, nothing is written. It runs in another thread and may be run again, so it
        must be quick and touch nothing but its transaction.
        """
        shelf = self._shelf
        return await shelf.store.writer.write(lambda db: function(Transaction(shelf, db)))

    @contextmanager
    def _attached(self, store: Store) -> Iterator[None]:
        self._shelves.append(shelf := Shelf(store, self._name))
        try:
            yield
        finally:
            self._shelves.remove(shelf)

    @property
    def _shelf(self) -> Shelf:
        if len(self._shelves) != 1:
            raise GatepostError(
                f"Storage {self._name!r} needs one running service, and has {len(self._shelves)}. "
                "Pass it as Service(storage=...), and run that service once at a time."
            )
        return self._shelves[0]


def damaged_records(store: Store) -> list[str]:
    key, damaged = store.key("records"), []
    with store.database.snapshot() as connection:
        for place, envelope in connection.execute(select(records)):
            try:
                unseal(key, str(place), envelope)
            except Unopenable:
                damaged.append(str(place))
    return damaged
