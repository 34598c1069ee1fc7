"""Passes a graph's calls to the session, with their turn, their run and a stream for progress."""

from typing import Any

from toolrt import CallHandle, CallProgress, Session, Status, ToolCall, ToolResult, Turn
from toolrt._extras import requires_extra
from toolrt.bridges._received import Received
from toolrt.bridges._recent import Recent

with requires_extra("langchain"):
    from langchain_core.messages import AIMessage
    from langgraph.config import get_config
    from langgraph.errors import GraphBubbleUp
    from langgraph.runtime import Runtime, get_runtime


class GraphCalls:
    """LangGraph resumes a node by running all of it again. This keeps a call from running twice."""

    def __init__(self, session: Session[Any]) -> None:
        self.session = session
        self._runs = Recent[Received]()  # By `Runtime.control`, of which each run has its own.
        self._steps = Recent[Received]()  # By that and checkpoint.
        self._turns = Recent[Turn]()  # By checkpoint and message.
        # Arguments and handle, by node run, call id and name. None marks a body that has paused
        # the graph: it has to run again, or the answers to its interrupts would go to other calls.
        self._handles = Recent[tuple[object, CallHandle] | None]()

    def received(self, graph: Runtime[Any]) -> Received:
        """Give the record of the results that this run of the graph has been given."""
        if graph.control is None:  # A node that is invoked outside a graph.
            return Received(self.session)
        return self._runs.setdefault(graph.control, Received(self.session))

    def forget(self, graph: Runtime[Any]) -> None:
        self._runs.pop(graph.control, None)

    async def run(self, call: ToolCall, message: AIMessage | None) -> ToolResult:
        if (node := node_run()) is None:
            return await Received(self.session).reply(self.session.submit(call))
        graph = get_runtime()
        key = node, call.call_id or "", call.name
        earlier = self._handles.get(key)
        if earlier is not None and earlier[0] == call.arguments:
            result = await self._reply(earlier[1], call.name, message, graph)
            if isinstance(result.exception, GraphBubbleUp):
                self._handles[key] = None
            elif result.status not in (Status.CANCELLED, Status.OVERLOADED):
                return result
        has_paused = key in self._handles and self._handles[key] is None
        handle = self.session.submit(call, turn=None if has_paused else self._turn(message, graph))
        if call.call_id and not has_paused:
            self._handles[key] = call.arguments, handle
        return await self._reply(handle, call.name, message, graph)

    def _turn(self, message: AIMessage | None, graph: Runtime[Any]) -> Turn | None:
        if message is None:
            return None
        # A message may be run again, from a cache or in a fork, but not from the same checkpoint.
        step = graph.execution_info
        key = step and step.checkpoint_id, message.id or id(message)
        return self._turns.setdefault(key, Turn())

    async def _reply(
        self, handle: CallHandle, name: str, message: AIMessage | None, graph: Runtime[Any]
    ) -> ToolResult:
        def report(event: CallProgress) -> None:
            header = {"type": "tool_progress", "tool_call_id": event.call_id, "name": name}
            progress = {"message": event.message, "done": event.done, "total": event.total}
            graph.stream_writer(header | progress)

        # A cancel may be one tool's timeout, so it puts back no more than this step's results.
        received = Received(self.session, self.received(graph))
        if step := graph.execution_info:
            received = self._steps.setdefault((graph.control, step.checkpoint_id), received)
        return await received.reply(handle, report, message and message.id)


def node_run() -> str | None:
    """Name the run of the node that is calling, which a resume keeps. None outside a graph."""
    try:
        return get_config().get("metadata", {}).get("langgraph_checkpoint_ns")
    except RuntimeError:
        return None
