"""Follows each run and each realtime response of the OpenAI Agents SDK, which tells a tool neither.

Importing this module wraps `AgentRunner.run`, `AgentRunner.run_streamed` and
`RealtimeSession.on_event`, for the process.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, NamedTuple

from toolrt import ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._received import Run
from toolrt.bridges._shared import Setting, require

with requires_extra("openai-agents"):
    from agents import RunResult, RunResultStreaming
    from agents.realtime import RealtimeAgent, RealtimeModelEvent, RealtimeSession
    from agents.run import AgentRunner
    from agents.tool_context import ToolContext

current: ContextVar[Run | None] = ContextVar("toolrt.bridges.openai_agents", default=None)


def run_of(ctx: ToolContext[Any], is_approved: bool) -> Run | None:
    """Give the run that has made a call. None if the host has invoked the tool by itself."""
    require("OpenAI Agents", hasattr(RunResultStreaming, "_cancel_mode"))
    run = current.get()
    # A realtime session runs an approved call from the host's own task.
    is_live = isinstance(ctx.agent, RealtimeAgent) and not is_approved
    if run is None and (ctx.turn_input or is_live):
        raise RuntimeError(
            "toolrt cannot follow this run, so it could lose or repeat a call. Import "
            "toolrt.bridges.openai_agents before the run starts. If you do, toolrt does not "
            "support this runner, or this version of the SDK."
        )
    return run


class Items(NamedTuple):
    """A `History`. Items may have no id, so `after` counts the earlier answers to a call id."""

    items: Sequence[Any]

    def call_ids(self) -> set[str | None]:
        return {item.get("call_id") for item in self.items}

    def answers(self, call_id: str) -> int:
        return sum(
            item.get("call_id") == call_id and item.get("type") == "function_call_output"
            for item in self.items
        )

    def end(self) -> str:
        return ""  # An update is in the host's own list, which a failed run does not take from it.

    def holds(self, result: ToolResult) -> bool:
        return str(result.after).isdigit() and self.answers(result.call_id) > int(str(result.after))


def _follow_runs() -> None:
    run, run_streamed, on_event = (
        AgentRunner.run,
        AgentRunner.run_streamed,
        RealtimeSession.on_event,
    )

    @wraps(run)
    async def follow(*args: Any, **options: Any) -> RunResult:
        with Setting(current, followed := Run(current.get())):
            try:
                result = await run(*args, **options)
                followed.commit()
            finally:
                followed.end()
        return result

    @wraps(run_streamed)
    def follow_stream(*args: Any, **options: Any) -> RunResultStreaming:
        def on_end(_: object) -> None:
            is_paused = result.interruptions or getattr(result, "_cancel_mode", "") == "after_turn"
            if result.final_output is not None or is_paused:
                followed.commit()
            followed.end()

        with Setting(current, followed := Run(current.get())):
            result = run_streamed(*args, **options)
        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(on_end)
        return result

    @wraps(on_event)
    async def follow_responses(session: RealtimeSession, event: RealtimeModelEvent) -> None:
        # The server keeps the history, so a response's results are never put back.
        if event.type == "turn_started":
            vars(session)["_toolrt_response"] = Run(followed=False)
        if event.type != "function_call":
            return await on_event(session, event)
        with Setting(current, vars(session).setdefault("_toolrt_response", Run(followed=False))):
            return await on_event(session, event)

    AgentRunner.run, AgentRunner.run_streamed = follow, follow_stream  # type: ignore[method-assign]
    RealtimeSession.on_event = follow_responses  # type: ignore[method-assign, assignment]


_follow_runs()
