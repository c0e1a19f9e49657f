"""Definitions as they were first seen or last accepted, and changes that wait for the operator.

One sealed record for each upstream's name, which all replicas share.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from pydantic import BaseModel

from gatepost import Storage, Transaction
from gatepost.core.errors import GatepostError
from gatepost.guard.signature import Definition

STORAGE = "gatepost-guard"

Listing = dict[str, dict[str, Definition]]  # by "tools", "resources" or "prompts", then by name
Place = tuple[str, str]  # that kind, and a name


class Pins(BaseModel):
    pinned: Listing = {}
    pending: Listing = {}


class Change(NamedTuple):
    upstream: str
    kind: str
    name: str
    old: Definition | None
    new: Definition


async def read(storage: Storage, upstream: str) -> Pins:
    return _parsed(await storage.get(upstream))


async def sight(
    storage: Storage, upstream: str, listed: Listing, opened: Collection[Place]
) -> Pins:
    """Pin a list that is seen for the first time, and note what differs in any other."""

    def note(transaction: Transaction) -> Pins:
        pins = _parsed(before := transaction.get(upstream))
        pins.pinned = listed | pins.pinned
        for kind, name in opened:
            pending, seen = pins.pending.setdefault(kind, {}), listed[kind].get(name)
            pending.pop(name, None)
            if seen is not None and seen != pins.pinned[kind].get(name):
                pending[name] = seen
        if (after := pins.model_dump_json().encode()) != before:
            transaction.put(upstream, after)
        return pins

    return await storage.change(note)


def changes(transaction: Transaction) -> Iterator[Change]:
    for upstream in transaction.keys(""):
        pins = _parsed(transaction.get(upstream))
        for kind, pending in pins.pending.items():
            for name, new in pending.items():
                yield Change(upstream, kind, name, pins.pinned[kind].get(name), new)


def accept(transaction: Transaction, change: Change) -> None:
    """Exactly the definition that the operator was shown."""
    pins = _parsed(transaction.get(change.upstream))
    if pins.pending[change.kind].pop(change.name, None) != change.new:
        raise GatepostError(f"{change.name!r} has changed again. Nothing was accepted; look anew.")
    pins.pinned[change.kind][change.name] = change.new
    transaction.put(change.upstream, pins.model_dump_json().encode())


def _parsed(record: bytes | None) -> Pins:
    return Pins() if record is None else Pins.model_validate_json(record)
