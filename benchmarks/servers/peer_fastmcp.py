"""FastMCP, with JSON replies in place of event streams and no logging."""

import logging

from fastmcp import FastMCP


def app():
    logging.disable()
    server = FastMCP("Benchmark")

    @server.tool
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    return server.http_app(json_response=True)
