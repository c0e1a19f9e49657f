"""Telling a client that a resource or a list has changed, as far as it may know."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from gatepost.core.caller import Caller
from gatepost.core.changes import Changes
from gatepost.core.gate import Gate
from gatepost.core.outcomes import Denied, Invalid, Refusal, Unknown
from gatepost.entrances.http.door import Door
from gatepost.entrances.http.request import Request
from gatepost.entrances.jsonrpc import INVALID_PARAMS, RpcError, call_bytes
from gatepost.entrances.mcp.line import VIA, Call, Json, Send
from gatepost.entrances.mcp.peers import MAX_URIS, Peers
from gatepost.entrances.mcp.resources import Resources

RECHECK_S = 5  # roles and credentials change without an announcement
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


@dataclass
class Subscriptions:
    door: Door
    changes: Changes
    peers: Peers
    resources: Resources
    gates: Mapping[str, Gate]  # by the name of each list that is served

    async def subscribe(self, call: Call) -> Json:
        """The legacy way, in which a session remembers the URIs."""
        proposal, session = self.resources.proposal(call), call.line.session
        caller, uri = call.visit.caller, call.rpc.params["uri"]
        if session is None:
            raise RpcError(INVALID_PARAMS, "A subscription needs a session. Send initialize first.")
        if call.rpc.method == "resources/unsubscribe":
            await self.peers.change(caller, session, "unsubscribe", uri)
            return {}
        try:
            await self.resources.gate.clear(call.visit, proposal, again=True)
        except (Unknown, Denied, Invalid) as refusal:
            return self.resources.refused(refusal, call)
        if len(session.subscribed | {uri}) > MAX_URIS:
            raise RpcError(INVALID_PARAMS, f"Over the limit of {MAX_URIS} subscriptions.")
        await self.peers.change(caller, session, "subscribe", uri)
        return {}

    async def granted(self, call: Call) -> Json:
        """The part of a modern client's wish that it gets."""
        wish = call.rpc.params.get("notifications")
        uris = wish.get("resourceSubscriptions", []) if isinstance(wish, dict) else None
        if not isinstance(wish, dict) or not isinstance(uris, list) or len(uris) > MAX_URIS:
            advice = f"params.notifications must be an object, with up to {MAX_URIS} URIs."
            raise RpcError(INVALID_PARAMS, advice)
        granted: Json = {f"{name}ListChanged": True for name in self.gates}
        granted = {key: True for key in granted if wish.get(key) is True}
        readable = [uri for uri in uris if await self._may_read(call.visit.caller, str(uri))]
        return granted | ({"resourceSubscriptions": readable} if readable else {})

    async def listen(self, call: Call, granted: Json, send: Send) -> Json:
        meta = {"_meta": {SUBSCRIPTION_ID: call.rpc.id}}
        opening = call_bytes(
            "notifications/subscriptions/acknowledged", {"notifications": granted} | meta
        )
        lists = [name for name in self.gates if f"{name}ListChanged" in granted]
        uris = granted.get("resourceSubscriptions", ())
        await self.relay(lambda: call.line.request, lists, uris, send, meta, opening)
        return meta

    async def relay(
        self,
        latest: Callable[[], Request],
        lists: Collection[str],
        uris: Collection[str],
        send: Send,
        meta: Json,
        opening: bytes = b"",
    ) -> None:
        """Runs until the credentials of the `latest` request stop working."""
        updated: set[str] = set()
        woken = asyncio.Event()

        def hear(uri: str | None) -> None:
            # A client may have percent-encoded what the service has not.
            meant = [wanted for wanted in uris if uri and unquote(wanted) == unquote(uri)]
            if uri is None or meant:
                updated.update(meant)
                woken.set()

        seen: dict[str, list[str]] = {}
        with self.changes.heard_by(hear), suppress(Refusal):
            while True:
                woken.clear()
                caller = await self.door.identify(latest(), VIA)
                for name in lists:
                    listed = [a.name for a in await self.gates[name].catalogue.visible_to(caller)]
                    if seen.setdefault(name, listed) != listed:
                        seen[name] = listed
                        await send(call_bytes(f"notifications/{name}/list_changed", meta))
                if opening:  # only now, so that no change after it can be missed
                    await send(opening)
                    opening = b""
                while updated:
                    if await self._may_read(caller, uri := updated.pop()):
                        await send(
                            call_bytes("notifications/resources/updated", {"uri": uri} | meta)
                        )
                with suppress(TimeoutError):
                    async with asyncio.timeout(RECHECK_S):
                        await woken.wait()

    async def _may_read(self, caller: Caller, uri: str) -> bool:
        name, arguments, _ = self.resources.at(uri)
        action = self.resources.gate.catalogue.actions.get(name)
        return action is not None and await self.resources.gate.would_allow(
            caller, action, arguments
        )
