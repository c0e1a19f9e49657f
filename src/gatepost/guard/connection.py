"""One connection to an upstream, through the official client."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import ValidationError

from gatepost.core.errors import GatepostError
from gatepost.core.json_text import clip, printable
from gatepost.guard.address import Address
from gatepost.guard.child import child
from gatepost.guard.messages import Skipped
from gatepost.guard.pins import Listing

START_S = 60  # npx may have to install it first
MAX_PAGES = 200
METHOD_NOT_FOUND = -32601


logger = logging.getLogger("gatepost.guard")
_in_upstream = ContextVar("gatepost upstream", default=False)
_OF_RESOURCE = {"uri", "uriTemplate", "name", "title", "description", "mimeType"}


@asynccontextmanager
async def connected(
    name: str, address: Address, on_change: Callable[[], object] = lambda: None
) -> AsyncIterator[Client]:
    """`address` is resolved."""

    async def hear(message: object) -> None:
        if isinstance(message, ValidationError):
            message = Skipped(message.errors()[0]["input"])
        if isinstance(message, Skipped):
            line = address.scrubbed(str(message))
            if line.strip():
                shown = printable(clip(line, 200))
                logger.warning("Upstream %s wrote a line that is not MCP, skipped: %s", name, shown)
        elif isinstance(message, Exception) or getattr(message, "method", "").endswith("changed"):
            on_change()

    _in_upstream.set(True)
    with anyio.fail_after(START_S) as starting:
        async with AsyncExitStack() as stack:
            transport = await _transport(name, address, stack)
            client = await stack.enter_async_context(
                Client(transport, message_handler=hear, cache=None)
            )
            starting.deadline = float("inf")
            yield client


async def listing(client: Client, kinds: Iterable[str]) -> Listing:
    """Of each definition, what a model or a rule could come to depend on."""
    found: Listing = {kind: {} for kind in kinds}
    for kind in found:
        if getattr(client.server_capabilities, kind) is None and kind != "tools":
            continue
        for member in ("resources", "resource_templates") if kind == "resources" else (kind,):
            for item in await _every_page(client, member):
                given = item.model_dump(mode="json", by_alias=True, exclude_none=True)
                kept = _OF_RESOURCE if kind == "resources" else given.keys() - {"_meta", "icons"}
                key = given.get("uri") or given.get("uriTemplate") or given["name"]
                found[kind][key] = {field: given[field] for field in given if field in kept}
    return found


def cause_of(error: BaseException, address: Address) -> str:
    """For the operator."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, OSError) and address.command:
        return f"cannot run {address.command[0]!r}: {error.strerror}"
    text = (
        str(error).partition("\n")[0]
        if isinstance(error, MCPError | GatepostError)
        else repr(error)
    )
    if isinstance(error, MCPError) and error.__cause__:
        text += f" ({error.__cause__!r})"
    return printable(clip(address.scrubbed(text).rstrip("."), 300))


async def _every_page(client: Client, member: str) -> list[Any]:
    items: list[Any] = []
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await getattr(client, f"list_{member}")(cursor=cursor)
        except MCPError as error:
            if error.code == METHOD_NOT_FOUND:
                return items
            raise
        items += getattr(page, member)
        if not (cursor := page.next_cursor):
            return items
    raise GatepostError(f"its list of {member} is over the limit of {MAX_PAGES} pages")


async def _transport(name: str, address: Address, stack: AsyncExitStack) -> Transport:
    if address.command:
        return child(name, address)
    # It follows no redirect, which would take the credentials along. Calls have time limits.
    http = partial(
        httpx2.AsyncClient, headers=address.headers, timeout=httpx2.Timeout(None, connect=10)
    )
    url = address.url or ""
    if address.is_sse:
        return sse_client(url, httpx_client_factory=lambda *_, **__: http())
    return streamable_http_client(url, http_client=await stack.enter_async_context(http()))


def _is_not_about_an_upstream(record: logging.LogRecord) -> bool:
    return not _in_upstream.get()


# The client logs tracebacks, which can hold a URL's secret, for what is reported here in a line.
for _module in ("stdio", "sse", "streamable_http"):
    logging.getLogger(f"mcp.client.{_module}").addFilter(_is_not_about_an_upstream)
