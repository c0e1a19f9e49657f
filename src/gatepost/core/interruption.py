"""Breaking off one stretch of a task's work, and going on after it."""

import asyncio
from typing import Self


class Interruption:
    """Calling it ends the `with` block. That is cheaper than rescheduling `asyncio.timeout`."""

    __slots__ = ("_came", "_task")

    def __enter__(self) -> Self:
        self._task, self._came = asyncio.current_task(), False
        return self

    def __call__(self) -> None:
        if self._task is not None and not self._came:
            self._came = True
            self._task.cancel()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        is_ours_alone = task is not None and self._came and task.uncancel() == 0
        return is_ours_alone and kind is asyncio.CancelledError
