"""The Model Context Protocol, both ways: serve tools with `Server`, use them with `MCPToolset`."""

from toolrt._extras import requires_extra

with requires_extra("mcp"):
    from toolrt.mcp._client.config import from_config
    from toolrt.mcp._client.output import MCPText
    from toolrt.mcp._client.toolset import MCPToolset
    from toolrt.mcp._server.access import SharedToken
    from toolrt.mcp._server.call import request_context
    from toolrt.mcp._server.http import App
    from toolrt.mcp._server.identity import Identity
    from toolrt.mcp._server.server import Server
    from toolrt.mcp._server.stdio import claim_stdio
    from toolrt.mcp._server.wire import declare

__all__ = [
    "App",
    "Identity",
    "MCPText",
    "MCPToolset",
    "Server",
    "SharedToken",
    "claim_stdio",
    "declare",
    "from_config",
    "request_context",
]
