"""One toolrt tool as a LangChain tool, with LangGraph's interrupts."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn, NotRequired

from pydantic import BaseModel, InstanceOf
from typing_extensions import TypedDict

from toolrt import ToolCall
from toolrt._extras import requires_extra
from toolrt.bridges._langchain_calls import GraphCalls, node_run
from toolrt.bridges._langchain_history import turn_of, was_cut_off
from toolrt.bridges._shared import Declared, text_of

with requires_extra("langchain"):
    from langchain_core.messages import AIMessage
    from langchain_core.messages.tool import ToolOutputMixin
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt import InjectedState
    from langgraph.types import interrupt

# `arun` knows the call's id, but hands `_arun` only the arguments. So this carries the call, the
# message that made it, and a person's reason for refusing it.
_call: ContextVar[tuple[ToolCall, AIMessage | None, str]] = ContextVar("toolrt.bridges.langchain")


class Decision(TypedDict):
    """What resumes an approval, as in LangChain's `HumanInTheLoopMiddleware`."""

    type: Literal["approve", "reject"]
    message: NotRequired[str]


class _Injected(BaseModel):
    """What a `ToolNode` adds to the model's arguments."""

    toolrt_state: Annotated[Any, InjectedState] = None


class SessionTool(BaseTool):
    calls: InstanceOf[GraphCalls]

    def get_input_schema(self, config: RunnableConfig | None = None) -> type[BaseModel]:
        return _Injected  # The model is shown `args_schema`.

    async def arun(self, tool_input: str | dict[str, Any], *args: Any, **options: Any) -> Any:
        call_id, message, reason = options.get("tool_call_id"), None, ""
        if isinstance(tool_input, dict):
            tool_input = dict(tool_input)
            message = turn_of(call_id, tool_input.pop("toolrt_state", None))
        # LangChain completes cut-off JSON, which turns "amount": 1000 into 10.
        cut_off = message is not None and was_cut_off(call_id, message)
        call = ToolCall(self.name, tool_input, call_id, cut_off)
        may_ask = not cut_off and node_run() is not None
        # Before any await: the calls of one node get their answers in the order that they ask.
        if may_ask and self.calls.session.needs_approval(self.name, tool_input):
            request = {
                "type": "tool_approval",
                "tool_call_id": call.call_id,
                "name": self.name,
                "args": tool_input,
                "description": self.description,
            }
            decision = interrupt(request, response_schema=Decision)
            call = replace(call, approved=decision["type"] == "approve")
            reason = "" if call.approved else decision.get("message", "")
        token = _call.set((call, message, reason))
        try:
            return await super().arun(tool_input, *args, **options)
        finally:
            _call.reset(token)

    async def _arun(self, /, *_: Any, **__: Any) -> Any:
        call, message, reason = _call.get()
        result = await self.calls.run(call, message)
        if isinstance(result.exception, GraphBubbleUp | ToolException):
            raise result.exception
        if result.is_error:
            raise ToolException(f"{text_of(result)}\n{reason}" if reason else text_of(result))
        if isinstance(result.output, ToolOutputMixin):  # A `Command` or a `ToolMessage`.
            return result.output
        if not result.parts:
            return text_of(result)
        blocks: list[dict[str, Any]] = [{"type": "text", "text": text_of(result)}]
        for part in result.parts:
            named = {"filename": part.name} if part.name and part.kind == "file" else {}
            blocks.append(
                {"type": part.kind, "base64": part.base64, "mime_type": part.mime_type, **named}
            )
        return blocks

    def _run(self, /, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{self.name} runs on an event loop: use ainvoke or astream.")


def convert(calls: GraphCalls, declared: Declared) -> SessionTool:
    tool, name, schema = declared
    return SessionTool(
        name=name,
        description=tool.description,
        args_schema=schema,
        handle_tool_error=True,
        calls=calls,
    )
