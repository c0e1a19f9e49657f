"""Following a task, whichever process changes it."""

import asyncio
from collections import deque
from typing import Self

from gatepost.core.outcomes import Unavailable
from gatepost.tasks.task import Key, Task

POLL_S = 0.25
MAX_BEHIND = 64  # a slower reader skips steps; each value holds all that still matters


class Watch:
    """Use it in a `with`. `task` is the last value that it gave."""

    def __init__(self, task: Task, watchers: "Watchers") -> None:
        self.task = task
        self._watchers = watchers
        self._ahead: deque[Task] = deque(maxlen=MAX_BEHIND)
        self._arrived = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def newest(self) -> Task:
        return self._ahead[-1] if self._ahead else self.task

    def offer(self, task: Task) -> None:
        if task.step > self.newest.step:
            self._ahead.append(task)
            self._arrived.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._arrived.set()

    async def next(self) -> Task:
        while not self._ahead:
            if self._failure:
                raise self._failure
            self._arrived.clear()
            await self._arrived.wait()
        self.task = self._ahead.popleft()
        return self.task

    def latest(self) -> Task:
        """Skip to the newest value that has arrived."""
        self.task = self._ahead.pop() if self._ahead else self.task
        self._ahead.clear()
        return self.task

    async def settled(self) -> Task:
        """The task once it has ended or needs its caller."""
        while not self.at_rest:
            await self.next()
        if self.task.outcome == Unavailable.code:
            raise Unavailable(self.task.note_text)
        return self.task

    @property
    def at_rest(self) -> bool:
        return self.task.finished or self.task.state in ("input-required", "auth-required")

    def close(self) -> None:
        self._watchers.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Watchers:
    def __init__(self) -> None:
        self._by_task: dict[Key, set[Watch]] = {}

    def watch(self, task: Task) -> Watch:
        watch = Watch(task, self)
        self._by_task.setdefault(task.key, set()).add(watch)
        return watch

    def remove(self, watch: Watch) -> None:
        others = self._by_task.get(watch.task.key, set())
        others.discard(watch)
        if not others:
            self._by_task.pop(watch.task.key, None)

    def any(self, task: Task) -> bool:
        return task.key in self._by_task

    def announce(self, task: Task) -> None:
        for watch in self._by_task.get(task.key, ()):
            watch.offer(task)

    def fail(self, key: Key, error: Exception) -> None:
        for watch in self._by_task.get(key, ()):
            watch.fail(error)

    def steps(self) -> dict[Key, int]:
        """For each task that somebody waits on, the earliest step that one of them has."""
        waiting = {
            key: [watch.newest.step for watch in watches if not watch.newest.finished]
            for key, watches in self._by_task.items()
        }
        return {key: min(steps) for key, steps in waiting.items() if steps}
