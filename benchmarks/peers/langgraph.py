"""LangGraph's `ToolNode`, with no graph or checkpointer around it."""

from contextlib import asynccontextmanager

from langchain_core.tools import tool
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime
from pydantic_core import from_json

from benchmarks.peers import Driver
from benchmarks.work import NAME


def drive(node) -> Driver:
    config = {"configurable": {CONFIG_KEY_RUNTIME: Runtime()}}

    def request(arguments, call_id):
        return {"type": "tool_call", "name": NAME, "args": from_json(arguments), "id": call_id}

    async def dispatch(arguments, call_id):
        return (await node.ainvoke([request(arguments, call_id)], config))["messages"][0].content

    async def batch(calls):
        state = await node.ainvoke([request(*call) for call in calls], config)
        return [message.content for message in state["messages"]]

    return Driver(dispatch, batch)


@asynccontextmanager
async def tool_node(body):
    yield drive(ToolNode([tool(body)]))


@asynccontextmanager
async def bridged(session):
    from toolrt.bridges.langchain import session_tools

    yield drive(ToolNode(session_tools(session)))
