"""Removing old audit records, so that the rest still verify."""

from functools import partial

from sqlalchemy import Connection, delete, select, update

from gatepost.audit.chain import Chains, Link
from gatepost.audit.verifying import bad_record, end_of
from gatepost.core.caller import Caller
from gatepost.core.clock import to_iso
from gatepost.core.events import Audit, Event
from gatepost.store import Store
from gatepost.store.tables import audit, audit_chains

AT_ONCE = 1000  # so that calls do not wait long for the writer


async def prune(store: Store, log: Audit, before: int, via: str) -> int:
    """Remove each chain's records up to that time, and return how many.

    They are checked first, or pruning would wipe out the traces of an edit.
    """
    chains, removed = Chains(store), 0
    due = await store.writer.write(partial(_chains_with_records, before))
    if due:
        await log.commit(
            Event("done", Caller(), via, "audit prune", "", {"before": to_iso(before)})
        )
    for chain in due:
        while count := await store.writer.write(partial(_prune_some, chains, before, chain)):
            removed += count
    return removed


def _chains_with_records(before: int, connection: Connection) -> list[str]:
    oldest = select(audit.c.time).where(audit.c.chain == audit_chains.c.chain)
    oldest = oldest.order_by(audit.c.position).limit(1)
    return [
        *connection.scalars(select(audit_chains.c.chain).where(oldest.scalar_subquery() < before))
    ]


def _prune_some(chains: Chains, before: int, chain: str, connection: Connection) -> int:
    its_row, its_records = audit_chains.c.chain == chain, audit.c.chain == chain
    ends = connection.execute(select(audit_chains).where(its_row)).mappings().one()
    start = reached = end_of(chains, ends, "start")
    oldest = select(audit).where(its_records).order_by(audit.c.position).limit(AT_ONCE)
    for row in connection.execute(oldest).mappings().all():
        if fault := chains.fault_in(row, reached):
            raise bad_record(row, f"{fault}, so its chain is not pruned")
        if row["time"] >= before:
            break
        reached = Link(row["position"], row["mac"])
    connection.execute(delete(audit).where(its_records, audit.c.position <= reached.position))
    signed = chains.signed(chain, "start", reached)
    connection.execute(update(audit_chains).where(its_row).values(start=signed))
    return reached.position - start.position
