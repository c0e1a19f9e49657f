"""Group commit: one thread writes all that is waiting in one transaction, for one disk sync."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from gatepost.core.outcomes import Unavailable
from gatepost.store.database import Database

T = TypeVar("T")
Job = Callable[[Connection], T]

LINGER_S = 0.05  # how long work that nobody awaits may wait for company
MAX_ROUNDS = 4  # of the event loop, for which awaited work does so
PATIENCE_S = 15  # with a database server that neither answers nor hangs up


class _Waiting(NamedTuple):
    job: Job[Any]
    future: Future[Any]
    alone: bool


class Writer:
    """A job may be run again after a rollback, so it must change nothing but the database."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._wake = threading.Condition()
        self._jobs: list[_Waiting] = []
        self._urgent = False
        self._hurried_by: asyncio.AbstractEventLoop | None = None
        self._is_gathering = False
        self._closing = False
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="gatepost-writer", daemon=True)
        self._thread.start()

    async def write(self, job: Job[T]) -> T:
        """Run `job` and return once it is on disk."""
        return await self.wait(self.submit(job))

    async def wait(self, future: Future[T]) -> T:
        """For a job's future, or one that a job will settle."""
        loop = asyncio.get_running_loop()
        if self._hurried_by is not loop:
            self._hurried_by = loop
            loop.call_soon(self._hurry, loop, MAX_ROUNDS)
        self._is_gathering = True
        settled = loop.create_future()
        future.add_done_callback(partial(_pass_on, loop, settled))
        if self._database.remote:
            await asyncio.wait([settled], timeout=PATIENCE_S)
            if not settled.done():
                raise Unavailable("The database does not answer. Try again later.")
        await settled
        return future.result()

    def submit(self, job: Job[T], *, alone: bool = True) -> Future[T]:
        """It is written within `LINGER_S`. `alone` is as for `Database.transaction`."""
        future: Future[T] = Future()
        with self._wake:
            if self._stopped:
                future.set_exception(Unavailable("The server is stopping. Try again later."))
                return future
            self._jobs.append(_Waiting(job, future, alone))
            if len(self._jobs) == 1:
                self._wake.notify()
        return future

    def close(self) -> None:
        """Write what is waiting, then stop."""
        with self._wake:
            self._closing = True
            self._wake.notify()
        self._thread.join(PATIENCE_S)

    def _hurry(self, loop: asyncio.AbstractEventLoop, rounds: int) -> None:
        """Once a round of the loop has brought no new waiter, so that one sync serves them all.

        A writer that works beside a busy loop also costs a thread switch at each step.
        """
        if self._is_gathering and rounds:
            self._is_gathering = False
            loop.call_soon(self._hurry, loop, rounds - 1)
            return
        with self._wake:
            self._urgent, self._hurried_by = True, None
            self._wake.notify()

    def _work(self) -> None:
        while True:
            with self._wake:
                self._wake.wait_for(lambda: self._jobs or self._closing)
                self._wake.wait_for(lambda: self._urgent or self._closing, LINGER_S)
                jobs, self._jobs, self._urgent = self._jobs, [], False
                if not jobs:
                    self._stopped = True
                    return
            self._commit(jobs)

    def _commit(self, jobs: list[_Waiting]) -> None:
        try:
            with self._database.transaction(alone=any(job.alone for job in jobs)) as connection:
                results = [waiting.job(connection) for waiting in jobs]
        except Exception as error:
            # If the database itself has failed, no job would fare better alone.
            if len(jobs) > 1 and not isinstance(error.__cause__, SQLAlchemyError):
                for waiting in jobs:
                    self._commit([waiting])
            else:
                for waiting in jobs:
                    waiting.future.set_exception(error)
        else:
            for waiting, result in zip(jobs, results, strict=True):
                waiting.future.set_result(result)


def _pass_on(loop: asyncio.AbstractEventLoop, settled: asyncio.Future[None], _: object) -> None:
    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(_settle, settled)


def _settle(settled: asyncio.Future[None]) -> None:
    if not settled.done():  # a waiter that gives up does not withdraw the job
        settled.set_result(None)
