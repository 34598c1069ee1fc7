"""A session's tools in a Pipecat pipeline: `attach(session, llm, context)`."""

import asyncio
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from toolrt import CallHandle, Session, Status, ToolCall, ToolResult, Turn
from toolrt._extras import requires_extra
from toolrt.bridges._pipecat_schema import inlined_properties
from toolrt.bridges._recent import Recent
from toolrt.bridges._shared import Declared, Mirror, text_of
from toolrt.bridges._voice import Approver, decided, results_of
from toolrt.providers import openai_chat

with requires_extra("pipecat"):
    from pipecat.adapters.llm.schemas.direct_function import tool_options
    from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
    from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
    from pipecat.frames.frames import (
        Frame,
        FunctionCallFromLLM,
        FunctionCallResultProperties,
        FunctionCallsStartedFrame,
        InterruptionFrame,
        LLMContextFrame,
        LLMFullResponseEndFrame,
        LLMMessagesAppendFrame,
        LLMSetToolsFrame,
    )
    from pipecat.processors.aggregators.llm_context import LLMContext
    from pipecat.services.llm_service import FunctionCallParams, LLMService

__all__ = ["attach"]

# These hand over a response's calls one by one, and mark the end of every response. The other
# speech-to-speech services mark only the end of speech, which may follow several responses.
_REALTIME_SERVICES = frozenset(
    f"pipecat.services.{name}.llm"
    for name in ("openai.realtime", "inworld.realtime", "xai.realtime")
)


def attach(
    session: Session[Any],
    llm: LLMService[Any],
    context: LLMContext,
    *,
    approve: Approver | None = None,
) -> None:
    """Keep the session's tools in the context beside its own, and pass on interruptions.

    Args:
        session: An open session, or a runtime.
        llm: The service whose model calls the tools.
        context: The pipeline's context.
        approve: Asks a person about a call that needs approval. Without it, none runs.
    """
    bridge = _Bridge(session, llm, approve)
    bridge.offer(context)
    llm.add_event_handler("on_before_process_frame", bridge.on_input)
    if bridge.is_realtime:  # Frames keep the order of a call and its response's end; events do not.
        llm.add_event_handler("on_before_push_frame", bridge.on_realtime_output)
    else:  # Hearing every frame would cost more.
        llm.add_event_handler("on_function_calls_started", bridge.on_calls)


class _Bridge:
    def __init__(
        self, session: Session[Any], llm: LLMService[Any], approve: Approver | None
    ) -> None:
        self.is_realtime = any(cls.__module__ in _REALTIME_SERVICES for cls in type(llm).__mro__)
        self._session = session
        self._mirror = Mirror(session, self._convert)
        self._approve = approve
        self._unreplied: set[CallHandle] = set()
        self._unfinished = 0  # The unreplied calls, and those in the background.
        self._turn = Turn()  # Of the response that the model is giving, or gave last.
        self._turns = Recent[Turn]()  # By id, from a call's announcement to its handover.

        # An endless timeout costs a task for each call, so it is set only to override another.
        # The service has no public name for its own; without the private one, assume the worst.
        timeout = math.inf if getattr(llm, "_function_call_timeout_secs", True) else None

        # Pipecat's own interruption and timeout would drop the result of a call that goes on.
        @tool_options(cancel_on_interruption=False, timeout_secs=timeout)  # type: ignore[untyped-decorator]
        async def handler(params: FunctionCallParams) -> None:
            await self._run(params)

        self._handler = handler

    def offer(self, context: LLMContext) -> bool:
        """Bring the context's tools up to date. Gives whether that changed them."""
        self._context = context  # Some services give a call none.
        old = context.tools if isinstance(context.tools, ToolsSchema) else ToolsSchema([])
        ours = self._mirror.tools()
        if ours == [tool for tool in old.standard_tools if tool.handler is self._handler]:
            return False
        # A direct function is listed twice, and its schema alone would lose the function.
        direct = {wrapper.name: wrapper.function for wrapper in old.direct_functions}
        others = {
            tool.name: direct.get(tool.name, tool)
            for tool in old.standard_tools
            if tool.handler is not self._handler
        }
        if clashes := sorted(others.keys() & {tool.name for tool in ours}):
            raise ValueError(f"The context already has tools named {clashes}. Rename them.")
        context.set_tools(ToolsSchema([*others.values(), *ours], old.custom_tools))
        return True

    async def on_input(self, llm: LLMService[Any], frame: Frame) -> None:
        if isinstance(frame, InterruptionFrame):
            self._turn = Turn()
            for handle in list(self._unreplied):
                handle.interrupt()
        elif isinstance(frame, LLMContextFrame):
            if not self.is_realtime:  # There, a result brings one in the middle of a response.
                self._turn = Turn()
            if self.offer(frame.context):  # A speech-to-speech service has to be told.
                await llm.queue_frame(LLMSetToolsFrame(tools=frame.context.tools))

    async def on_realtime_output(self, _: LLMService[Any], frame: Frame) -> None:
        if isinstance(frame, FunctionCallsStartedFrame):
            self._assign(frame.function_calls)
        elif isinstance(frame, LLMFullResponseEndFrame):
            self._turn = Turn()

    def on_calls(self, _: LLMService[Any], calls: Sequence[FunctionCallFromLLM]) -> None:
        if not self._unreplied:  # Else the model has had no answer, so it is the same response.
            self._turn = Turn()
        self._assign(calls)

    def _assign(self, calls: Sequence[FunctionCallFromLLM]) -> None:
        for call in calls:
            self._turns[call.tool_call_id] = self._turn

    def _convert(self, declared: Declared) -> FunctionSchema:
        tool, name, schema = declared
        properties, required = inlined_properties(schema), schema.get("required", [])
        return FunctionSchema(name, tool.description, properties, required, self._handler)

    async def _run(self, params: FunctionCallParams) -> None:
        call = ToolCall(params.function_name, params.arguments, params.tool_call_id)
        turn = self._turns.pop(params.tool_call_id, None)
        call = await decided(self._session, call, self._approve)
        handle = self._session.submit(call, turn=turn)
        self._unreplied.add(handle)
        self._unfinished += 1
        try:
            async with results_of(handle) as results:
                async for result in results:
                    self._unreplied.discard(handle)
                    await self._deliver(params, result)
        except asyncio.CancelledError:
            handle.interrupt()
            raise
        finally:
            self._unreplied.discard(handle)
            self._unfinished -= 1

    async def _deliver(self, params: FunctionCallParams, result: ToolResult) -> None:
        properties = FunctionCallResultProperties(is_final=result.final)
        if result.status is Status.CANCELLED:
            properties.run_llm = False  # Whoever cancelled it speaks next.
        elif not self._unreplied and self._unfinished > 1:
            properties.run_llm = True  # Pipecat would wait for those in the background too.
        if not result.parts:
            await params.result_callback(_payload(result), properties=properties)
            return

        # A result holds only JSON, so images follow in a message of their own.
        output, *attachments = openai_chat.render([replace(result, first=True, parent=None)])

        async def add_images() -> None:
            self._context.add_messages(attachments)
            if not self._unreplied:
                await params.llm.push_frame(LLMMessagesAppendFrame([], run_llm=True))

        if attachments:
            properties.run_llm, properties.on_context_updated = False, add_images
        await params.result_callback({"output": output["content"]}, properties=properties)


def _payload(result: ToolResult) -> dict[str, Any]:
    """Pipecat has no error flag, and encodes a result as JSON even if it is JSON already."""
    value = text_of(result)
    if result.status is Status.OK and not isinstance(result.output, str):
        with suppress(ValueError):  # The content was cut, or is a notice.
            value = json.loads(value)
    return {"error" if result.is_error else "output": value}
