"""LiveKit's tool executor, with stand-ins that do nothing for the session and the speech."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from livekit.agents import RunContext, function_tool
from livekit.agents.llm import FunctionCall, ToolFlag, utils
from livekit.agents.voice.tool_executor import _ToolExecutor

from benchmarks.peers import Driver
from benchmarks.work import NAME

_SPEECH = SimpleNamespace(id="speech", interrupted=False, num_steps=1, allow_interruptions=True)


class _Session:
    _global_run_state = llm = None
    current_agent = SimpleNamespace(llm=None)

    def _tool_execution_updated(self, event):
        pass


def _dispatcher(tool, executor):
    session, has_policy = _Session(), tool.info.on_duplicate != "allow"

    async def dispatch(arguments, call_id):
        call = FunctionCall(id=call_id, call_id=call_id, name=NAME, arguments=arguments)
        context = RunContext(session=session, speech_handle=_SPEECH, function_call=call)
        raw = utils.parse_function_arguments(arguments)
        content = await executor.execute(tool=tool, run_ctx=context, raw_arguments=raw)
        if has_policy:  # It forgets a call only after replying, so the next would be a duplicate.
            await asyncio.sleep(0)
        return content

    return dispatch


def drive(tool) -> Driver:
    async def new_session():
        return _dispatcher(tool, _ToolExecutor())

    first = _ToolExecutor()
    dispatch = _dispatcher(tool, first)
    return Driver(dispatch, None, new_session, first.cancel, first.cancel_all)


@asynccontextmanager
async def executor(body, policy="allow", keyed=False, cancellable=False):
    flags = ToolFlag.CANCELLABLE if cancellable or policy == "replace" else ToolFlag.NONE
    scope = "name_and_args" if keyed else "name"
    yield drive(function_tool(body, flags=flags, on_duplicate=policy, duplicate_scope=scope))


@asynccontextmanager
async def bridged(session):
    from toolrt.bridges.livekit import SessionToolset

    yield drive(*SessionToolset(session).tools)
