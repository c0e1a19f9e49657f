"""Sending an exchange, for every client: once for sync code and once for async."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar, cast

import httpx2

from gatepost.client._tasks import Steps
from gatepost.client._wire import CallError, Exchange, unreachable

T = TypeVar("T")
Http = TypeVar("Http", httpx2.Client, httpx2.AsyncClient)


def drive(steps: Steps[T], send: Callable[[Exchange[Any]], Any]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                if isinstance(step, Exchange):
                    outcome = send(step)
                else:
                    outcome = (partial(time.sleep, step) if isinstance(step, float) else step)()
            except CallError as error:
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as end:
        return cast(T, end.value)


class SyncSender:
    _http: httpx2.Client

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, exchange: Exchange[T]) -> T:
        return exchange.finish(self._exchange(exchange.request(self._http)))

    def _drive(self, steps: Steps[T]) -> T:
        return drive(steps, self._send)

    def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return self._http.send(request)
        except httpx2.HTTPError as error:
            raise unreachable(request, error, is_call=request.method != "GET") from error


class AsyncSender:
    _http: httpx2.AsyncClient

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(self, exchange: Exchange[T]) -> T:
        return exchange.finish(await self._exchange(exchange.request(self._http)))

    async def _drive(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                try:
                    if isinstance(step, Exchange):
                        outcome = await self._send(step)
                    else:
                        outcome = asyncio.sleep(step) if isinstance(step, float) else step()
                        outcome = await outcome if inspect.isawaitable(outcome) else outcome
                except CallError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(outcome)
        except StopIteration as end:
            return cast(T, end.value)

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._http.send(request)
        except httpx2.HTTPError as error:
            raise unreachable(request, error, is_call=request.method != "GET") from error
