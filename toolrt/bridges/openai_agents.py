"""A session's tools in the OpenAI Agents SDK: `SessionAgent(name=..., tool_session=session)`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from toolrt import Session, ToolCall, ToolResult, Turn
from toolrt._extras import requires_extra
from toolrt.bridges._received import Received
from toolrt.bridges._recent import Recent
from toolrt.bridges._shared import Declared, Mirror
from toolrt.providers import Texts, openai_responses

with requires_extra("openai-agents"):
    from agents import (
        Agent,
        FunctionTool,
        RunContextWrapper,
        Tool,
        ToolOutputFileContent,
        ToolOutputImage,
        ToolOutputText,
        Usage,
    )
    from agents.realtime import RealtimeModel, RealtimeModelEvent, RealtimeModelListener
    from agents.tool_context import ToolContext

__all__ = ["SessionAgent", "function_tools"]

Context = TypeVar("Context")


@dataclass
class SessionAgent(Agent[Context]):
    """An `Agent` that has, beside its own tools, those that a session offers at each turn."""

    tool_session: Session[Any] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self._bridge = _Bridge(self.tool_session)

    async def get_all_tools(self, run_context: RunContextWrapper[Context]) -> list[Tool]:
        self._bridge.begin_turn(run_context, self)
        return [*await super().get_all_tools(run_context), *self._bridge.mirror.tools()]


def function_tools(
    session: Session[Any], *, realtime_model: RealtimeModel | None = None
) -> list[Tool]:
    """Give the tools that a session offers now, for any kind of agent. The list stays fixed.

    Args:
        session: An open session, or a runtime.
        realtime_model: For a `RealtimeAgent`, its runner's model. Only that knows which calls are
            of one response.
    """
    bridge = _Bridge(session)
    if realtime_model is not None:
        realtime_model.add_listener(bridge)
    return [*bridge.mirror.tools()]


class _Step(NamedTuple):
    """Where a run is now."""

    usage: Usage  # A run has no id, but shares this with its calls. Held so that its `id` is too.
    received: Received  # This turn's. Earlier turns are left to `keep_results`.
    turn: Turn


class _Bridge(RealtimeModelListener):
    def __init__(self, session: Session[Any]) -> None:
        self.mirror = Mirror(session, self._convert)
        self._session = session
        self._runs = Recent[_Step]()  # By the `id` of their usage.
        self._response = Turn()  # A realtime model's latest.
        self._responses = Recent[Turn]()  # By call id.

    def begin_turn(self, run: RunContextWrapper[Any], agent: object) -> bool:
        """Serves as `is_enabled`: the SDK asks between turns, and tells a tool nothing else."""
        self._runs[id(run.usage)] = _Step(run.usage, Received(self._session), Turn())
        return True

    async def on_event(self, event: RealtimeModelEvent) -> None:
        if event.type == "turn_started":
            self._response = Turn()
        elif event.type == "function_call":
            self._responses[event.call_id] = self._response

    def _convert(self, declared: Declared) -> FunctionTool:
        tool, name, schema = declared

        async def needs_approval(_: object, arguments: dict[str, Any], __: str) -> bool:
            return self._session.needs_approval(name, arguments)

        async def invoke(ctx: ToolContext[Any], arguments: str) -> object:
            call_id, approved = ctx.tool_call_id, None
            if tool.needs_approval:  # Getting here is no consent: only a recorded decision is.
                approved = ctx.is_tool_approved(ctx.qualified_tool_name, call_id)
            cut_off = ctx.tool_call is not None and ctx.tool_call.status == "incomplete"
            call = ToolCall(name, arguments, call_id, cut_off, approved)
            return await self._run(call, ctx, _has_timeout(native, ctx))

        native = FunctionTool(
            name,
            tool.description,
            schema,
            invoke,
            strict_json_schema=False,  # Strict mode cannot express every schema.
            is_enabled=self.begin_turn,
            needs_approval=needs_approval if tool.needs_approval else False,
        )
        return native

    async def _run(self, call: ToolCall, ctx: ToolContext[Any], has_timeout: bool) -> object:
        step = self._runs.get(id(ctx.usage))
        received = step.received if step else Received(self._session)
        if has_timeout:  # The run may go on after a cancel, so that is of this call alone.
            received = Received(self._session, received)
        turn = self._responses.pop(call.call_id, step.turn if step else None)
        return _output(await received.reply(self._session.submit(call, turn=turn)))


def _has_timeout(tool: FunctionTool, ctx: ToolContext[Any]) -> bool:
    """Whether the host has set one on the tool, or on a copy of it that the agent has."""
    tools = [tool, *(ctx.agent.tools if ctx.agent else ())]
    return any(
        isinstance(each, FunctionTool) and each.name == tool.name and each.timeout_seconds
        for each in tools
    )


def _output(result: ToolResult) -> object:
    output = openai_responses.render([result])[0]["output"]
    return output if isinstance(output, str) else [_part(part) for part in output]


def _part(part: dict[str, Any]) -> ToolOutputText | ToolOutputImage | ToolOutputFileContent:
    match part["type"]:
        case "input_text":
            return ToolOutputText(text=part["text"])
        case "input_image":
            return ToolOutputImage(image_url=part["image_url"])
        case "input_file":
            return ToolOutputFileContent(file_data=part["file_data"], filename=part["filename"])
        case _:  # The SDK has no output type for audio.
            mime_type = part["audio_url"].removeprefix("data:").partition(";")[0]
            return ToolOutputText(text=Texts().unsent.format(kind="audio", mime_type=mime_type))
