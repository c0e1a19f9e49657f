"""One read of a row for all the requests that want it at the same moment."""

import asyncio
from itertools import count
from typing import Any

from gatepost.store.database import Database, Statement

MAX_REMEMBERED = 256


class SharedReads:
    """No cache: whoever asks gets rows that were read after they asked, as they would alone."""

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
            if len(self._latest) >= MAX_REMEMBERED:
                self._latest.clear()
            self._latest[row_id] = began, rows
        return rows
