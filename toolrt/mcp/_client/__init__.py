"""Uses an MCP server as a toolset. A `Toolset` holds a `Link`, which holds a transport."""
