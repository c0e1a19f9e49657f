"""MCP's methods: which are served in each era, and who carries each out."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

from gatepost.core.about import About
from gatepost.core.action import ActionKind
from gatepost.core.changes import Changes
from gatepost.core.gate import Gate, Visit
from gatepost.core.json_text import clip, dumps
from gatepost.entrances import jsonrpc
from gatepost.entrances.http.door import Door
from gatepost.entrances.jsonrpc import METHOD_NOT_FOUND, Rpc, RpcError
from gatepost.entrances.mcp import asking, completion, revisions, tasks
from gatepost.entrances.mcp.calls import Calls, Rest
from gatepost.entrances.mcp.line import VIA, Call, Json, Later, Line, Send
from gatepost.entrances.mcp.lists import Lists
from gatepost.entrances.mcp.news import read_level
from gatepost.entrances.mcp.offers import Offer
from gatepost.entrances.mcp.peers import Peers
from gatepost.entrances.mcp.prompts import Prompts
from gatepost.entrances.mcp.resources import Resources
from gatepost.entrances.mcp.revisions import MODERN
from gatepost.entrances.mcp.subscriptions import Subscriptions
from gatepost.entrances.mcp.tools import Tools

_LISTS = {
    "tools/list": "tools",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}
_CALLS = ("tools/call", "resources/read", "prompts/get")
_SUBSCRIBING = ("resources/subscribe", "resources/unsubscribe")
_LEGACY_ONLY = ("initialize", "ping", "logging/setLevel", *_SUBSCRIBING)
_MODERN_ONLY = ("server/discover", "subscriptions/listen", *tasks.METHODS)
METHODS = frozenset({*_LISTS, *_CALLS, *_LEGACY_ONLY, *_MODERN_ONLY, "completion/complete"})

_NOT_CACHEABLE = {"ttlMs": 0, "cacheScope": "private"}


class Methods:
    def __init__(
        self,
        about: About,
        gates: Mapping[ActionKind, Gate],
        door: Door,
        calls: Calls,
        changes: Changes,
        peers: Peers,
    ) -> None:
        self.peers = peers
        self.gate = gates["action"]
        self.calls = calls
        resources = Resources(gates["resource"])
        self._offers: dict[str, Offer] = {
            "tools": Tools(self.gate),
            "resources": resources,
            "prompts": Prompts(gates["prompt"]),
        }
        served = {
            name: offer.gate for name, offer in self._offers.items() if offer.gate.catalogue.actions
        }
        self.subscriptions = Subscriptions(
            door, changes, peers, resources, {"tools": self.gate} | served
        )
        self._lists = Lists(self._uncacheable)
        self._info = {"name": about.name, "version": about.version}
        self._instructions = {"instructions": about.description} if about.description else {}

        actions = [action for gate in served.values() for action in gate.catalogue.actions.values()]
        self._capabilities: Json = {
            name: {"listChanged": True} for name in self.subscriptions.gates
        }
        if "resources" in served:
            self._capabilities["resources"]["subscribe"] = True
        if served.keys() - {"tools"}:
            self._capabilities["completions"] = {}
        if any(action.signature.work_names for action in actions):
            self._capabilities["logging"] = {}
        self._has_tasks = any(
            action.background or action.approve_by is not None for action in actions
        )
        self._served = {pair for pair in product(METHODS, (False, True)) if self._serves(*pair)}

    async def dispatch(self, line: Line, rpc: Rpc, revision: str) -> bytes | Later | None:
        """The result. None means that the request was cancelled."""
        method, modern = rpc.method, revision == MODERN
        if (method, modern) not in self._served:
            # To a legacy client, a 404 would mean that its session has ended.
            raise RpcError(
                METHOD_NOT_FOUND, f"Method not found: {clip(method)}", status=404 if modern else 200
            )
        if method in ("initialize", "ping", "server/discover"):
            return self._written(self._greeting(rpc), revision)
        can = asking.declared_in(revisions.capabilities_of(rpc)) if modern else line.can
        call = Call(line, await self.gate.admit(line.caller, VIA), rpc, revision, can)
        if method in _LISTS:
            return await self._lists.page(self._offer(method), _LISTS[method], call)
        if method == "subscriptions/listen":
            granted = await self.subscriptions.granted(call)
            listen = partial(self.subscriptions.listen, call, granted)
            return Later(partial(self._finish, call, listen), lasting=True)
        if method in _CALLS:
            result = await self.calls.call(self._offer(method), call)
        else:
            result = await self._carry_out(call)
        if callable(result):
            return Later(partial(self._finish, call, result))
        return None if result is None else self._result(call, result)

    async def hear(self, line: Line, response: Json) -> None:
        await self.calls.hear(Visit(line.caller, VIA), response)

    def _serves(self, method: str, modern: bool) -> bool:
        if method in (_LEGACY_ONLY if modern else _MODERN_ONLY):
            return False
        needs = {"completion": "completions"}.get(family := method.partition("/")[0], family)
        if family == "tasks":
            return self._has_tasks
        optional = ("resources", "prompts", "completions", "logging")
        return needs not in optional or needs in self._capabilities

    def _greeting(self, rpc: Rpc) -> Json:
        if rpc.method == "ping":
            return {}
        offered = {"capabilities": self._capabilities} | self._instructions
        if rpc.method == "initialize":
            return offered | {"protocolVersion": revisions.negotiate(rpc), "serverInfo": self._info}
        if self._has_tasks:
            offered["capabilities"] = self._capabilities | asking.CAPABILITIES[asking.TASKS]
        return offered | {"supportedVersions": revisions.SUPPORTED} | _NOT_CACHEABLE

    async def _carry_out(self, call: Call) -> Json | Rest | None:
        method = call.rpc.method
        if method in _SUBSCRIBING:
            return await self.subscriptions.subscribe(call)
        if method in tasks.METHODS:
            return await tasks.operate(call, self._offers["tools"], self.calls.runner)
        if method == "logging/setLevel":
            level = read_level(call.rpc.params.get("level"))
            if call.line.session is not None:
                await self.peers.change(call.visit.caller, call.line.session, "level", level)
            return {}
        return await completion.complete(
            call, self._offers["prompts"].gate, self._offers["resources"].gate
        )

    async def _finish(self, call: Call, rest: Rest, send: Send) -> bytes | None:
        result = await rest(send)
        return (
            None
            if result is None
            else jsonrpc.result_bytes(call.rpc.id, self._result(call, result))
        )

    def _offer(self, method: str) -> Offer:
        return self._offers[method.partition("/")[0]]

    def _result(self, call: Call, result: Json) -> bytes:
        write = self._uncacheable if "contents" in result else self._written
        return write(result, call.revision)

    def _uncacheable(self, result: Json, revision: str) -> bytes:
        return self._written(result | _NOT_CACHEABLE if revision == MODERN else result, revision)

    def _written(self, result: dict[str, Any], revision: str) -> bytes:
        if revision == MODERN:
            meta = result.get("_meta", {}) | {"io.modelcontextprotocol/serverInfo": self._info}
            result = {"resultType": "complete"} | result | {"_meta": meta}
        return dumps(result)
