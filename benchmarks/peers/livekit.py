"""LiveKit's tool executor, with stand-ins that do nothing for the session and the speech."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from livekit.agents import RunContext, function_tool
from livekit.agents.llm import FunctionCall, ToolFlag
from livekit.agents.voice.tool_executor import _ToolExecutor
from pydantic_core import from_json

from benchmarks.peers import Driver
from benchmarks.work import NAME

_SPEECH = SimpleNamespace(num_steps=1, allow_interruptions=True)


class _Session:
    _global_run_state = None

    def _tool_execution_updated(self, event):
        pass


def define(body, policy="allow", keyed=False, cancellable=False):
    return function_tool(
        body,
        flags=ToolFlag.CANCELLABLE if cancellable or policy == "replace" else ToolFlag.NONE,
        on_duplicate=policy,
        duplicate_scope="name_and_args" if keyed else "name",
    )


def drive(tool, executor) -> Driver:
    session = _Session()

    async def dispatch(arguments, call_id):
        call = FunctionCall(id=call_id, call_id=call_id, name=NAME, arguments=arguments)
        context = RunContext(session=session, speech_handle=_SPEECH, function_call=call)
        return await executor.execute(
            tool=tool, run_ctx=context, raw_arguments=from_json(arguments)
        )

    return Driver(dispatch)


@asynccontextmanager
async def executor(body, **options):
    executor = _ToolExecutor()
    yield drive(define(body, **options), executor)
    await executor.aclose()
