"""A session's tools in the OpenAI Agents SDK: `SessionAgent(name=..., tool_session=session)`."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from toolrt import Session, ToolCall, ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._relay import Declared, Relay, RunTurn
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
    )
    from agents.tool_context import ToolContext

__all__ = ["SessionAgent", "function_tools"]

Context = TypeVar("Context")


@dataclass
class SessionAgent(Agent[Context]):
    """An `Agent` that has, beside its own tools, those that a session offers at each turn."""

    tool_session: Session[Any] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        self._relay = _relay_for(self.tool_session)

    async def get_all_tools(self, run_context: RunContextWrapper[Context]) -> list[Tool]:
        _begin_turn(self._relay, run_context)
        return [*await super().get_all_tools(run_context), *self._relay.tools()]


def function_tools(session: Session[Any]) -> list[Tool]:
    """Give the tools that a session offers now, for any kind of agent. The list stays fixed."""
    return [*_relay_for(session).tools()]


def _relay_for(session: Session[Any]) -> Relay[FunctionTool]:
    def convert(declared: Declared) -> FunctionTool:
        tool, name, schema = declared

        async def needs_approval(_: object, arguments: dict[str, Any], __: str) -> bool:
            return session.needs_approval(name, arguments)

        def is_enabled(run: RunContextWrapper[Any], _: object) -> bool:
            _begin_turn(relay, run)  # The SDK asks between turns, and tells a tool nothing else.
            return True

        async def invoke(ctx: ToolContext[Any], arguments: str) -> object:
            call_id, approved = ctx.tool_call_id, None
            if tool.needs_approval:  # Getting here is no consent: only a recorded decision is.
                approved = ctx.is_tool_approved(ctx.qualified_tool_name, call_id)
            cut_off = ctx.tool_call is not None and ctx.tool_call.status == "incomplete"
            call = ToolCall(name, arguments, call_id, cut_off, approved)
            turn = relay.turns.get(id(ctx.usage))
            return _output(await relay.reply(session.submit(call, turn=turn), turn))

        return FunctionTool(
            name,
            tool.description,
            schema,
            invoke,
            strict_json_schema=False,  # Strict mode cannot express every schema.
            is_enabled=is_enabled,
            needs_approval=needs_approval if tool.needs_approval else False,
        )

    relay = Relay(session, convert)
    return relay


def _begin_turn(relay: Relay[FunctionTool], run: RunContextWrapper[Any]) -> None:
    # A run has no id, but it shares its `usage` with its calls.
    relay.turns[id(run.usage)] = RunTurn()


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
