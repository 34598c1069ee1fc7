"""Reads a server's list of tools."""

import math
from typing import Any

import mcp_types as types
from mcp import Client, MCPError
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from toolrt import _log

_MAX_PAGES = 1000
_PAGE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


async def fetch(client: Client) -> tuple[list[types.Tool], float]:
    """Give the tools of every page, and the seconds for which they are fresh."""
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    ttl = math.inf
    while len(cursors) <= _MAX_PAGES:
        try:
            page = await client.list_tools(cursor=cursors[-1])
        except MCPError as error:
            # A server may have no tools at all, or may have meant "" as the end of its list.
            has_none = error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools
            if has_none or (error.code == types.INVALID_PARAMS and cursors[-1] == ""):
                return list(tools.values()), 0
            raise
        for tool in page.tools:
            tools.setdefault(tool.name, tool)
        ttl = min(ttl, page.ttl_ms / 1000)
        if page.next_cursor in cursors:  # The end, or a server that starts again.
            return list(tools.values()), ttl
        cursors.append(page.next_cursor)
    raise ValueError(f"its list of tools has more than {_MAX_PAGES} pages")


def usable(tools: list[Any], version: str) -> list[Any]:
    """Mend or drop the tools that the SDK would refuse, and the whole list with them."""
    kept = []
    for tool in tools:
        tool = tool if isinstance(tool, dict) else {}
        if isinstance(schema := tool.get("inputSchema") or {}, dict):
            given = {key: value for key, value in schema.items() if value is not None}
            tool["inputSchema"] = {"type": "object"} | given
        bare = {key: tool[key] for key in ("name", "description", "inputSchema") if key in tool}
        if form := next((each for each in (tool, bare) if _fits(each, version)), None):
            kept.append(form)
        else:
            _log.error("MCP tool left out", None, tool=tool.get("name"), reason="not valid MCP")
    return kept


def _fits(tool: dict[str, Any], version: str) -> bool:
    try:
        validate_server_result("tools/list", version, _PAGE | {"tools": [tool]})
    except ValidationError:
        return False
    return True
