"""A session's tools in LangChain and LangGraph: `SessionMiddleware`, or `session_tools`."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from toolrt import Session
from toolrt._extras import requires_extra
from toolrt.bridges._langchain_history import call_ids, unheard, with_answers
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
    from langchain_core.messages import ToolMessage
    from langchain_core.tools import BaseTool
    from langgraph.types import Command

__all__ = ["SessionMiddleware", "session_tools"]

_Answer: TypeAlias = ToolMessage | Command[Any]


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
        messages = state["messages"]
        updates = unheard(self._relay.take_updates(lambda: call_ids(messages)), messages)
        return {"messages": openai_chat.render(updates, calls=[])} if updates else None

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        ours = self._relay.tools()
        self._offered = {tool.name: tool for tool in ours}
        others = [tool for tool in request.tools if not self._owns(tool)]
        messages = with_answers(request.messages, self._offered)
        return await handler(request.override(tools=[*others, *ours], messages=messages))

    def awrap_tool_call(  # type: ignore[override]
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Answer]]
    ) -> Awaitable[_Answer]:
        # Not `async def`: LangChain's tracing wrapper would then visit a thread first, even with
        # tracing off, and the calls of one turn would reach the session in any order.
        if request.tool is None and (tool := self._offered.get(request.tool_call["name"])):
            request = request.override(tool=tool)
        return handler(request)

    def _owns(self, tool: object) -> bool:
        return isinstance(tool, SessionTool) and tool.relay is self._relay
