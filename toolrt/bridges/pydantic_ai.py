"""A session's tools in pydantic-ai: `Agent(model, toolsets=[SessionToolset(session)])`."""

import sys
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from toolrt import CallProgress, Session, Status, ToolCall, Turn
from toolrt._extras import requires_extra
from toolrt.bridges._pydantic_ai_history import (
    Messages,
    UpdatePart,
    content_of,
    update_part,
    was_cut_off,
)
from toolrt.bridges._received import Received
from toolrt.bridges._shared import Declared, Mirror, text_of

with requires_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import CustomEvent
    from pydantic_ai.tools import ToolDefinition
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

__all__ = ["ProgressEvent", "SessionToolset", "UpdatePart"]

# Arguments must be a dict on their way through pydantic-ai. Other text travels under this key.
_UNPARSED = "toolrt.unparsed"


@dataclass(kw_only=True)
class ProgressEvent(CustomEvent, name="toolrt.progress"):
    """A body's `ctx.progress`, in the run's event stream."""

    message: str | None
    done: float | None
    total: float | None


class SessionToolset(AbstractToolset[Any]):
    """The tools that a session offers at each step. It does not open or close the session.

    Before each request to the model, it moves `session.take_updates()` into the history. If the
    run fails or is cancelled, every result that it was given goes back there, unless the session
    is a runtime.
    """

    def __init__(self, session: Session[Any], *, id: str | None = None) -> None:
        self._session = session
        self._mirror = Mirror(session, _define)
        self._id = id
        # Each run has a copy of the toolset, in which these are its own.
        self._received = Received(session)
        self._step = Received(session)
        self._turn: Turn | None = None
        self._host_error: BaseException | None = None  # What was being handled as the run began.

    @property
    def id(self) -> str | None:
        return self._id

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        own = copy(self)
        own._received = Received(self._session)
        return own

    async def __aenter__(self) -> Self:
        self._host_error = sys.exception()
        return self

    async def __aexit__(self, *_: object) -> None:
        # An agent passes None here, however its run has ended.
        if sys.exception() is not self._host_error:
            self._received.put_back()

    async def for_run_step(self, ctx: RunContext[Any]) -> Self:
        self._step, self._turn = Received(self._session, self._received), Turn()
        if ctx.pending_messages is not None:
            ctx.enqueue(*map(update_part, self._received.take_updates(Messages(ctx.messages))))
        return self

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            definition.name: ToolsetTool(
                toolset=self,
                tool_def=definition,
                max_retries=ctx.max_retries,
                args_validator=_UNCHECKED,
            )
            for definition in self._mirror.tools()
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        def report(event: CallProgress) -> object:
            return ctx.emit(
                ProgressEvent(message=event.message, done=event.done, total=event.total)
            )

        arguments = tool_args.get(_UNPARSED, tool_args)
        call_id, approved = ctx.tool_call_id, ctx.tool_call_approved or None
        call = ToolCall(name, arguments, call_id, was_cut_off(call_id, ctx.messages), approved)
        handle = self._session.submit(call, turn=self._turn)
        result = await self._step.reply(handle, report, Messages(ctx.messages).last_response())
        if not result.is_error:
            return content_of(result)
        if isinstance(result.exception, ModelRetry | ToolFailed | ApprovalRequired | CallDeferred):
            raise result.exception
        if result.status is Status.NEEDS_APPROVAL:
            raise ApprovalRequired
        raise (ModelRetry if result.status is Status.INVALID else ToolFailed)(text_of(result))


class _Unchecked:
    """Leaves validation and repair to the runtime."""

    def validate_json(self, input: str | bytes | bytearray, **_: Any) -> Any:
        try:
            parsed = from_json(input, allow_inf_nan=False)
        except (ValueError, TypeError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {_UNPARSED: input}

    def validate_python(self, input: Any, **_: Any) -> Any:
        return input


_UNCHECKED = _Unchecked()


def _define(declared: Declared) -> ToolDefinition:
    tool, name, schema = declared
    return ToolDefinition(
        name=name,
        description=tool.description or None,
        parameters_json_schema=schema,
        sequential=tool.sequential,
    )
