"""One read of a row for all the requests that want it at the same moment."""

import asyncio
from itertools import count
from typing import Any

from gatepost.store.database import Database, Statement


class SharedReads:
    """No cache: whoever asks gets rows that were read after they asked, as they would alone.

    The statement takes the parameter `id`.
    """

    def __init__(self, database: Database, statement: Statement) -> None:
        self._database = database
        self._statement = statement
        self._moments = count()
        self._latest: dict[str, tuple[int, list[Any]]] = {}  # each with when its read began

    async def of(self, row_id: str) -> list[Any]:
        asked = next(self._moments)
        await asyncio.sleep(0)  # so that every request that is ready has asked
        began, rows = self._latest.get(row_id, (-1, []))
        if began < asked:
            began = next(self._moments)
            rows = await self._database.all(self._statement, id=row_id)
            self._latest[row_id] = began, rows
            asyncio.get_running_loop().call_soon(self._latest.pop, row_id, None)
        return rows
