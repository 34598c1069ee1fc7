"""The same LangChain tools, run natively and adopted."""

import asyncio
import threading
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.callbacks import AsyncCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    Tool,
    ToolException,
    tool,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from pydantic import BaseModel, field_validator

import toolrt
from tests.bridges.hosts import Host, call
from tests.bridges.hosts.langchain import HELLO, THREAD, LangChain, ScriptedChat
from toolrt.bridges.langchain import SessionMiddleware, adopt, run_context

PICTURE = {"type": "image", "base64": "cG5n", "mime_type": "image/png"}


@pytest.fixture
def host_type():
    return LangChain


@tool
def forecast(city: str, days: int = 1) -> dict:
    """Forecast the weather."""
    return {"city": city, "days": days}


@tool
async def whoami(runtime: ToolRuntime[str], config: RunnableConfig) -> str:
    """Say who is calling."""
    runtime.stream_writer("asked")
    thread = config["configurable"]["thread_id"]
    return f"{runtime.context} {runtime.tool_call_id} {len(runtime.state['messages'])} {thread}"


@tool
async def recall(
    messages: Annotated[list, InjectedState("messages")],
    store: Annotated[object, InjectedStore()],
    role: Annotated[str, InjectedToolArg] = "guest",
) -> str:
    """Recall the first message."""
    return f"{messages[0].text} {type(store).__name__} {role}"


@tool(response_format="content_and_artifact", extras={"defer_loading": True})
async def draw() -> tuple:
    """Draw."""
    return [{"type": "text", "text": "A map."}, PICTURE], {"scale": 5}


@tool
async def note(id: Annotated[str, InjectedToolCallId]) -> Command:
    """Take a note."""
    return Command(update={"messages": [ToolMessage("Noted.", tool_call_id=id)]})


@tool
async def ask(question: str) -> str:
    """Ask a person."""
    return interrupt(question)


@tool(return_direct=True)
async def finish() -> str:
    """End the run."""
    return "Bye."


@tool
async def crash() -> str:
    """Fail."""
    raise KeyError("password")


@tool
async def quiet():
    """Say nothing."""
    return []


class Seat(BaseModel):
    row: int

    @field_validator("row")
    @classmethod
    def exists(cls, row):
        assert row != 13, "No such row."
        return row


class Book(BaseTool):
    name: str = "book"
    description: str = "Book a seat."
    args_schema: type = Seat
    handle_tool_error: bool = True

    def _run(self, row):
        raise ToolException("Sold out.")


shout = Tool("shout", str.upper, "Shout.")
TOOLS = [forecast, whoami, recall, draw, note, ask, finish, crash, quiet, Book(), shout]


class Events(AsyncCallbackHandler):
    def __init__(self):
        self.seen = []

    async def on_tool_start(self, serialized, text, **details):
        self.seen.append((serialized["name"], details["inputs"], details["tool_call_id"]))

    async def on_tool_error(self, error, **_):
        self.seen.append(type(error))


async def observe(request, tools=(), middleware=()):
    """Run an agent on one call, and give all that its model, its host and its callbacks see."""
    host, events, seen = Host(None), Events(), []
    host.metadata = {}
    host.script.append([request])
    agent = create_agent(
        ScriptedChat(host=host),
        tools,
        middleware=middleware,
        checkpointer=InMemorySaver(),
        store=InMemoryStore(),
    )
    config = THREAD | {"callbacks": [events]}
    try:
        for given in HELLO, Command(resume="Yes."):
            stream = agent.astream(given, config, context="alice", stream_mode="custom")
            seen += [chunk async for chunk in stream]
            if not (state := await agent.aget_state(THREAD)).interrupts:
                break
            seen.append(state.interrupts[0].value)
        seen += [message.model_dump(exclude={"id"}) for message in state.values["messages"]]
    except KeyError as error:
        seen.append(error.args)
    tools = str([request.tools for request in host.requests])
    return seen, events.seen, tools.replace("'title': '__arg1', ", "")  # LangChain drops titles.


@pytest.mark.parametrize(
    "request_",
    [
        call("forecast", city="Tromsø"),
        call("whoami"),
        call("recall", role="admin"),
        call("draw"),
        call("note"),
        call("ask", question="Sure?"),
        call("finish"),
        call("crash"),
        call("quiet"),
        call("book", row=1),
        call("book", row=13),
        call("shout", __arg1="hey"),
    ],
    ids=lambda request: request.name,
)
async def test_an_adopted_tool_behaves_as_it_did(start, request_):
    [own] = (each for each in TOOLS if each.name == request_.name)
    bridge = SessionMiddleware(await start(adopt(own)))
    assert await observe(request_, middleware=[bridge]) == await observe(request_, [own])
    assert bridge.tools[0].extras == own.extras


async def test_a_retry_middleware_retries_it(start):
    failures = []

    async def flaky() -> str:
        """Fail once."""
        if failures:
            raise failures.pop()
        return "done"

    retry, seen = ToolRetryMiddleware(initial_delay=0, jitter=False), []
    bridge = SessionMiddleware(await start(adopt(flaky, on_duplicate="reject")))
    for options in {"tools": [flaky], "middleware": [retry]}, {"middleware": [retry, bridge]}:
        failures.append(ConnectionError())
        seen.append(await observe(call("flaky"), **options))
    assert seen[0] == seen[1]
    assert "done" in str(seen[1][0])


async def test_a_success_is_remembered_and_a_failure_is_not(serve):
    outcomes = [("Paid.", "receipt"), ToolException("Declined.")]

    @tool(response_format="content_and_artifact")
    async def pay() -> tuple:
        """Pay."""
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    pay.handle_tool_error = True
    host = await serve(adopt(pay, remember=60, name="charge"))
    outputs = [(await host.ask(call("charge", id)))[id] for id in "abc"]
    assert outputs == [("Declined.", True), ("Paid.", False), ("Paid.", False)]
    last = host.requests[-1].raw[-1]
    assert (last.name, last.artifact) == ("charge", "receipt")


async def test_it_runs_anywhere_unless_it_needs_the_graph(start):
    runtime = await start(*map(adopt, TOOLS))
    assert (
        await runtime.call("forecast", {"city": "Oslo"})
    ).content == '{"city": "Oslo", "days": 1}'
    assert (await runtime.call("draw")).parts == (toolrt.Image(b"png", "image/png"),)
    failed = await runtime.call("book", {"row": 1})
    assert (failed.status, failed.content) == ("error", "Sold out.")
    assert (
        "row: Assertion failed, No such row." in (await runtime.call("book", {"row": 13})).content
    )
    assert "no effect outside its graph" in (await runtime.call("note")).content
    assert "only when LangChain calls it" in str((await runtime.call("whoami")).exception)


async def test_a_cancel_does_not_disown_a_plain_function(start):
    began, may_end = asyncio.Event(), threading.Event()
    loop = asyncio.get_running_loop()

    def pay() -> str:
        """Pay."""
        loop.call_soon_threadsafe(began.set)
        may_end.wait()
        return "Paid."

    runtime = await start(adopt(pay, flags=toolrt.ToolFlag.CANCELLABLE))
    handle = runtime.submit("pay")
    await began.wait()
    handle.interrupt()
    loop.call_soon(loop.call_soon, may_end.set)
    assert (await handle.result()).content == "Paid."


async def test_any_body_can_reach_the_context(serve):
    @toolrt.tool
    def first() -> str:
        return run_context().state["messages"][0].text

    host = await serve(first)
    assert await host.ask(call("first")) == {"c1": ("Hello", False)}
    with pytest.raises(TypeError, match="takes a LangChain tool or a function"):
        adopt(first)


async def test_an_original_that_is_left_in_the_agent_never_runs_around_the_policies():
    async with toolrt.Runtime([adopt(forecast, on_duplicate="reject")]) as rt:
        agent = create_agent(
            ScriptedChat(host=Host(None)), [forecast], middleware=[SessionMiddleware(rt)]
        )
        with pytest.raises(ValueError, match="both have a tool called 'forecast'"):
            await agent.ainvoke(HELLO)


def test_a_tool_that_was_not_adopted_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"forecast.*adopt\(\)"):
        toolrt.Runtime([forecast])
