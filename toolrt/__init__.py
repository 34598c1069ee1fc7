"""An asyncio runtime that executes an LLM's tool calls."""

import typing

from toolrt._catalog.toolset import Toolset
from toolrt._define.decorator import tool
from toolrt._define.function import FunctionTool
from toolrt._define.options import DuplicatePolicy, ToolFlag, ToolOptions
from toolrt._define.tool import Tool
from toolrt._delivery.events import CallFinished, CallProgress, CallStarted, Event
from toolrt._delivery.stats import ToolStats
from toolrt._errors import (
    Cancelled,
    CancelUnknownError,
    ClosedError,
    NotCancellableError,
    OutcomeUnknown,
    ToolError,
)
from toolrt._names import portable_name
from toolrt._request import ToolCall
from toolrt._results.media import Audio, File, Image, Media
from toolrt._results.messages import Messages
from toolrt._results.result import Status, ToolResult
from toolrt._run.body import Middleware
from toolrt._run.context import RunContext
from toolrt._schedule.turn import Turn
from toolrt._session.handle import CallHandle, CallSnapshot
from toolrt._session.runtime import Runtime
from toolrt._session.session import Session
from toolrt._settings import Instrument

__all__ = [
    "Audio",
    "CallFinished",
    "CallHandle",
    "CallProgress",
    "CallSnapshot",
    "CallStarted",
    "CancelUnknownError",
    "Cancelled",
    "ClosedError",
    "DuplicatePolicy",
    "Event",
    "File",
    "FunctionTool",
    "Image",
    "Instrument",
    "Media",
    "Messages",
    "Middleware",
    "NotCancellableError",
    "OutcomeUnknown",
    "RunContext",
    "Runtime",
    "Session",
    "Status",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolFlag",
    "ToolOptions",
    "ToolResult",
    "ToolStats",
    "Toolset",
    "Turn",
    "control_tools",
    "portable_name",
    "tool",
]

if typing.TYPE_CHECKING:
    control_tools: list[Tool]
else:

    def __getattr__(name: str) -> object:
        # Defined on first use, because compiling two tools would slow every import.
        if name == "control_tools":
            from toolrt._control_tools import cancel_call, list_running_calls

            return [list_running_calls, cancel_call]
        raise AttributeError(f"module 'toolrt' has no attribute {name!r}")
