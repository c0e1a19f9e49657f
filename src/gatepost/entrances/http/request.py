"""A request, and reading its body within the limits."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from gatepost.core import json_text
from gatepost.core.outcomes import Refusal
from gatepost.identity.throttle import Peer

BODY_TIMEOUT_S = 30
NOTICE_LEAVING_S = 0.05  # quicker calls are spared the cost of listening for a hang-up

T = TypeVar("T")


class BadRequest(Refusal):
    """The request is refused as HTTP, before any protocol has read it."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Request:
    __slots__ = (
        "_content",
        "_leaving",
        "_max_body_bytes",
        "_receive",
        "headers",
        "parameters",
        "peer",
        "route",
        "scope",
    )

    def __init__(self, scope: Scope, receive: Receive, max_body_bytes: int) -> None:
        self.scope = scope
        self.route = ""  # the pattern of its path, once that is found
        self.peer = Peer(*(scope.get("client") or ("", 0)))
        self.parameters: dict[str, str] = {}
        self._receive = receive
        self._content: bytes | None = None
        self._leaving: asyncio.Future[dict[str, Any]] | None = None
        self._max_body_bytes = max_body_bytes
        # Repeats are joined (RFC 9110 section 5.3), so no reader can pick a different one.
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").strip()
            self.headers[name] = f"{self.headers[name]}, {value}" if name in self.headers else value

    def query(self, name: str) -> str | None:
        if not self.scope["query_string"]:
            return None
        return ", ".join(value for key, value in self.query_pairs() if key == name) or None

    def query_pairs(self) -> list[tuple[str, str]]:
        try:
            query = self.scope["query_string"].decode()
            return parse_qsl(query, keep_blank_values=True, errors="strict")
        except UnicodeDecodeError:
            raise BadRequest(400, "bad_query", "The query is not UTF-8.") from None

    async def json(self, *, optional: bool = False) -> Any:
        """The parsed body. With `optional`, no body at all reads as an empty object."""
        body = await self.body()
        if optional and not body:
            return {}
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type not in ("application/json", "application/a2a+json"):
            raise BadRequest(415, "not_json", "Send the header Content-Type: application/json.")
        try:
            return json_text.loads(body)
        except json_text.JsonError as error:
            raise BadRequest(400, "bad_json", str(error)) from None

    async def body(self) -> bytes:
        if self._content is None:
            self._content = await self._read()
        return self._content

    @contextmanager
    def on_leaving(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call back if the client hangs up. The body must have been read."""
        listening: list[asyncio.Task[None]] = []

        async def listen() -> None:
            await self.left()
            callback()

        def begin() -> None:
            listening.append(asyncio.create_task(listen()))

        timer = asyncio.get_running_loop().call_later(NOTICE_LEAVING_S, begin)
        try:
            yield
        finally:
            timer.cancel()
            for task in listening:
                task.cancel()

    async def unless_left(self, waiting: Awaitable[T]) -> T:
        """Stop waiting if the client hangs up, so that nothing is handed to nobody."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as scope:
                with self.on_leaving(partial(scope.reschedule, 0)):
                    return await waiting
        raise BadRequest(400, "incomplete", "The client has left.")

    async def left(self) -> dict[str, Any]:
        """Return once the client has hung up. A server may say so only once, to one listener."""
        if self._leaving is None:
            self._leaving = asyncio.ensure_future(self._hang_up())
        return await asyncio.shield(self._leaving)

    async def _hang_up(self) -> dict[str, Any]:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        return {"type": "http.disconnect"}

    def stop_listening(self) -> None:
        if self._leaving is not None:
            self._leaving.cancel()

    def accepts_streams(self) -> bool:
        return "text/event-stream" in self.headers.get("accept", "")

    async def _read(self) -> bytes:
        declared = self.headers.get("content-length", "")
        if declared.isdecimal() and (len(declared) > 18 or int(declared) > self._max_body_bytes):
            raise self._too_large()
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                while True:
                    message = await self._receive()
                    if message["type"] != "http.request":
                        raise BadRequest(400, "incomplete", "The body ended early.")
                    body += message.get("body", b"")
                    if len(body) > self._max_body_bytes:
                        raise self._too_large()
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise BadRequest(
                408, "too_slow", f"The body took longer than the limit of {BODY_TIMEOUT_S} seconds."
            ) from None

    def _too_large(self) -> BadRequest:
        limit = self._max_body_bytes
        return BadRequest(413, "too_large", f"The body is larger than the limit of {limit} bytes.")
