"""One toolrt tool as a LangChain tool, with LangGraph's interrupts and streams."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Literal, NoReturn, NotRequired

from pydantic import InstanceOf
from typing_extensions import TypedDict

from toolrt import CallHandle, CallProgress, Session, Status, ToolCall, ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._relay import Declared, Relay, text_of

with requires_extra("langchain"):
    from langchain_core.messages.tool import ToolOutputMixin
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.config import get_config, get_stream_writer
    from langgraph.errors import GraphBubbleUp
    from langgraph.types import interrupt

_MAX_REPLAYABLE = 256

# `arun` knows the call's id, but hands `_arun` only the arguments.
_call: ContextVar[tuple[ToolCall, str]] = ContextVar("toolrt.bridges.langchain")


class Decision(TypedDict):
    """What resumes an approval, as in LangChain's `HumanInTheLoopMiddleware`."""

    type: Literal["approve", "reject"]
    message: NotRequired[str]


class GraphRelay(Relay["SessionTool"]):
    """LangGraph resumes a node by running all of it again. This keeps a call from running twice."""

    def __init__(self, session: Session[Any]) -> None:
        super().__init__(session, self._convert_tool)
        # By node run, call id and name, oldest first. None marks a body that has paused the graph:
        # it has to run again, or the answers to its interrupts would go to other calls.
        self._handles: dict[tuple[str, str, str], tuple[object, CallHandle] | None] = {}

    async def run(self, call: ToolCall) -> ToolResult:
        node = _node_run()
        if node is None:
            return await self.reply(self.submit(call))
        write = get_stream_writer()

        def report(event: CallProgress) -> None:
            header = {"type": "tool_progress", "tool_call_id": event.call_id, "name": call.name}
            write(header | {"message": event.message, "done": event.done, "total": event.total})

        key = node, call.call_id or "", call.name
        earlier = self._handles.get(key)
        if earlier is not None and earlier[0] == call.arguments:
            result = await self.reply(earlier[1], report)
            if isinstance(result.exception, GraphBubbleUp):
                self._handles[key] = None
            elif result.status not in (Status.CANCELLED, Status.OVERLOADED):
                return result
        handle = self.submit(call)
        if call.call_id and (key not in self._handles or self._handles[key] is not None):
            self._handles[key] = call.arguments, handle
            if len(self._handles) > _MAX_REPLAYABLE:
                del self._handles[next(iter(self._handles))]
        return await self.reply(handle, report)

    def _convert_tool(self, declared: Declared) -> "SessionTool":
        tool, name, schema = declared
        return SessionTool(
            name=name,
            description=tool.description,
            args_schema=schema,
            handle_tool_error=True,
            relay=self,
        )


class SessionTool(BaseTool):
    relay: InstanceOf[GraphRelay]

    async def arun(self, tool_input: str | dict[str, Any], *args: Any, **options: Any) -> Any:
        call, reason = ToolCall(self.name, tool_input, options.get("tool_call_id")), ""
        # Before any await: the calls of one node get their answers in the order that they ask.
        if self.relay.session.needs_approval(self.name, tool_input) and _node_run() is not None:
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
        token = _call.set((call, reason))
        try:
            return await super().arun(tool_input, *args, **options)
        finally:
            _call.reset(token)

    async def _arun(self, /, *_: Any, **__: Any) -> Any:
        call, reason = _call.get()
        result = await self.relay.run(call)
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


def _node_run() -> str | None:
    """Name the run of the node that is calling, which a resume keeps. None outside a graph."""
    try:
        return get_config().get("metadata", {}).get("langgraph_checkpoint_ns")
    except RuntimeError:
        return None
