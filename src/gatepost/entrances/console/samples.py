"""Settings that a person can paste into a client, for each entrance that takes their key."""

import json
import re
from collections.abc import Iterable, Iterator

from gatepost.entrances.declared import A2a, Entrance, Mcp, Rest


def samples_for(service: str, url: str, entrances: Iterable[Entrance]) -> dict[str, str]:
    """By their headings."""
    name = re.sub(r"\W+", "-", service.lower()).strip("-") or "gatepost"
    usual = [entrance for entrance in entrances if entrance.sign_in is None]
    return dict(sample for entrance in usual for sample in _samples(name, url, entrance))


def _samples(name: str, url: str, entrance: Entrance) -> Iterator[tuple[str, str]]:
    def as_mcp_server(**server: object) -> str:
        return json.dumps({"mcpServers": {name: server}}, indent=2)

    if isinstance(entrance, Mcp):
        at, variables = url + entrance._paths[0], {"GATEPOST_API_KEY": "YOUR_KEY"}
        local = as_mcp_server(command="gatepost", args=["bridge", at], env=variables)
        remote = as_mcp_server(type="http", url=at, headers={"Authorization": "Bearer YOUR_KEY"})
        yield "Claude Desktop and other stdio clients", local
        yield "MCP clients that speak HTTP", remote
    elif isinstance(entrance, A2a):
        yield "A2A: the agent card", f"{url}{entrance._card_folder}agent-card.json"
    elif isinstance(entrance, Rest) and entrance.routes is None:
        at = url + entrance.path.rstrip("/")
        program = f'with Client("{at}", key="YOUR_KEY") as client:\n    print(client.actions())'
        yield "REST", f'curl -H "Authorization: Bearer YOUR_KEY" {at}/api/actions'
        yield "Python", f"from gatepost.client import Client\n\n{program}"
