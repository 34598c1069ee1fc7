"""Serves one tool over stdio: `python -m benchmarks.mcp_server sdk`.

The argument is `toolrt`, `sdk`, `bare`, or a gateway in front of that: `gateway` or `fastmcp`.
"""

import asyncio
import json
import sys


async def forecast(city: str, days: int, metric: bool) -> str:
    """Forecast the weather."""
    await asyncio.sleep(0)
    return f"{city} {days}"  # No other call has this answer, which shows that the body ran.


def serve_bare():
    """Use no SDK, whose server would cost more than a gateway does, and hide it."""
    kinds = {"city": "string", "days": "integer", "metric": "boolean"}
    schema = {"type": "object", "properties": {k: {"type": v} for k, v in kinds.items()}}
    for request in map(json.loads, sys.stdin):
        match request:
            case {"method": "tools/call", "params": {"arguments": {"city": city, "days": days}}}:
                reply = {"result": {"content": [{"type": "text", "text": f"{city} {days}"}]}}
            case {"method": "tools/list"}:
                reply = {"result": {"tools": [{"name": "forecast", "inputSchema": schema}]}}
            case {"method": "initialize", "params": {"protocolVersion": version}}:
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
                reply = {"result": {"protocolVersion": version, **about}}
            case _:
                reply = {"error": {"code": -32601, "message": "Method not found"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    behind = {"command": sys.executable, "args": ["-m", "benchmarks.mcp_server", "bare"]}
    if sys.argv[1] == "sdk":
        from benchmarks.peers.mcp import server_of

        server_of(forecast).run("stdio")
    elif sys.argv[1] == "bare":
        serve_bare()
    elif sys.argv[1] == "fastmcp":
        from fastmcp.server import create_proxy

        proxy = create_proxy({"mcpServers": {"behind": behind}})
        proxy.run("stdio", show_banner=False, log_level="ERROR")
    else:
        from toolrt import tool
        from toolrt.mcp import Server, from_config

        if sys.argv[1] == "gateway":
            tools = from_config({"mcpServers": {"behind": behind}}, prefix="")
        else:
            tools = [tool(forecast)]
        asyncio.run(Server(tools).serve_stdio())
