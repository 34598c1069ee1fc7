"""Serves a runtime over MCP. `server` is the front; a request is handled in `service`."""
