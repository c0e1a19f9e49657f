"""JSON-RPC 2.0 over HTTP, as MCP and A2A share it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from starlette.responses import Response

from gatepost.core import faults
from gatepost.core.caller import Caller
from gatepost.core.json_text import dumps
from gatepost.core.outcomes import Refusal, ScopeNeeded, SignInNeeded
from gatepost.entrances.http.door import Door, status_of
from gatepost.entrances.http.request import BadRequest, Request
from gatepost.entrances.http.routing import Handler

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
OWN_CODES = -31000  # less the HTTP status, as in -31401: outside what either protocol reserves

Id = str | int | None


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Any = None, status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.status = status


class Rpc(NamedTuple):
    id: Id  # None for a notification
    method: str
    params: dict[str, Any]


class Speaker(Protocol):
    """One protocol's side of a POST."""

    via: str
    door: Door

    async def answer(self, request: Request, caller: Caller, body: Any) -> Response: ...

    def refuse(self, request: Request, body: Any, error: Exception) -> Response: ...


Choose = Callable[[Request, Any], Speaker]


def endpoint(choose: Choose) -> Handler:
    async def handle(request: Request) -> Response:
        body = None
        try:
            # The body comes first, because even a 401 must carry the request's id.
            body = await request.json()
            speaker = choose(request, body)
            caller = await speaker.door.identify(request, speaker.via)
            return await speaker.answer(request, caller, body)
        except Exception as error:
            return choose(request, body).refuse(request, body, error)

    return handle


def id_of(message: Any) -> Id:
    found = message.get("id") if isinstance(message, dict) else None
    return found if type(found) in (str, int) else None


def parse(message: Any) -> Rpc:
    if not isinstance(message, dict):
        raise invalid_request("A request must be one JSON object.")
    if message.get("jsonrpc") != "2.0":
        raise invalid_request('jsonrpc must be "2.0".')
    if not isinstance(message.get("method"), str):
        raise invalid_request("method must be a string.")
    if "id" in message and id_of(message) is None:
        raise invalid_request("id must be a string or an integer.")
    params = message.get("params")
    if not isinstance(params, dict | None):
        raise invalid_request("params must be an object.")
    return Rpc(message.get("id"), message["method"], params or {})


def invalid_request(message: str) -> RpcError:
    return RpcError(INVALID_REQUEST, message, status=400)


def as_rpc_error(error: Exception, denied_text: str) -> RpcError:
    """What both protocols answer alike: refusals with an HTTP status of their own, and faults."""
    if isinstance(error, RpcError):
        return error
    if not isinstance(error, Refusal):
        return RpcError(INTERNAL_ERROR, faults.report(error, "A request"))
    status = status_of(error)
    code = OWN_CODES - status
    if isinstance(error, BadRequest):
        code = PARSE_ERROR if error.code == "bad_json" else INVALID_REQUEST
    text = denied_text if isinstance(error, SignInNeeded | ScopeNeeded) else str(error)
    return RpcError(code, text, status=status)


def error_reply(
    door: Door, request: Request, body: bytes, status: int, cause: Exception
) -> Response:
    headers = door.headers_for(request, cause) if isinstance(cause, Refusal) else {}
    return door.reply(body, status, headers)


def call_bytes(method: str, params: Any, **more: Id) -> bytes:
    """A notification, or with `id` a request."""
    return dumps({"jsonrpc": "2.0", **more, "method": method, "params": params})


def result_bytes(request_id: Id, result: bytes) -> bytes:
    return b"".join((b'{"jsonrpc":"2.0","id":', dumps(request_id), b',"result":', result, b"}"))


def error_bytes(request_id: Id, error: RpcError, *, omit_null_id: bool = False) -> bytes:
    details: dict[str, Any] = {"code": error.code, "message": str(error)}
    if error.data is not None:
        details["data"] = error.data
    reply = {"jsonrpc": "2.0", "id": request_id, "error": details}
    if request_id is None and omit_null_id:
        del reply["id"]
    return dumps(reply)
