"""A session's tools in LangChain and LangGraph: `SessionMiddleware`, or `session_tools`."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias, TypeVar

from toolrt import Session
from toolrt._extras import requires_extra
from toolrt.bridges._langchain_calls import GraphCalls
from toolrt.bridges._langchain_history import Messages, call_ids, with_answers
from toolrt.bridges._langchain_tool import SessionTool, convert
from toolrt.bridges._received import Received
from toolrt.bridges._shared import Mirror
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
    from langgraph.errors import GraphBubbleUp
    from langgraph.runtime import Runtime, get_runtime
    from langgraph.types import Command

__all__ = ["SessionMiddleware", "session_tools"]

_Answer: TypeAlias = ToolMessage | Command[Any]
_Outcome = TypeVar("_Outcome")


def session_tools(session: Session[Any]) -> list[BaseTool]:
    """Give the tools that a session offers now, for a `ToolNode`. The list stays fixed."""
    return [*Mirror(session, partial(convert, GraphCalls(session))).tools()]


class SessionMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Gives `create_agent` the tools that a session offers at each turn.

    Before each request to the model, it moves `session.take_updates()` into the history. If a
    request or a tool fails or is cancelled, every result that the run was given goes back there,
    unless the session is a runtime.
    """

    def __init__(self, session: Session[Any]) -> None:
        self._calls = GraphCalls(session)
        self._mirror = Mirror(session, partial(convert, self._calls))
        # Registered, because a `ToolNode` inspects any other tool anew on every call.
        self.tools = self._mirror.tools()
        self._offered = {tool.name: tool for tool in self.tools}

    async def abefore_model(
        self, state: AgentState[Any], runtime: Runtime[Any]
    ) -> dict[str, Any] | None:
        updates = self._calls.received(runtime).take_updates(Messages(state["messages"]))
        return {"messages": openai_chat.render(updates, calls=[])} if updates else None

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        # A retry or a resume comes straight here, with the results that the failure put back.
        received = self._calls.received(request.runtime)
        received.reclaim(Messages(request.state["messages"]))

        ours = self._mirror.tools()
        self._offered = {tool.name: tool for tool in ours}
        others = [tool for tool in request.tools if not self._owns(tool)]
        messages = with_answers(request.messages, self._offered)
        request = request.override(tools=[*others, *ours], messages=messages)
        response = await _or_put_back(handler(request), received)
        if not call_ids(response.result):  # The run is at its end.
            self._calls.forget(request.runtime)
        return response

    def awrap_tool_call(  # type: ignore[override]
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Answer]]
    ) -> Awaitable[_Answer]:
        # Not `async def`: LangChain's tracing wrapper would then visit a thread first, even with
        # tracing off, and the calls of one turn would reach the session in any order.
        if request.tool is None and (tool := self._offered.get(request.tool_call["name"])):
            request = request.override(tool=tool)
        return _or_put_back(handler(request), self._calls.received(get_runtime()))

    def _owns(self, tool: object) -> bool:
        return isinstance(tool, SessionTool) and tool.calls is self._calls


async def _or_put_back(step: Awaitable[_Outcome], received: Received) -> _Outcome:
    try:
        return await step
    except GraphBubbleUp:  # A pause or a jump, not a failure.
        raise
    except BaseException:
        received.put_back()
        raise
