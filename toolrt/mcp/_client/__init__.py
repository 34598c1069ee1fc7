"""Uses an MCP server as a toolset.

An `MCPToolset` keeps a `Link` open to an `Address`, and each `Call` sends its requests through it.
"""
