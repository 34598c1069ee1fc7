"""What the two bridges that stay live between turns share."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace
from typing import Any, TypeAlias, cast

from toolrt import CallHandle, Session, Tool, ToolCall, ToolResult

Approver: TypeAlias = Callable[[ToolCall], Awaitable[bool]]


async def decided(
    session: Session[Any], call: ToolCall, approve: Approver | None, tool: Tool | None = None
) -> ToolCall:
    """Add a person's decision to a call that needs one, if there is a way to ask."""
    if approve is not None and session.needs_approval(tool or call.name, call.arguments):
        return replace(call, approved=await approve(call))
    return call


def results_of(handle: CallHandle) -> AbstractAsyncContextManager[AsyncIterator[ToolResult]]:
    """Read a call's results. Those left when the block ends go to `take_updates()` at once."""
    return aclosing(cast("AsyncGenerator[ToolResult, None]", aiter(handle)))
