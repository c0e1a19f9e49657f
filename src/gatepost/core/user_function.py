"""Calling a function that the user wrote, sync or async, without blocking the event loop."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

THREADS_PER_FUNCTION = 40
# A task may hold its thread for an hour, so no one caller's share of tasks may take them all.
THREADS_FOR_TASKS = 1000


class UserFunction:
    def __init__(self, function: Callable[..., Any], threads: int = THREADS_PER_FUNCTION) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        # Each function has threads of its own, so a slow one cannot starve the others.
        self._threads = anyio.CapacityLimiter(threads)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        if self.is_async:
            running: Awaitable[Any] = self.function(*args, **kwargs)
            return running
        return self._in_thread(partial(self.function, *args, **kwargs))

    async def _in_thread(self, bound: Callable[[], Any]) -> Any:
        result = await anyio.to_thread.run_sync(bound, limiter=self._threads)
        # A lambda or a plain decorator may hide an async function.
        return await result if inspect.isawaitable(result) else result
