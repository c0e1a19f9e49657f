"""Writing the audit log. If records cannot be written, calls are refused."""

import hashlib
import secrets
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import Connection, insert, select, text

from gatepost.audit.chain import ORIGIN, Chains, Link
from gatepost.audit.repeats import Repeats
from gatepost.core.events import Event
from gatepost.core.faults import logger
from gatepost.core.json_text import clip, dumps
from gatepost.core.outcomes import Unavailable
from gatepost.store import Store, tables
from gatepost.store.database import Statement, cause_of
from gatepost.store.writer import PATIENCE_S

MAX_ARGUMENT_BYTES = 4096
MAX_HELD_RECORDS = 10_000  # kept in memory while the store cannot be written

Record = dict[str, Any]
_LANDED = "landed"  # in place of the MAC of a held record that is found in the database
_INSERT = insert(tables.audit)
_ADVANCE = Statement(
    text(
        "INSERT INTO audit_chains (chain, start, head) VALUES (:chain, :start, :head) "
        "ON CONFLICT (chain) DO UPDATE SET head = excluded.head"
    )
)


class _Batch:
    """Records that go into one transaction."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.awaited: set[int] = set()  # indexes of records whose calls are refused on failure
        self.urgent = False
        self.written: Future[None] = Future()
        self.written.set_running_or_notify_cancel()  # shared, so no one waiter may cancel it


class AuditLog:
    """Safe to use from any thread or event loop. One batch at a time is with the writer."""

    def __init__(self, store: Store) -> None:
        self._writer = store.writer
        self._chains = Chains(store)
        self._chain = secrets.token_hex(8)
        self._head = ORIGIN
        self._start = self._chains.signed(self._chain, "start", ORIGIN)
        self._repeats = Repeats(self._add)
        self._lock = threading.RLock()
        self._open = _Batch()
        self._sent: _Batch | None = None
        self._submitted = False
        self._failing = False

    async def commit(self, event: Event) -> None:
        await self._writer.wait(self._add_awaited(event))

    async def require_working(self) -> None:
        if self._failing or len(self._open.records) >= MAX_HELD_RECORDS:
            await self._writer.wait(self._flush())

    def note(self, event: Event) -> None:
        self._add(event, 1)

    def tally(self, event: Event) -> None:
        self._repeats.add(event)

    def close(self) -> None:
        self._repeats.end_window()
        with suppress(Unavailable, TimeoutError):
            self._flush().result(PATIENCE_S)

    def _add(self, event: Event, count: int) -> None:
        record = _record(event, count)
        with self._lock:
            if not (self._failing and len(self._open.records) >= MAX_HELD_RECORDS):
                self._open.records.append(record)
            self._submit()

    def _add_awaited(self, event: Event) -> Future[None]:
        record = _record(event, 1)
        with self._lock:
            self._open.awaited.add(len(self._open.records))
            self._open.records.append(record)
            return self._flush()

    def _flush(self) -> Future[None]:
        with self._lock:
            batch = self._open
            if not batch.urgent:
                batch.urgent = True
                self._writer.hurry()
            self._submit()
            return batch.written

    def _submit(self) -> None:
        if not self._submitted:
            self._submitted = True
            job = self._writer.submit(self._write, urgent=self._open.urgent, alone=False)
            job.add_done_callback(self._done)

    def _take(self) -> _Batch:
        with self._lock:
            if self._sent is None:
                self._sent, self._open = self._open, _Batch()
            return self._sent

    def _write(self, connection: Connection) -> Link:
        batch = self._take()
        if self._failing:
            self._catch_up(connection, batch)
        return self._insert(connection, [r for r in batch.records if r["mac"] != _LANDED])

    def _catch_up(self, connection: Connection, batch: _Batch) -> None:
        """A commit may have landed though its connection broke. Go on from where the chain is."""
        head = connection.scalar(select(tables.audit_chains.c.head).filter_by(chain=self._chain))
        stored = self._chains.checked(self._chain, "head", head)
        if stored is None or stored.position <= self._head.position:
            return
        since = select(tables.audit.c.mac).filter_by(chain=self._chain)
        landed = {*connection.scalars(since.where(tables.audit.c.position > self._head.position))}
        self._head = stored
        for record in batch.records:
            if record["mac"] in landed:
                record["mac"] = _LANDED

    def _insert(self, connection: Connection, records: list[Record]) -> Link:
        head = self._head
        if not records:
            return head
        if head is ORIGIN:
            self._chains.begin_file(self._chain)
        for record in records:
            record["chain"], record["position"] = self._chain, head.position + 1
            record["mac"] = self._chains.mac(head, record)
            head = Link(record["position"], record["mac"])
        connection.execute(_INSERT, records)
        signed = self._chains.signed(self._chain, "head", head)
        _ADVANCE.run(connection, {"chain": self._chain, "start": self._start, "head": signed})
        return head

    def _done(self, outcome: Future[Link]) -> None:
        batch = self._take()
        error = outcome.exception()
        if error is None:
            self._head = outcome.result()
            self._save_head()
        elif not isinstance(error, Unavailable):
            logger.error("Cannot write the audit log: %s", cause_of(error))
        with self._lock:
            self._sent, self._submitted, self._failing = None, False, error is not None
            if error is not None:
                # Records of what did happen wait for the next try. Refused calls never started.
                held = [r for index, r in enumerate(batch.records) if index not in batch.awaited]
                self._open.records[:0] = held
                self._open.awaited = {index + len(held) for index in self._open.awaited}
            if self._open.urgent or (self._open.records and error is None):
                self._submit()
        if error is None:
            batch.written.set_result(None)
        else:
            batch.written.set_exception(
                Unavailable("The audit log cannot be written, so calls are refused. Try later.")
            )

    def _save_head(self) -> None:
        try:
            if self._head is not ORIGIN:
                self._chains.advance_file(self._chain, self._head)
        except OSError as error:
            logger.error("Cannot save the audit chain's head: %s", error)


@contextmanager
def recorded(store: Store, event: Event) -> Iterator[Connection]:
    """A transaction for an operator's command: the change and its record land together."""
    log = AuditLog(store)
    with store.database.transaction() as connection:
        yield connection
        log._head = log._insert(connection, [_record(event, 1)])
    log._save_head()


def _record(event: Event, count: int) -> Record:
    return {
        "time": tables.now(),
        "outcome": event.outcome,
        "caller": storable(event.caller.name),
        "issuer": storable(event.caller.issuer) if event.caller.name else "",
        "address": storable(event.caller.address),
        "via": event.via,
        "action": event.action,
        "reason": storable(event.reason),
        "arguments": None if event.arguments is None else _abridged(event.arguments),
        "reference": event.reference,
        "count": count,
        "mac": "",
    }


def storable(text: str) -> str:
    # One record that the database refuses would hold up every record behind it.
    if text.isprintable() and len(text) <= 500:
        return text
    return clip(text, 500).encode(errors="backslashreplace").decode().replace("\0", "\\0")


def _abridged(arguments: Mapping[str, Any]) -> str:
    text = dumps(arguments)
    if len(text) > MAX_ARGUMENT_BYTES:
        # Short values stay, so that padding one argument cannot hide the others.
        text = dumps({name: _digest_if_long(value) for name, value in arguments.items()})
    return text.decode()


def _digest_if_long(value: Any) -> Any:
    text = dumps(value)
    if len(text) <= MAX_ARGUMENT_BYTES // 8:
        return value
    return {"abridged": {"bytes": len(text), "sha256": hashlib.sha256(text).hexdigest()}}
