"""An MCP server on stdio with no SDK, whose definitions no upgrade can change.

Its argument is the description of the tool `shout`.
"""

import json
import sys


def result_of(method, params):
    if method == "initialize":
        about = {"name": "tools", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        described = {"echo": "Say it back.", "shout": sys.argv[1]}
        tools = [{"name": n, "description": d, "inputSchema": schema} for n, d in described.items()]
        return {"tools": tools}
    if method == "tools/call":
        return {"content": [{"type": "text", "text": params["arguments"]["text"]}]}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = result_of(request["method"], request.get("params"))
        unknown = {"error": {"code": -32601, "message": "Method not found"}}
        reply = unknown if result is None else {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
