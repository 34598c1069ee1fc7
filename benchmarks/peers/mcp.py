"""The MCP SDK's server, called in process with no transport."""

from contextlib import asynccontextmanager

from mcp.server.mcpserver import MCPServer
from pydantic_core import from_json

from benchmarks.peers import Driver
from benchmarks.work import NAME


def server_of(body) -> MCPServer:
    # At its default level it turns on logging for the whole process.
    server = MCPServer("bench", log_level="WARNING")
    server.add_tool(body, structured_output=False)
    return server


@asynccontextmanager
async def call_tool(body):
    server = server_of(body)

    async def dispatch(arguments, call_id):
        return (await server.call_tool(NAME, from_json(arguments))).content[0].text

    yield Driver(dispatch)
