"""Pydantic AI's tool manager, prepared once as for one step of a run."""

from contextlib import asynccontextmanager

from pydantic_ai import FunctionToolset, RunContext, RunUsage, ToolCallPart
from pydantic_ai.models.test import TestModel
from pydantic_ai.tool_manager import ToolManager

from benchmarks.peers import Driver
from benchmarks.work import NAME


async def drive(toolset) -> Driver:
    context = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    manager = await ToolManager(toolset).for_run_step(context)

    async def dispatch(arguments, call_id):
        return await manager.handle_call(ToolCallPart(NAME, arguments, call_id))

    return Driver(dispatch)


@asynccontextmanager
async def tool_manager(body):
    yield await drive(FunctionToolset([body]))


@asynccontextmanager
async def bridged(session):
    from toolrt.bridges.pydantic_ai import SessionToolset

    yield await drive(SessionToolset(session))
