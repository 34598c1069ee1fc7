"""One toolrt tool as a LangChain tool, with LangGraph's interrupts and streams."""

from contextvars import ContextVar
from dataclasses import replace
from typing import Annotated, Any, Literal, NoReturn, NotRequired

from pydantic import BaseModel, InstanceOf
from typing_extensions import TypedDict

from toolrt import CallHandle, CallProgress, Session, Status, ToolCall, ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._langchain_history import turn_of, was_cut_off
from toolrt.bridges._relay import Declared, Recent, Relay, RunTurn, text_of

with requires_extra("langchain"):
    from langchain_core.messages import AIMessage
    from langchain_core.messages.tool import ToolOutputMixin
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.config import get_config, get_stream_writer
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt import InjectedState
    from langgraph.runtime import get_runtime
    from langgraph.types import interrupt

# `arun` knows the call's id, but hands `_arun` only the arguments.
_call: ContextVar[tuple[ToolCall, AIMessage | None, str]] = ContextVar("toolrt.bridges.langchain")


class Decision(TypedDict):
    """What resumes an approval, as in LangChain's `HumanInTheLoopMiddleware`."""

    type: Literal["approve", "reject"]
    message: NotRequired[str]


class _Injected(BaseModel):
    """What a `ToolNode` adds to the model's arguments."""

    toolrt_state: Annotated[Any, InjectedState] = None


class GraphRelay(Relay["SessionTool"]):
    """LangGraph resumes a node by running all of it again. This keeps a call from running twice."""

    def __init__(self, session: Session[Any]) -> None:
        super().__init__(session, self._convert_tool)
        # By node run, call id and name, oldest first. None marks a body that has paused the graph:
        # it has to run again, or the answers to its interrupts would go to other calls.
        self._handles = Recent[tuple[object, CallHandle] | None]()

    async def run(self, call: ToolCall, message: AIMessage | None) -> ToolResult:
        node = _node_run()
        if node is None:
            return await self.reply(self.session.submit(call), None)
        write, turn = get_stream_writer(), self._turn(message)

        def report(event: CallProgress) -> None:
            header = {"type": "tool_progress", "tool_call_id": event.call_id, "name": call.name}
            write(header | {"message": event.message, "done": event.done, "total": event.total})

        key = node, call.call_id or "", call.name
        earlier = self._handles.get(key)
        if earlier is not None and earlier[0] == call.arguments:
            result = await self.reply(earlier[1], turn, report)
            if isinstance(result.exception, GraphBubbleUp):
                self._handles[key] = None
            elif result.status not in (Status.CANCELLED, Status.OVERLOADED):
                return result
        has_paused = key in self._handles and self._handles[key] is None
        handle = self.session.submit(call, turn=None if has_paused else turn)
        if call.call_id and not has_paused:
            self._handles[key] = call.arguments, handle
        return await self.reply(handle, turn, report)

    def _turn(self, message: AIMessage | None) -> RunTurn | None:
        if message is None:
            return None
        # A message may be run again, from a cache or in a fork, but not from the same checkpoint.
        step = get_runtime().execution_info
        return self.turns.setdefault(
            (step and step.checkpoint_id, message.id or id(message)), RunTurn()
        )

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
        may_ask = not cut_off and _node_run() is not None
        # Before any await: the calls of one node get their answers in the order that they ask.
        if may_ask and self.relay.session.needs_approval(self.name, tool_input):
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
        result = await self.relay.run(call, message)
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
