"""A graph of one `ToolNode`, whose checkpoints are in SQLite before it goes on."""

from contextlib import asynccontextmanager

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_core import from_json

from benchmarks.peers import Recorder
from benchmarks.work import NAME, as_async

_FINISHED = "SELECT count(DISTINCT thread_id) FROM checkpoints WHERE instr(checkpoint, 'success')"


@asynccontextmanager
async def graph(body, kind, address, lease=None):
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([tool(as_async(body))]))
    async with AsyncSqliteSaver.from_conn_string(f"{address}.langgraph") as saver:
        await saver.setup()
        compiled = builder.set_entry_point("tools").compile(saver)

        async def dispatch(arguments, call_id):
            calls = [{"name": NAME, "args": from_json(arguments), "id": call_id}]
            state = {"messages": [AIMessage("", tool_calls=calls)]}
            config = {"configurable": {"thread_id": call_id}}
            state = await compiled.ainvoke(state, config, durability="sync")
            return state["messages"][-1].content

        async def recorded():
            [(count,)] = await saver.conn.execute_fetchall(_FINISHED)
            return count

        yield Recorder(recorded, dispatch)
