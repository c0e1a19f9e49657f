"""Test a service's rules as any caller, over any protocol, with no server."""

import base64
import secrets
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from starlette import testclient
from starlette.applications import Starlette
from starlette.routing import Mount

from gatepost.application import Application
from gatepost.client import Answer, CallError, _tasks, _wire
from gatepost.client._senders import drive
from gatepost.core.caller import Caller
from gatepost.core.forms import DECLINE, as_reply
from gatepost.core.outcomes import Done
from gatepost.entrances.declared import STANDARD
from gatepost.entrances.mcp.revisions import CAPABILITIES_KEY, MODERN, VERSION_KEY
from gatepost.identity.sources import token_source
from gatepost.service import Service
from gatepost.settings import Settings
from gatepost.settings.reading import check_settings

__all__ = ["Reply", "TestClient"]

Protocol = Literal["mcp", "a2a", "rest"]
_MCP_META = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {"elicitation": {}}}


@dataclass(frozen=True)
class Reply:
    """What a caller got back, in the same terms on every protocol.

    Attributes:
        outcome: "done", "unauthenticated", "denied", "unknown", "invalid", "limited",
            "unconfirmed", "waiting" (for approval) or "failed".
        result: The action's result as JSON values, when it is done.
        text: The message, when it is not.
    """

    outcome: str
    result: Any = None
    text: str = ""


class TestClient:
    """Sends real requests through the standard entrances and the gate, in this process.

    It has a store and limits of its own, and ignores GATEPOST_* variables and gatepost.toml.
    Keyword arguments are settings, as in `TestClient(service, rate_limit="5/minute")`.
    """

    __test__ = False  # not a test, whatever pytest makes of the name

    def __init__(self, service: Service, **settings: object) -> None:
        self._callers: dict[str, Caller] = {}
        blueprint = service._blueprint()
        self._outputs = {
            action.name: action.signature.output_schema for action in blueprint.actions
        }
        sources = [token_source(self._callers.get), *blueprint.sources]
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gatepost-"))
            chosen = {"data": folder, "key": secrets.token_hex(32)} | settings
            checked = check_settings(
                Settings, {name: (value, name) for name, value in chosen.items()}
            )
            application = Application(
                blueprint._replace(sources=sources, entrances=STANDARD), checked
            )
            stack.callback(application.close)

            @asynccontextmanager
            async def lifespan(app: object) -> AsyncIterator[None]:
                await application.start()
                yield
                await application.stop()

            app = Starlette(routes=[Mount("", application.asgi)], lifespan=lifespan)
            self._http = stack.enter_context(testclient.TestClient(app))
            self._close = weakref.finalize(self, stack.pop_all().close)

    def call(
        self,
        action: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        caller: Caller | None = None,
        over: Protocol = "rest",
        answers: Iterable[Any] = (),
    ) -> Reply:
        """Call `action` as `caller`, or as a stranger, and wait for its end.

        Names are those that clients see. Its questions get the `answers` in turn, and are
        declined when those run out.
        """
        arguments, answers = dict(arguments or {}), iter(answers)
        try:
            if _protocol(over) == "rest":
                handlers = _tasks.Handlers(on_question=lambda *_: next(answers, None))
                steps = _tasks.result_of(_tasks.starting(action, arguments), handlers)
                return Reply("done", drive(steps, lambda step: self._send(step, caller)))
            if over == "mcp":
                return self._call_tool(action, arguments, caller, answers)
            return self._call_skill(action, arguments, caller, answers)
        except CallError as error:
            # JSON-RPC has one code for an unknown name and for bad parameters.
            unknown = error.code == "invalid" and str(error).startswith("Unknown action")
            return Reply("unknown" if unknown else error.code, text=str(error))

    def actions(self, *, caller: Caller | None = None, over: Protocol = "rest") -> list[str]:
        """The names of the actions that `caller` is shown."""
        if _protocol(over) == "rest":
            return [action.name for action in self._send(_wire.listing(), caller)]
        if over == "a2a":
            card = self._send(
                _wire.Exchange("GET", ".well-known/agent-card.json", None, dict), caller
            )
            return [skill["id"] for skill in card["skills"]]
        names: list[str] = []
        page: dict[str, Any] = {"nextCursor": None}
        while "nextCursor" in page:
            page = self._mcp("tools/list", {"cursor": page["nextCursor"]}, caller)
            names += [tool["name"] for tool in page["tools"]]
        return names

    def ask(self, text: str, *, caller: Caller | None = None, task_id: str | None = None) -> Answer:
        """Send a sentence over A2A. A refusal comes back as the answer's outcome."""
        try:
            return self._send(_wire.messaging({"text": text}, task_id), caller)
        except CallError as error:
            return Answer(error.code, str(error), None, None, None)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_tool(
        self, action: str, arguments: dict[str, Any], caller: Caller | None, answers: Iterator[Any]
    ) -> Reply:
        params: dict[str, Any] = {"name": action, "arguments": arguments}
        while "inputRequests" in (result := self._mcp("tools/call", params, caller)):
            responses = {
                key: as_reply(request["params"]["requestedSchema"], next(answers, None))
                for key, request in result["inputRequests"].items()
            }
            params |= {"requestState": result["requestState"], "inputResponses": responses}
        if result["isError"]:
            return Reply(result["_meta"]["gatepost/outcome"], text=result["content"][0]["text"])
        if "structuredContent" not in result:
            return Reply("done", result["content"])
        content, bare = result["structuredContent"], self._outputs[action].get("type") == "object"
        return Reply("done", content if bare else content["result"])

    def _call_skill(
        self, action: str, arguments: dict[str, Any], caller: Caller | None, answers: Iterator[Any]
    ) -> Reply:
        nested = {"arguments": arguments} if "skill" in arguments else arguments
        answer = self._send(_wire.messaging({"data": {"skill": action} | nested}), caller)
        while answer.outcome == "question":
            given = next(answers, None)
            part = (
                {"text": given}
                if isinstance(given, str)
                else {"data": DECLINE if given is None else given}
            )
            answer = self._send(_wire.messaging(part, answer.task_id), caller)
        if answer.outcome != "done":
            return Reply(answer.outcome, text=answer.text)
        nothing = answer.result == Done(None).text and self._outputs[action].get("type") != "string"
        return Reply("done", None if nothing else answer.result)

    def _mcp(self, method: str, params: dict[str, Any], caller: Caller | None) -> dict[str, Any]:
        body = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": method,
            "params": params | {"_meta": _MCP_META},
        }
        mirrors = {"MCP-Protocol-Version": MODERN, "Mcp-Method": method}
        mirrors["Mcp-Name"] = (
            f"=?base64?{base64.b64encode(params.get('name', '').encode()).decode()}?="
        )
        exchange = _wire.Exchange("POST", "mcp", body, lambda reply: dict(reply["result"]))
        return self._send(exchange, caller, mirrors)

    def _send(
        self,
        exchange: _wire.Exchange[_wire.T],
        caller: Caller | None,
        headers: Mapping[str, str] | None = None,
    ) -> _wire.T:
        request = exchange.request(self._http)
        request.headers.update(headers)
        token = secrets.token_hex(16)
        if caller is not None and caller.signed_in:
            self._callers[token] = caller
            request.headers["Authorization"] = f"Bearer {token}"
        try:
            return exchange.finish(self._http.send(request))
        finally:
            self._callers.pop(token, None)


def _protocol(over: str) -> str:
    if over not in get_args(Protocol):
        raise ValueError(f"over={over!r} is not a protocol. Use one of: mcp, a2a, rest.")
    return over
