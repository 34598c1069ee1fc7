"""A session's tools in LiveKit Agents: `Agent(tools=[SessionToolset(session)])`."""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from toolrt import CallHandle, Session, Status, ToolCall, ToolFlag, ToolResult, Turn
from toolrt._extras import requires_extra
from toolrt.bridges._livekit_text import as_sent, keep_repaired_text
from toolrt.bridges._recent import Recent
from toolrt.bridges._shared import Declared, Mirror, text_of
from toolrt.bridges._voice import Approver, decided, results_of
from toolrt.providers import openai_chat

with requires_extra("livekit"):
    from livekit.agents import Agent, RunContext, llm
    from livekit.agents.voice import SpeechHandle

__all__ = ["SessionToolset", "run_context"]

_context: ContextVar[RunContext[Any]] = ContextVar("toolrt.bridges.livekit")


class SessionToolset(llm.Toolset):
    """The tools that a session offers at each moment. It does not open or close the session.

    Args:
        session: An open session, or a runtime.
        approve: Asks a person about a call that needs approval. Without it, none runs.
        id: Tells this toolset from an agent's others.
    """

    def __init__(
        self, session: Session[Any], *, approve: Approver | None = None, id: str = "toolrt"
    ) -> None:
        self._session = session
        self._mirror = Mirror(session, self._convert)
        self._approve = approve
        self._turns = Recent[Turn]()  # By speech and step, which is one response of the model.
        keep_repaired_text()
        super().__init__(id=id)

    @property
    def tools(self) -> Sequence[llm.Tool]:
        return self._mirror.tools()

    def _convert(self, declared: Declared) -> llm.Tool:
        tool, name, schema = declared
        cancellable = ToolFlag.CANCELLABLE in tool.flags
        flags = llm.ToolFlag.CANCELLABLE if cancellable else llm.ToolFlag.NONE
        if ToolFlag.IGNORE_ON_ENTER in tool.flags:
            flags |= llm.ToolFlag.IGNORE_ON_ENTER

        # LiveKit finds both parameters by inspection: one by its name, one by its type.
        async def run(raw_arguments: dict[str, Any], ctx: RunContext[Any]) -> object:
            call = ToolCall(name, as_sent(raw_arguments), ctx.function_call.call_id)
            return _output(await self._run(call, ctx, cancellable))

        raw_schema = {"name": name, "description": tool.description, "parameters": schema}
        return llm.function_tool(run, raw_schema=raw_schema, flags=flags)

    async def _run(self, call: ToolCall, ctx: RunContext[Any], cancellable: bool) -> ToolResult:
        """Pass on each result but the final one, and give that."""
        _context.set(ctx)  # LiveKit gives each call a task, so there is nothing to restore.
        speech = ctx.speech_handle
        turn = self._turns.setdefault((speech.id, speech.num_steps), Turn())
        call = await decided(self._session, call, self._approve)
        handle = self._session.submit(call, turn=turn)
        # A spoken "yes" interrupts the speech that asked, and must not cancel what it approves.
        stoppable = cancellable and not (call.approved and speech.interrupted)
        replied = _interrupt_with(speech, handle) if stoppable else None
        background = False
        try:
            async with results_of(handle) as results:
                while not (result := await anext(results)).final:
                    background = True
                    _settle(replied)
                    await ctx.update(_text(result), template="{message}")
        except asyncio.CancelledError:
            if not cancellable:
                raise
            # LiveKit would record an empty success, also for a call that has committed.
            handle.interrupt()
            result = await handle.result()
            if background and result.status is Status.CANCELLED:
                raise
        finally:
            _settle(replied)
        return result


def run_context() -> RunContext[Any]:
    """Give LiveKit's own context of the call, from inside a tool's body."""
    try:
        return _context.get()
    except LookupError:
        raise RuntimeError("run_context() works only in a tool that LiveKit called.") from None


_watchers: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


def _interrupt_with(speech: SpeechHandle, handle: CallHandle) -> asyncio.Future[None]:
    """Stop the call if the speech is interrupted before the returned future is settled."""
    replied: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def watch() -> None:
        await speech.wait_if_not_interrupted([replied])
        if not replied.done():
            handle.interrupt()

    watcher = asyncio.create_task(watch())
    _watchers.add(watcher)
    watcher.add_done_callback(_watchers.discard)
    return replied


def _settle(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)


def _output(result: ToolResult) -> object:
    if isinstance(result.exception, llm.StopResponse | llm.ToolError):
        raise result.exception
    if result.is_error:
        raise llm.ToolError(_text(result))
    output = result.output
    items = output if isinstance(output, tuple) else (output,)
    if output is None or any(isinstance(item, Agent | llm.ToolResult) for item in items):
        return output  # These steer the conversation: a handoff, or no reply.
    return _text(result)


def _text(result: ToolResult) -> str:
    if not result.parts:
        return text_of(result)
    # An output holds only text, so say what was left out.
    alone = ToolResult(result.call_id, result.name, Status.OK, result.content, parts=result.parts)
    return str(openai_chat.render([alone], media=False)[0]["content"])
