"""What the client and the server agree on, so that a gateway passes things on unchanged."""

from typing import Any

# In a request's `_meta`: a digest of the conversation that the call is from.
CONVERSATION = "toolrt/conversation"
# In a failed result's `_meta`.
STATUS = "toolrt/status"
# In `Tool.metadata`: fields of the tool's MCP declaration, such as `annotations` and `icons`.
DECLARED = "mcp"


class Sourced:
    """An output that was made from another server's result."""

    _source: dict[str, Any] | None = None

    @property
    def source(self) -> dict[str, Any] | None:
        """That result, as it was sent. None once the output has been changed."""
        return self._source
