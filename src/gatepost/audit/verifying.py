"""Checking that the audit log is whole."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import select

from gatepost.audit.chain import ORIGIN, Chains, End, Link
from gatepost.core.errors import GatepostError
from gatepost.store import Store
from gatepost.store.tables import audit, audit_chains

_RECORDS = select(audit).order_by(audit.c.id).execution_options(yield_per=1000)


def verify(store: Store) -> int:
    """Return the number of records, or raise an error that names the first bad one."""
    chains, count = Chains(store), 0
    # Files first: a running server may add records, but a file never gets ahead of them.
    filed = {chain: chains.filed_head(chain) for chain in chains.filed()}
    last_ids: dict[str, int] = {}
    with store.database.snapshot() as connection, connection.execute(_RECORDS) as records:
        ends = connection.execute(select(audit_chains)).mappings().all()
        heads = {row["chain"]: end_of(chains, row, "head") for row in ends}
        reached = {row["chain"]: end_of(chains, row, "start") for row in ends}
        for row in records.mappings():
            chain = str(row["chain"])
            if fault := chains.fault_in(row, reached.get(chain, ORIGIN)):
                raise bad_record(row, fault)
            if chain not in heads:
                raise bad_record(row, "its chain's row in audit_chains is gone")
            # A replica's files are on its own machine.
            if chain not in filed and not store.database.remote:
                filed[chain] = chains.filed_head(chain)
            if filed.get(chain, ORIGIN) is None:
                path = chains.path(chain)
                raise bad_record(row, f"the head of its chain, {path}, is gone or changed")
            reached[chain], last_ids[chain] = Link(row["position"], row["mac"]), row["id"]
            count += 1

    for chain, head in [*filed.items(), *heads.items()]:
        if head is None:
            raise _broken(f"The chain head {chains.path(chain)} is not this store's")
        if (missing := head.position - reached.get(chain, ORIGIN).position) > 0:
            place = f"after record {last_ids[chain]}" if chain in last_ids else "from the start"
            raise _broken(f"Chain {chain} is cut off: {missing} record(s) are missing {place}")
    return count


def end_of(chains: Chains, row: Mapping[Any, Any], end: End) -> Link:
    if (link := chains.checked(row["chain"], end, row[end])) is None:
        raise _broken(f"The {end} of chain {row['chain']} was changed in audit_chains")
    return link


def bad_record(row: Mapping[Any, Any], cause: str) -> GatepostError:
    return _broken(f"Audit record {row['id']} is bad: {cause}")


def _broken(finding: str) -> GatepostError:
    return GatepostError(f"{finding}. Keep a copy of the store and compare it with a backup.")
