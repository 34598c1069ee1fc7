"""A session's tools in pydantic-ai: `Agent(model, toolsets=[SessionToolset(session)])`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from toolrt import CallProgress, Session, Status, ToolCall, ToolResult, portable_name
from toolrt._extras import requires_extra
from toolrt.bridges._relay import Declared, Relay, RunTurn, text_of

with requires_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import (
        BinaryContent,
        CustomEvent,
        DataCapabilityPart,
        ToolCallPart,
        ToolResultSource,
        UserContent,
    )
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


@dataclass(kw_only=True)
class UpdatePart(
    DataCapabilityPart[str | Sequence[UserContent]],
    namespace="toolrt",
    name="update",
    attributes=("tool", "call_id", "status"),
):
    """A result that came after its call's reply, or that a cancelled run missed."""

    tool: str
    call_id: str
    status: str


class SessionToolset(AbstractToolset[Any]):
    """The tools that a session offers at each step. It does not open or close the session.

    Before each request to the model, it moves `session.take_updates()` into the history.
    """

    def __init__(self, session: Session[Any], *, id: str | None = None) -> None:
        self._relay = Relay(session, _define)
        self._id = id

    @property
    def id(self) -> str | None:
        return self._id

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        self._relay.turns[ctx.run_id] = RunTurn()
        if ctx.pending_messages is not None:
            ctx.enqueue(*map(_update, self._relay.take_updates(lambda: _call_ids(ctx))))
        return self

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            definition.name: ToolsetTool(
                toolset=self,
                tool_def=definition,
                max_retries=ctx.max_retries,
                args_validator=_UNCHECKED,
            )
            for definition in self._relay.tools()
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
        call = ToolCall(name, arguments, call_id, _was_cut_off(ctx), approved)
        turn = self._relay.turns.get(ctx.run_id)
        result = await self._relay.reply(self._relay.session.submit(call, turn=turn), turn, report)
        if not result.is_error:
            return _content(result)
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


def _call_ids(ctx: RunContext[Any]) -> set[str]:
    turns = (message for message in ctx.messages if message.kind == "response")
    return {call.tool_call_id for turn in turns for call in turn.tool_calls}


def _was_cut_off(ctx: RunContext[Any]) -> bool:
    """Whether the model ran out of tokens in this call. What it had sent may still be valid."""
    turn = next((message for message in reversed(ctx.messages) if message.kind == "response"), None)
    if turn is None or turn.finish_reason != "length":
        return False
    return any(
        isinstance(part, ToolCallPart) and part.tool_call_id == ctx.tool_call_id
        for part in turn.parts[-1:]
    )


def _content(result: ToolResult) -> str | list[str | BinaryContent]:
    media = [BinaryContent(part.data, media_type=part.mime_type) for part in result.parts]
    return [text_of(result), *media] if media else text_of(result)


def _update(result: ToolResult) -> UpdatePart:
    name, call_id = portable_name(result.name), result.call_id
    return UpdatePart(
        content=_content(result),
        source=ToolResultSource(tool_name=name, tool_call_id=call_id),
        tool=name,
        call_id=call_id,
        status=result.status.value,
    )
