"""toolrt, behind the same thin wrapper as each peer."""

from contextlib import asynccontextmanager

from benchmarks.peers import Driver
from benchmarks.work import NAME
from toolrt import Runtime, Session, ToolCall, ToolFlag, tool


def define(body, policy="allow", keyed=False):
    """Define the tool. With `keyed`, only calls with equal arguments are duplicates."""
    flags = ToolFlag.CANCELLABLE if policy == "replace" else ToolFlag.NONE
    return tool(body, flags=flags, on_duplicate=policy, duplicate_key="args" if keyed else "name")


def drive(session: Session) -> Driver:
    async def dispatch(arguments, call_id):
        return (await session.call(NAME, arguments, call_id=call_id)).content

    async def batch(calls):
        results = await session.call_all([ToolCall(NAME, *call) for call in calls])
        return [result.content for result in results]

    return Driver(dispatch, batch)


@asynccontextmanager
async def call(body, **options):
    async with Runtime([define(body, **options)]) as runtime:
        yield drive(runtime)
