"""The official SDK, with JSON replies in place of event streams and no logging."""

from mcp.server.mcpserver import MCPServer


def _app(others, stateless):
    server = MCPServer("Benchmark", log_level="CRITICAL")

    @server.tool()
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    @server.tool()
    def add_sync(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    for number in range(others):
        server.tool(name=f"tool_{number}")(add)
    return server.streamable_http_app(json_response=True, stateless_http=stateless)


def stateless():
    return _app(0, True)


def with_sessions():
    return _app(0, False)


def many():
    return _app(998, True)
