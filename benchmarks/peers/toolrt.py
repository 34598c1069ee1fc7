"""toolrt, behind the same thin wrapper as each peer."""

import itertools
from contextlib import asynccontextmanager

from benchmarks.peers import Driver
from benchmarks.work import NAME, running
from toolrt import ToolCall, ToolFlag, tool

# So that an overload shows as latency, as it does for the peers, and not as refusals.
_UNLIMITED = 10**9


def _dispatcher(session):
    async def dispatch(arguments, call_id):
        return (await session.call(NAME, arguments, call_id=call_id)).content

    return dispatch


@asynccontextmanager
async def call(body, policy="allow", keyed=False, cancellable=False):
    """With `keyed`, only calls with equal arguments are duplicates."""
    flags = ToolFlag.CANCELLABLE if cancellable or policy == "replace" else ToolFlag.NONE
    key = "args" if keyed else "name"
    forecast = tool(body, flags=flags, on_duplicate=policy, duplicate_key=key)
    session_ids = map(str, itertools.count())

    async def batch(calls):
        results = await runtime.call_all([ToolCall(NAME, *call) for call in calls])
        return [result.content for result in results]

    async def new_session():
        session = runtime.session(next(session_ids), max_in_flight=_UNLIMITED)
        await session.start()
        return _dispatcher(session)

    async def cancel_all():
        runtime.interrupt()

    def statuses():
        return runtime.stats()[NAME].by_status

    async with running([forecast], max_in_flight=_UNLIMITED) as runtime:
        yield Driver(_dispatcher(runtime), batch, new_session, runtime.cancel, cancel_all, statuses)
