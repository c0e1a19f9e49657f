"""A call sent upstream, and its result: as it came for MCP, and as a value for A2A and REST."""

import base64
import re
from typing import Any
from urllib.parse import quote

from gatepost import ActionError, Work
from gatepost.core.outcomes import Done
from gatepost.guard.link import Link

Json = dict[str, Any]


async def call_tool(link: Link, name: str, arguments: Json, work: Work, *, wrapped: bool) -> Done:
    result = _plain(
        await link.ask(
            work, lambda client, told: client.call_tool(name, arguments, progress_callback=told)
        )
    )
    items = list(map(_item, result["content"]))
    if result.get("isError"):
        raise ActionError(link.scrubbed("\n".join(item for item in items if isinstance(item, str))))
    if (value := result.get("structuredContent")) is not None:
        return Done(value.get("result") if wrapped else value, "value", result)
    if len(items) <= 1 and all(isinstance(item, str) for item in items):
        return Done(next(iter(items), None), "value", result)
    return Done(items, "content", result)


async def read_resource(link: Link, template: str, arguments: Json, work: Work) -> Done:
    # Built anew from the values, so that the upstream reads what the rule has seen.
    uri = re.sub(r"\{(\+?)(\w+)\}", lambda m: quote(arguments[m[2]], "/" * bool(m[1])), template)
    result = _plain(await link.ask(work, lambda client, _: client.read_resource(uri)))
    return Done(None, "value", {"contents": result["contents"]})


async def get_prompt(link: Link, name: str, arguments: Json, work: Work) -> Done:
    result = _plain(await link.ask(work, lambda client, _: client.get_prompt(name, arguments)))
    return Done(None, "value", {"messages": result["messages"]})


def _plain(result: Any) -> Json:
    plain: Json = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return plain


def _item(block: Json) -> str | Json:
    """Text, or the JSON of a `File`."""
    if block["type"] == "text":
        return str(block["text"])
    held = block.get("resource", block)
    data = held.get("data", held.get("blob"))
    if "text" in held:
        data = base64.b64encode(held["text"].encode()).decode()
    media_type = held.get(
        "mimeType", "text/plain" if "text" in held else "application/octet-stream"
    )
    return {"data": data, "url": held.get("uri"), "mediaType": media_type, "name": held.get("name")}
