"""Everything that the bridge needs from LiveKit and that has no public name there."""

import asyncio
import inspect
import json
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from toolrt._extras import requires_extra
from toolrt.bridges._shared import Setting, require
from toolrt.providers import call_finished

with requires_extra("livekit"):
    from livekit.agents import Agent, AgentSession, RunContext, llm
    from livekit.agents.llm import utils
    from livekit.agents.voice import agent as agent_module
    from livekit.agents.voice.agent_activity import AgentActivity

# LiveKit parses a call's text, and then makes the call's task, which so inherits this.
_parsed: ContextVar[tuple[str, dict[str, Any]]] = ContextVar("toolrt: LiveKit's arguments")
starting: ContextVar[AgentSession[Any] | None] = ContextVar("toolrt: LiveKit's start", default=None)


@cache
def keep_text() -> None:
    """Wrap LiveKit's parser, once for the process. Its results and errors stay the same.

    It turns `{"euros": 10`, cut off from 1000, into a whole object, and then LiveKit overwrites
    the text before any tool is called.
    """
    parse = utils.parse_function_arguments

    @wraps(parse)
    def parse_and_keep(json_arguments: str) -> dict[str, Any]:
        arguments = parse(json_arguments)
        _parsed.set((json_arguments, arguments))
        return arguments

    utils.parse_function_arguments = parse_and_keep


def as_sent(ctx: RunContext[Any], name: str, given: dict[str, Any]) -> str | dict[str, Any]:
    """Give a call's arguments as the model wrote them. `given` is what LiveKit made of them."""
    if (parsed := _parsed.get(None)) is not None:
        text, arguments = parsed
        if ctx.function_call.name != name:  # Through a proxy, whose own text holds these.
            return given if call_finished(None, text) else text
        if ctx.function_call.arguments in (text, json.dumps(arguments, default=str)):
            return text
    raise RuntimeError(
        f"{name} was not run: toolrt could not see its arguments as the model sent them, so they "
        "may have been cut off. This version of LiveKit may be too new for the bridge."
    )


def had_no_text(ctx: RunContext[Any]) -> bool:
    """Whether a realtime model was cut off before any arguments, which LiveKit reads as `{}`."""
    if ctx.function_call.arguments != "{}":
        return False
    try:
        on_server = ctx.session.current_agent.realtime_llm_session.chat_ctx
    except RuntimeError:  # A text model, whose plugin passes on only what it takes as finished.
        return False
    return getattr(on_server.get_by_id(ctx.function_call.id), "arguments", None) == ""


def add_to_agents(find: Callable[[Agent], list[llm.Toolset]]) -> None:
    """Give each new `Agent` these toolsets, where LiveKit finds its `function_tool` methods."""
    find_own = agent_module.find_function_tools  # type: ignore[attr-defined]

    @wraps(find_own)
    def find_all(agent: Agent) -> list[Any]:
        return [*find_own(agent), *find(agent)]

    agent_module.find_function_tools = find_all  # type: ignore[attr-defined, assignment]


@cache
def note_starts() -> None:
    """Wrap the setup of an agent's toolsets, once for the process, so that they know `starting`."""
    require(
        "LiveKit",
        "_setup_toolsets" in inspect.unwrap(AgentActivity.start).__code__.co_names
        and "_activity_lock" in inspect.unwrap(AgentSession.__init__).__code__.co_names
        and "inline_task" in inspect.signature(agent_module._set_activity_task_info).parameters,
    )
    set_up = AgentActivity._setup_toolsets

    @wraps(set_up)
    async def set_up_for(activity: AgentActivity) -> None:
        with Setting(starting, activity.session):
            await set_up(activity)

    AgentActivity._setup_toolsets = set_up_for  # type: ignore[method-assign, assignment]


def act_as_tool(ctx: RunContext[Any]) -> None:
    """Mark the current task as the call's, which `AgentTask` and speech look for."""
    task = asyncio.current_task()
    assert task is not None
    agent_module._set_activity_task_info(
        task, function_call=ctx.function_call, speech_handle=ctx.speech_handle, inline_task=True
    )


async def wait_for_handoff(voice: AgentSession[Any]) -> None:
    async with voice._activity_lock:
        pass
