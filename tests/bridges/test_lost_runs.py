"""A run that is cancelled, or fails, must not take results with it."""

import asyncio

import pytest
from agents import Runner, function_tool
from langchain.agents.middleware import ModelRetryMiddleware, before_model
from langchain_core.tools import tool as langchain_tool
from pydantic_ai import ModelRequest

from tests.bridges.hosts import call
from tests.bridges.hosts.langchain import LangChain, StatelessLangChain
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.openai_agents import CONFIG, OpenAIAgents, PlainOpenAIAgents
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.hosts.pydantic_ai import PydanticAI, ResumingPydanticAI
from tests.bridges.tools import Gate, finishing, settle, snap
from toolrt.bridges import keep_results

WITH_RUNS = [
    OpenAIAgents,
    PlainOpenAIAgents,
    PydanticAI,
    ResumingPydanticAI,
    LangChain,
    StatelessLangChain,
]
with_runs = pytest.mark.parametrize("host_type", WITH_RUNS, indirect=True)


@pytest.fixture(params=[LiveKit, Pipecat, *WITH_RUNS])
def host_type(request):
    return request.param


class Stall:
    """A request that the model never answers, or a tool of the framework's that never ends."""

    def __init__(self):
        self.reached = asyncio.Event()

    async def __call__(self):
        self.reached.set()
        await asyncio.Future()


async def fail():
    raise ConnectionError


async def assert_heard_once(host, *texts):
    for _ in range(2):
        sent = (await host.chat()).text
        assert [sent.count(text) for text in texts] == [1] * len(texts)
    await host.idle()
    assert host.session.take_updates() == []


async def test_a_late_result_outlives_a_cancelled_request(serve):
    book, stall = Gate(updates=["looking"]), Stall()
    host = await serve(book.tool)
    finished = finishing(host.session, "c1")
    await host.ask(call("book", seat=9))
    await host.idle()
    host.script.append(stall)
    book.open.set()
    await finished.wait()
    if not isinstance(host, LiveKit | Pipecat):  # These ask the model by themselves.
        await host.speak()
    await stall.reached.wait()
    assert "book got seat 9" in host.requests[-1].text
    await host.interrupt()
    await assert_heard_once(host, "book got seat 9")


async def test_replies_outlive_a_cancelled_request(serve):
    stall = Stall()
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book", "a", seat=1)], [call("book", "b", seat=2)], stall
    await host.speak()
    await stall.reached.wait()
    await host.interrupt()
    await assert_heard_once(host, "book got seat 1", "book got seat 2")


@with_runs
async def test_a_reply_outlives_a_failed_request(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    await assert_heard_once(host, "book got seat 1")


@with_runs
async def test_an_earlier_turns_reply_outlives_a_cancelled_call(serve):
    pay = Gate("pay")
    host = await serve(Gate(is_open=True).tool, pay.tool)
    finished = finishing(host.session, "b")
    host.script += [call("book", "a")], [call("pay", "b")]
    await host.speak()
    await pay.started.wait()
    await host.interrupt()
    pay.open.set()
    await finished.wait()
    await assert_heard_once(host, "book got seat 1", "pay got seat 1")


@pytest.mark.parametrize(
    "host_type",
    [OpenAIAgents, PydanticAI, ResumingPydanticAI, LangChain, StatelessLangChain],
    indirect=True,
)
async def test_a_reply_outlives_a_cancelled_tool_of_the_frameworks(serve, host_type):
    stall = Stall()

    async def own() -> str:
        """Wait."""
        await stall()

    if host_type is OpenAIAgents:
        host = await serve(Gate(is_open=True).tool)
        host.agent.tools.append(function_tool(own))
    else:
        native = langchain_tool(own) if issubclass(host_type, LangChain) else own
        host = await serve(Gate(is_open=True).tool, tools=[native])
    finished = finishing(host.session, "a")
    await host.begin(call("book", "a"), call("own", "b"))
    await stall.reached.wait()
    await finished.wait()
    await settle()
    await host.interrupt()
    await assert_heard_once(host, "book got seat 1")


@with_runs
async def test_a_failure_keeps_the_order_and_leaves_earlier_runs_alone(serve):
    host = await serve(Gate(is_open=True).tool)
    await host.ask(call("book", "a"))
    await host.idle()
    host.script += [call("book", "b")], [call("book", "c")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    assert [result.call_id for result in host.session.take_updates()] == ["b", "c"]


@with_runs
async def test_a_lost_reply_is_not_taken_for_an_earlier_one_with_its_id(serve):
    host = await serve(Gate(is_open=True).tool)
    await host.ask(call("book"))
    await host.idle()
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    assert (await host.chat()).text.count("book got seat 1") == 2


@pytest.mark.parametrize("host_type", [ResumingPydanticAI, LangChain], indirect=True)
async def test_a_kept_history_hears_media_and_errors_once(serve):
    host = await serve(snap, Gate().tool)
    host.script += [call("snap", "a"), call("book", "b", seat="aisle")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    await assert_heard_once(host, "the lobby", "book did not run")


@with_runs
async def test_a_run_inside_an_exception_handler_has_not_failed(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])
    try:
        await fail()
    except ConnectionError:
        await host.run()
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [LangChain, ResumingPydanticAI], indirect=True)
async def test_a_run_that_is_resumed_without_a_prompt_hears_its_results_once(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    if isinstance(host, LangChain):
        await host.run(None)
    else:
        while not isinstance(host.history[-1], ModelRequest):
            host.history.pop()
        host.history = (await host.agent.run(message_history=host.history)).all_messages()
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_a_request_that_is_retried_has_not_failed(serve):
    retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
    host = await serve(Gate(is_open=True).tool, middleware=[retry])
    host.script += [call("book")], fail
    await host.run()
    assert host.session.take_updates() == []
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_keep_results_covers_another_middlewares_node(serve):
    @before_model
    async def summarise(state, runtime):
        if state["messages"][-1].type == "tool":
            await fail()

    host = await serve(Gate(is_open=True).tool, middleware=[summarise])
    host.script.append([call("book")])
    with pytest.raises(ConnectionError), keep_results(host.session):
        await host.run()
    await assert_heard_once(host, "book got seat 1")


@with_runs
async def test_keep_results_does_not_repeat_what_the_bridge_has_put_back(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail

    async def run():
        with keep_results(host.session):
            try:
                await host.run()
            finally:
                assert len(host.session.take_updates()) == 1

    with pytest.raises(ConnectionError):
        await run()
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [PydanticAI], indirect=True)
async def test_a_stream_that_is_closed_early_loses_nothing(serve):
    stall = Stall()
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], stall
    async with host.agent.run_stream_events("Hello") as events:
        async for event in events:
            if event.event_kind == "function_tool_result":
                break
    host.script.clear()
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [OpenAIAgents], indirect=True)
@pytest.mark.parametrize("stalls_in", ["request", "tool"])
async def test_a_cancelled_stream_keeps_its_replies(serve, stalls_in):
    stall = Stall()

    @function_tool
    async def own() -> str:
        await stall()

    host = await serve(Gate(is_open=True).tool)
    host.agent.tools.append(own)
    host.script += [call("book", "a"), *[call("own", "b")] * (stalls_in == "tool")], stall
    with keep_results(host.session) as put_back:
        run = Runner.run_streamed(host.agent, "Hello", run_config=CONFIG)
        await stall.reached.wait()
        await settle()
        run.cancel()
        async for _ in run.stream_events():
            pass
        put_back()
    host.script.clear()
    await assert_heard_once(host, "book got seat 1")
