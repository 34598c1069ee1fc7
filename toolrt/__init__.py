"""An asyncio runtime that executes an LLM's tool calls."""

from toolrt._errors import Cancelled, ClosedError, NotCancellableError, ToolError
from toolrt._names import portable_name
from toolrt._request import ToolCall
from toolrt._results.media import Audio, File, Image, Media
from toolrt._results.messages import Messages
from toolrt._results.result import Status, ToolResult

__all__ = [
    "Audio",
    "Cancelled",
    "ClosedError",
    "File",
    "Image",
    "Media",
    "Messages",
    "NotCancellableError",
    "Status",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "portable_name",
]
