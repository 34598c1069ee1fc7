import asyncio
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.bridges.hosts import Host, Output, Request
from toolrt.bridges.langchain import SessionMiddleware, session_tools

THREAD = {"configurable": {"thread_id": "1"}}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


class ScriptedChat(BaseChatModel):
    host: Any

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self.bind(tools=[convert_to_openai_function(tool) for tool in tools])

    def _generate(self, *_, **__):
        raise NotImplementedError

    async def _agenerate(self, messages, stop=None, run_manager=None, tools=(), **_):
        outputs = {
            message.tool_call_id: Output(str(message.content), message.status == "error")
            for message in messages
            if isinstance(message, ToolMessage)
        }
        tools = {tool["name"]: tool["parameters"] for tool in tools}
        calls = [
            {"name": call.name, "args": call.arguments, "id": call.call_id}
            for call in await self.host.respond(Request(tools, outputs, str(messages), messages))
        ]
        message = AIMessage("ok", tool_calls=calls, response_metadata=self.host.metadata)
        return ChatResult(generations=[ChatGeneration(message=message)])


class LangChain(Host):
    def __init__(self, session, is_serial=False, only=None, **options):
        super().__init__(session, is_serial)
        self.metadata, self.thread, self.only = {}, THREAD, only
        self.saver = InMemorySaver()
        self.graph = self.build(ScriptedChat(host=self), **options)

    def build(self, model, **options):
        middleware = [SessionMiddleware(self.session, only=self.only)]
        return create_agent(model, middleware=middleware, checkpointer=self.saver, **options)

    async def run(self, input=HELLO):
        return await self.graph.ainvoke(
            input, self.thread | {"max_concurrency": 1 if self.is_serial else None}
        )


class StatelessLangChain(LangChain):
    """It has no checkpointer, so it keeps a run's messages only if the run returns."""

    def build(self, model, middleware=(), **options):
        self.history = []
        middleware = [*middleware, SessionMiddleware(self.session)]
        return create_agent(model, middleware=middleware, **options)

    async def run(self):
        state = await self.graph.ainvoke({"messages": self.history + HELLO["messages"]})
        self.history = state["messages"]
        return state


class LangGraph(LangChain):
    """A graph built by hand, whose one `ToolNode` runs all the calls of a turn."""

    def build(self, model):
        tools = session_tools(self.session, only=self.only)

        async def think(state):
            return {"messages": [await model.bind_tools(tools).ainvoke(state["messages"])]}

        lock = asyncio.Lock()

        async def in_turn(request, handler):
            async with lock:
                return await handler(request)

        node = ToolNode(tools, awrap_tool_call=in_turn if self.is_serial else None)
        graph = StateGraph(MessagesState).add_node(think).add_node("tools", node)
        graph.add_edge(START, "think").add_edge("tools", "think")
        graph.add_conditional_edges("think", tools_condition)
        return graph.compile(checkpointer=self.saver)
