"""Finding the tasks that wait for approval. All that matters of one is in its sealed task."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, and_, bindparam, delete, func, insert, select, update

from gatepost.core.clock import now
from gatepost.core.outcomes import Limited
from gatepost.store import Store
from gatepost.store.database import Statement
from gatepost.store.tables import approvals, tasks
from gatepost.tasks.task import Key, Task, TaskNotWaiting

_OURS = approvals.c.service == bindparam("service")
_WAITS = and_(
    _OURS,
    tasks.c.service == approvals.c.service,
    tasks.c.owner == approvals.c.owner,
    tasks.c.id == approvals.c.task_id,
    tasks.c.state == "auth-required",
)
_BY_ID = Statement(select(approvals).where(_OURS, approvals.c.id == bindparam("id")))
_BY_REPEAT = Statement(select(approvals).where(approvals.c.repeat_key == bindparam("key")))
_WAITING = select(approvals).where(_WAITS).order_by(approvals.c.expires_at)
_ALL = Statement(_WAITING)
_EXPIRED = Statement(_WAITING.where(approvals.c.expires_at <= bindparam("now")))
_UNANNOUNCED = Statement(_WAITING.where(approvals.c.announce_at <= bindparam("now")).limit(20))
_COUNT = select(func.count()).where(_WAITS, approvals.c.owner == bindparam("owner"))


class Row(NamedTuple):
    id: str
    task: Key
    announce_at: int | None
    failures: int


class ApprovalRows:
    def __init__(self, store: Store, service: str) -> None:
        self._store = store
        self._service = service

    async def by_id(self, approval_id: str) -> Row | None:
        return next(iter(await self._rows(_BY_ID, id=approval_id)), None)

    async def by_repeat(self, key: str) -> Row | None:
        return next(iter(await self._rows(_BY_REPEAT, key=key)), None)

    async def waiting(self) -> list[Row]:
        return await self._rows(_ALL)

    async def expired(self) -> list[Row]:
        return await self._rows(_EXPIRED)

    async def unannounced(self) -> list[Row]:
        return await self._rows(_UNANNOUNCED)

    def add(self, connection: Connection, task: Task, row: dict[str, Any], limit: int) -> None:
        """In the transaction that stores `task`."""
        named = {"service": self._service, "owner": task.owner}
        taken = (_OURS & (approvals.c.id == row["id"])) | (
            approvals.c.repeat_key == (row["repeat_key"] or "")
        )
        if connection.execute(select(approvals.c.id).where(taken), named).first():
            raise TaskNotWaiting("Another request was quicker. Send it again.")
        # An earlier approval of a task with this id must not lead to the new one.
        connection.execute(update(approvals).filter_by(**named, task_id=task.id).values(task_id=""))
        if connection.scalars(_COUNT, named).one() >= limit:
            raise Limited(f"Over the limit of {limit} calls that wait for approval", 60)
        connection.execute(insert(approvals).values(**named, **row, task_id=task.id, failures=0))

    async def change(self, row: Row, **values: Any) -> bool:
        """Unless its announcement has been moved since it was read."""
        found = {"service": self._service, "id": row.id}
        if "announce_at" in values:
            found["announce_at"] = row.announce_at  # type: ignore[assignment]
        statement = update(approvals).filter_by(**found).values(values)
        return bool(await self._store.writer.write(lambda db: db.execute(statement).rowcount))

    async def sweep(self, before: int) -> None:
        statement = (
            delete(approvals)
            .filter_by(service=self._service)
            .where(approvals.c.expires_at < before)
        )
        await self._store.writer.write(lambda db: db.execute(statement).rowcount)

    async def _rows(self, lookup: Statement, **given: object) -> list[Row]:
        rows = await self._store.database.all(lookup, service=self._service, now=now(), **given)
        return [
            Row(r["id"], (r["owner"], r["task_id"]), r["announce_at"], r["failures"]) for r in rows
        ]
