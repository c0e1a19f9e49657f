"""The Streamable HTTP transport. A session is optional, and its id a signed token."""

import asyncio
import secrets
import time
from functools import lru_cache
from itertools import compress
from typing import Any

from starlette.responses import Response

from gatepost.core.caller import Caller, owner_of
from gatepost.entrances import jsonrpc
from gatepost.entrances.http.problems import problem
from gatepost.entrances.http.request import Request
from gatepost.entrances.http.streams import Stream, Streams
from gatepost.entrances.mcp import asking, revisions
from gatepost.entrances.mcp.line import VIA, Later, Line
from gatepost.entrances.mcp.messages import Messages, error_for, session_not_found

SESSION_S = 30 * 24 * 3600
SILENCE_S = 5  # after which a call's reply becomes a stream, whose pings keep proxies waiting


class StreamableHttp:
    via = VIA

    def __init__(self, messages: Messages, streams: Streams) -> None:
        self.door = messages.door
        self._messages = messages
        self._streams = streams
        self._peers = messages.methods.peers
        self._claims_in = lru_cache(maxsize=1024)(self._read_claims)
        self._finishing: set[asyncio.Task[bytes | None]] = set()

    async def answer(self, request: Request, caller: Caller, body: Any) -> Response:
        opening = isinstance(body, dict) and body.get("method") == "initialize"
        line = (
            Line(request, caller, revisions.ASSUMED, request.headers)
            if opening
            else self._line(request, caller)
        )
        reply = await self._messages.answer(line, body)
        if isinstance(reply, Later):
            return await self._in_time(line, body, reply)
        if reply is None:
            return self.door.reply(b"", 202)
        if opening:
            session = self._open_session(caller, jsonrpc.parse(body))
            return self.door.reply(reply, headers={"Mcp-Session-Id": session})
        return self.door.reply(reply)

    def refuse(self, request: Request, body: Any, error: Exception) -> Response:
        return self._messages.refusal(request, body, error)

    async def listen(self, request: Request) -> Response:
        """GET: a legacy session's stream of what the server says unasked."""
        try:
            line = self._line(request, await self.door.identify(request, VIA))
            if line.session is None or not line.streams:
                advice = "Send messages by POST. GET is for a session's event stream."
                return problem(self.door, 405, "wrong_method", advice, {"Allow": "POST"})
            await self._messages.methods.gate.admit(line.caller, VIA)
            self._streams.require_room(line.caller)
        except Exception as error:
            return self.refuse(request, None, error)
        stream = self._streams.open(line.caller, self.door.headers)
        changes = self._messages.methods.subscriptions
        return stream.fed_by(
            changes.relay(lambda: request, changes.gates, line.session.subscribed, stream.send, {})
        )

    async def _in_time(self, line: Line, body: Any, later: Later) -> Response:
        """JSON if the reply is all there is to send, and otherwise a stream."""
        if later.lasting:
            self._streams.require_room(line.caller)
        stream = (
            self._streams.open(line.caller, self.door.headers)
            if later.lasting
            else Stream(self.door.headers, self._streams.grace_s)
        )
        begun: asyncio.Future[None] = asyncio.Future()

        async def send(message: bytes) -> None:
            if line.streams or later.lasting:
                if not begun.done():
                    begun.set_result(None)
                await stream.send(message)

        async def end() -> None:
            try:
                reply = await (finishing if later.lasting else asyncio.shield(finishing))
            except Exception as error:
                reply = error_for(body, error)
            if reply:
                await stream.send(reply)

        # A task of its own: a legacy call goes on when its connection drops.
        self._finishing.add(finishing := asyncio.ensure_future(later.finish(send)))
        finishing.add_done_callback(self._finishing.discard)
        if not later.lasting:
            patience = SILENCE_S if line.streams else None
            either: list[asyncio.Future[Any]] = [finishing, begun]
            await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            if finishing.done() and not begun.done():
                reply = finishing.result()
                return self.door.reply(reply or b"", 200 if reply else 202)
        return stream.fed_by(end())

    def _line(self, request: Request, caller: Caller) -> Line:
        header = request.headers.get("mcp-protocol-version")
        token = request.headers.get("mcp-session-id")
        line = Line(
            request, caller, revisions.ASSUMED, request.headers, streams=request.accepts_streams()
        )
        if header is not None and header not in revisions.LEGACY:
            return line  # a modern request, which ignores sessions
        if token is None:
            line.revision = header or revisions.ASSUMED
            return line
        owner = owner_of(caller)
        line.revision, can, expires, nonce = self._claims_in(token, owner)
        if expires <= time.time():
            raise session_not_found()
        line.session = self._peers.session(owner, nonce)
        if line.streams:
            line.can = can
        return line

    def _read_claims(self, token: str, owner: str) -> tuple[str, frozenset[str], int, str]:
        # A stranger's session survives signing in, as a client does after its first 401.
        claims = self._peers.claims(token, owner) or self._peers.claims(token, "")
        if claims is None or claims[0] not in revisions.LEGACY:
            raise session_not_found()
        revision, flags, expires, nonce = claims
        can = frozenset(compress(asking.CAPABILITIES, map(int, flags)))
        return revision, can, int(expires), nonce

    def _open_session(self, caller: Caller, initialize: jsonrpc.Rpc) -> str:
        can = asking.declared_at(initialize)
        flags = "".join(str(int(name in can)) for name in asking.CAPABILITIES)
        expires = int(time.time()) + SESSION_S
        claims = f"{revisions.negotiate(initialize)}.{flags}.{expires}.{secrets.token_hex(16)}"
        return self._peers.signed(claims, owner_of(caller))
