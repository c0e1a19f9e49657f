"""A request, and reading its body within the limits."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope

from gatepost.core import json_text
from gatepost.core.interruption import Interruption
from gatepost.core.outcomes import Limited, Refusal
from gatepost.entrances.http.intake import Intake, Leaving
from gatepost.identity.throttle import Peer

BODY_TIMEOUT_S = 30
SMALL_BYTES = 16 * 1024  # a body is let in this far whatever the others hold
ARRIVED = "gatepost.arrived"  # in the scope, once our own server has the whole request

_JSON = ("application/json", "application/a2a+json")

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
        "_intake",
        "_leaving",
        "_receive",
        "headers",
        "parameters",
        "peer",
        "route",
        "scope",
    )

    def __init__(self, scope: Scope, receive: Receive, intake: Intake) -> None:
        self.scope = scope
        self.route = ""  # the pattern of its path, once that is found
        self.peer = Peer(*(scope.get("client") or ("", 0)))
        self.parameters: dict[str, str] = {}
        self._receive = receive
        self._content: bytes | None = None
        self._leaving: asyncio.Future[dict[str, Any]] | None = None
        self._intake = intake
        # Repeats are joined (RFC 9110 section 5.3), so no reader can pick a different one.
        headers: dict[str, str] = {}
        self.headers = headers
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").strip()
            headers[name] = f"{headers[name]}, {value}" if name in headers else value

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
        sent_as = self.headers.get("content-type", "")
        if sent_as not in _JSON and sent_as.partition(";")[0].strip().lower() not in _JSON:
            raise BadRequest(415, "not_json", "Send the header Content-Type: application/json.")
        # Parsed whole, a long batch would take many times its size in memory.
        if len(body) > SMALL_BYTES and json_text.items_at_start(body) > self._intake.max_batch:
            message = f"A batch is over the limit of {self._intake.max_batch} messages."
            raise BadRequest(400, "too_many", message)
        try:
            return json_text.loads(body)
        except json_text.JsonError as error:
            raise BadRequest(400, "bad_json", str(error)) from None

    async def body(self) -> bytes:
        if self._content is None:
            declared = self.headers.get("content-length", "")
            if declared.isdecimal():
                self._require_within_limit(int(declared[:19]))
            # Most bodies come with their head, and need no timer.
            content = await (self._read() if ARRIVED in self.scope else self._read_in_time())
            if not content and "upgrade" in self.headers:
                self._require_no_body_announced(declared)
            self._content = content
        return self._content

    def on_leaving(self, callback: Callable[[], object]) -> Leaving:
        """Call back if the client hangs up. The body must have been read."""
        return Leaving(self._intake, self.left, callback)

    async def unless_left(self, waiting: Awaitable[T]) -> T:
        """Stop waiting if the client hangs up, so that nothing is handed to nobody."""
        with Interruption() as interrupt, self.on_leaving(interrupt):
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

    async def _read_in_time(self) -> bytes:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                return await self._read()
        except TimeoutError:
            raise BadRequest(
                408, "too_slow", f"The body took longer than the limit of {BODY_TIMEOUT_S} seconds."
            ) from None

    async def _read(self) -> bytes:
        intake, held = self._intake, bytearray()
        try:
            while (message := await self._receive())["type"] == "http.request":
                piece: bytes = message.get("body", b"")
                self._require_within_limit(size := len(held) + len(piece))
                if not message.get("more_body"):
                    return b"".join((held, piece))
                if size > SMALL_BYTES and intake.unfinished_bytes > intake.max_unfinished_bytes:
                    limit = intake.max_unfinished_bytes
                    raise Limited(
                        f"Over the server's limit of {limit} bytes in unfinished bodies", 5
                    )
                held += piece
                intake.unfinished_bytes += len(piece)
        finally:
            intake.unfinished_bytes -= len(held)
        raise BadRequest(400, "incomplete", "The body ended early.")

    def _require_no_body_announced(self, length: str) -> None:
        """Plain uvicorn drops such a request's body, and the action would run on its defaults."""
        if length.strip("0") or "transfer-encoding" in self.headers:
            message = "The server dropped the body. Send it as HTTP/1.1, with no Upgrade header."
            raise BadRequest(400, "incomplete", message)

    def _require_within_limit(self, size: int) -> None:
        if size > (limit := self._intake.max_body_bytes):
            message = f"The body is larger than the limit of {limit} bytes."
            raise BadRequest(413, "too_large", message)
