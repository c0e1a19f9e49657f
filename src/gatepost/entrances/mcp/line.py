"""What MCP's methods know of the transport that brought a message."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gatepost.core.caller import Caller
from gatepost.core.gate import Visit
from gatepost.entrances.http.request import Request
from gatepost.entrances.jsonrpc import Rpc
from gatepost.entrances.mcp.peers import Session

VIA = "mcp"

Json = dict[str, Any]
Send = Callable[[bytes], Awaitable[None]]


@dataclass(slots=True)
class Line:
    request: Request
    caller: Caller
    revision: str  # the legacy one that was agreed or is assumed
    headers: Mapping[str, str] | None  # that must mirror the body, on a transport that has them
    session: Session | None = None
    can: frozenset[str] = frozenset()  # the requests that a legacy client said it answers
    streams: bool = False  # whether messages can go ahead of the reply


class Call(NamedTuple):
    """One request, with its revision settled."""

    line: Line
    visit: Visit
    rpc: Rpc
    revision: str
    can: frozenset[str]


class Later(NamedTuple):
    """A reply that may have messages ahead of it. It is None if the request was cancelled."""

    finish: Callable[[Send], Awaitable[bytes | None]]
    lasting: bool = False  # a subscription, which counts as an open stream
