"""A session's tools in LangChain and LangGraph: `SessionMiddleware`, or `session_tools`."""

from collections.abc import Awaitable, Callable, Container, Coroutine, Sequence
from typing import Any, TypeAlias

from toolrt import Session, ToolCall
from toolrt._extras import requires_extra
from toolrt.bridges._langchain_tool import GraphRelay, SessionTool
from toolrt.providers import openai_chat

with requires_extra("langchain"):
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ModelRequest,
        ModelResponse,
        ToolCallRequest,
    )
    from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
    from langchain_core.tools import BaseTool
    from langgraph.types import Command

__all__ = ["SessionMiddleware", "session_tools"]

_Answer: TypeAlias = ToolMessage | Command[Any]

_UNANSWERED = (
    "The run was interrupted before {name} answered. If the call had started, its result "
    "follows as tool data: do not call it again before then."
)
# How each provider's integration says that the model ran out of tokens.
_STOP_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_CUT_OFF = ("length", "max_tokens", "incomplete")


def session_tools(session: Session[Any]) -> list[BaseTool]:
    """Give the tools that a session offers now, for a `ToolNode`. The list stays fixed."""
    return [*GraphRelay(session).tools()]


class SessionMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Gives `create_agent` the tools that a session offers at each turn.

    Before each request to the model, it moves `session.take_updates()` into the history.
    """

    def __init__(self, session: Session[Any]) -> None:
        self._relay = GraphRelay(session)
        # Registered, because a `ToolNode` inspects any other tool anew on every call.
        self.tools = self._relay.tools()
        self._offered = {tool.name: tool for tool in self.tools}

    async def abefore_model(self, state: AgentState[Any], runtime: object) -> dict[str, Any] | None:
        updates = self._relay.take_updates(lambda: _call_ids(state["messages"]))
        return {"messages": openai_chat.render(updates, calls=[])} if updates else None

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        self._relay.next_turn()
        ours = self._relay.tools()
        self._offered = {tool.name: tool for tool in ours}
        others = [tool for tool in request.tools if not self._owns(tool)]
        messages = _answered(request.messages, self._offered)
        return await handler(request.override(tools=[*others, *ours], messages=messages))

    def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Answer]]
    ) -> Coroutine[Any, Any, _Answer]:
        # Not `async def`: LangChain's tracing wrapper would then visit a thread first, even with
        # tracing off, and the calls of one turn would reach the session in any order.
        return self._route(request, handler)

    async def _route(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Answer]]
    ) -> _Answer:
        name, call_id = request.tool_call["name"], request.tool_call["id"]
        if request.tool is None and name in self._offered:
            request = request.override(tool=self._offered[name])
        # LangChain completes cut-off JSON, which turns "amount": 1000 into 10.
        if self._owns(request.tool) and _was_cut_off(call_id, request.state["messages"]):
            result = await self._relay.session.call(ToolCall(name, None, call_id, incomplete=True))
            return ToolMessage(result.content, tool_call_id=call_id, name=name, status="error")
        return await handler(request)

    def _owns(self, tool: object) -> bool:
        return isinstance(tool, SessionTool) and tool.relay is self._relay


def _call_ids(messages: Sequence[AnyMessage]) -> set[str | None]:
    turns = (message for message in messages if isinstance(message, AIMessage))
    return {call["id"] for turn in turns for call in turn.tool_calls}


def _answered(messages: Sequence[AnyMessage], names: Container[str]) -> list[AnyMessage]:
    """Answer the calls that a cancelled run left open, which a provider would refuse."""
    answered = {message.tool_call_id for message in messages if isinstance(message, ToolMessage)}
    patched: list[AnyMessage] = []
    for message in messages:
        patched.append(message)
        for call in message.tool_calls if isinstance(message, AIMessage) else ():
            if call["id"] not in answered and call["name"] in names:
                text = _UNANSWERED.format(name=call["name"])
                patched.append(ToolMessage(text, tool_call_id=call["id"], name=call["name"]))
    return patched


def _was_cut_off(call_id: str | None, messages: Sequence[AnyMessage]) -> bool:
    """Whether this is the last call of a turn that ran out of tokens."""
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            reasons = (str(message.response_metadata.get(key)).lower() for key in _STOP_KEYS)
            is_last = [call["id"] for call in message.tool_calls[-1:]] == [call_id]
            return is_last and any(reason in _CUT_OFF for reason in reasons)
    return False
