"""A first guard file, from the `mcpServers` of Claude Desktop's configuration."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gatepost.core import json_text
from gatepost.core.errors import GatepostError
from gatepost.core.json_text import clip, printable
from gatepost.guard.address import Address, Mistake
from gatepost.guard.causes import cause_of
from gatepost.guard.connection import START_S, connected, listing
from gatepost.guard.file import dotted, quoted
from gatepost.guard.pins import Listing

MAX_RESOURCES = 100
_OPENING = """\
# Everything here is closed. To open a tool, say who may call it:
#   { anyone = true }, { signed_in = true } or { roles = ["ADMIN"], limit = "5/minute" }
# Add read_only = true where you believe that it changes nothing.
"""


class Server(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    type: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False

    def address(self) -> Address:
        command = None if self.command is None else [self.command, *self.args]
        sse = self.url and self.type == "sse"
        env = self.env if command else {}
        return Address(command, self.url, "sse" if sse else None, env, self.headers, self.cwd)


class _Configuration(BaseModel):
    servers: Annotated[dict[str, Server], Field(alias="mcpServers", min_length=1)]


class Draft(NamedTuple):
    text: str
    variables: dict[str, str]  # that the guard needs, and where in the configuration each value is
    failures: dict[str, str]  # why a server could not be listed
    tools: int


def read_servers(path: Path) -> dict[str, Server]:
    try:
        given = json_text.loads(path.read_bytes())
        servers = _Configuration.model_validate(given).servers
    except OSError as error:
        raise GatepostError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except json_text.JsonError as error:
        raise GatepostError(
            f"{path}: {error} Save it as UTF-8, without comments, and with each backslash doubled."
        ) from None
    except ValidationError as error:
        fault = error.errors()[0]
        where = dotted(fault["loc"]) or "The top level"
        raise GatepostError(
            f'{where} in {path}: {fault["msg"]}. Expected {{"mcpServers": {{NAME: {{"command": '
            '"...", "args": [...]}}}.'
        ) from None
    for name, server in servers.items():
        try:
            server.address()
        except Mistake as mistake:
            raise GatepostError(
                f"{dotted(['mcpServers', name])} in {path}: {mistake.cause}"
            ) from None
    return {name: server for name, server in servers.items() if not server.disabled}


async def draft(servers: Mapping[str, Server]) -> Draft:
    """It starts each server to list what it has. No credential is written down."""
    found = dict(
        zip(servers, await asyncio.gather(*map(_look, servers, servers.values())), strict=True)
    )
    values: defaultdict[str, set[str]] = defaultdict(set)
    for server in servers.values():
        for key, value in server.env.items():
            values[key].add(value)
    variables: dict[str, str] = {}

    def reference(name: str, table: str, key: str, value: str) -> str:
        if "${" in value or not value:
            return value
        is_own = table == "env" and len(values[key]) == 1 and key.isidentifier()
        variable = key if is_own else re.sub(r"\W", "_", f"{name}_{key}", flags=re.A).upper()
        variables[variable] = dotted(["mcpServers", name, table, key])
        return f"${{{variable}}}"

    lines = [_OPENING]
    for name, server in servers.items():
        address = server.address()
        lines += [f"[{dotted(['upstreams', name])}]", *_whereabouts(address)]
        for table, given in (("env", address.env), ("headers", address.headers)):
            lines += (
                f"{dotted([table, key])} = {quoted(reference(name, table, key, value))}"
                for key, value in given.items()
            )
        lines += [*_offers(found[name]), ""]
    failures = {name: cause for name, cause in found.items() if isinstance(cause, str)}
    tools = sum(len(listed["tools"]) for listed in found.values() if not isinstance(listed, str))
    return Draft("\n".join(lines), variables, failures, tools)


async def _look(name: str, server: Server) -> Listing | str:
    address = server.address()
    try:
        address = await address.resolved()
        address = replace(address, hidden=address.hidden | {*address.env.values()})
        async with connected(name, address) as client:
            with anyio.fail_after(START_S):
                return await listing(client, ["tools", "resources", "prompts"])
    except Exception as error:
        return cause_of(error, address)


def _whereabouts(address: Address) -> Iterator[str]:
    if address.command:
        yield f"command = [{', '.join(map(quoted, address.command))}]"
    for key, value in (
        ("url", address.url),
        ("transport", address.transport),
        ("cwd", address.cwd),
    ):
        if value:
            yield f"{key} = {quoted(str(value))}"


def _offers(listed: Listing | str) -> Iterator[str]:
    if isinstance(listed, str):
        yield f"# Its tools could not be listed: {listed}"
        return
    for kind, definitions in listed.items():
        for name, each in [*definitions.items()][: MAX_RESOURCES if kind == "resources" else None]:
            claim = "says it only reads: " * bool(each.get("annotations", {}).get("readOnlyHint"))
            about = printable(clip(" ".join(f"{claim}{each.get('description', '')}".split()), 70))
            yield f"{dotted([kind, name])} = {{}}" + f"  # {about}" * bool(about)
