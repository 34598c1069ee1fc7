"""A run that is cancelled, or fails, must not take results with it."""

import asyncio
from contextlib import aclosing, suppress
from dataclasses import replace

import pytest
from agents import Runner, SQLiteSession, function_tool
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, before_model
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai import Agent, ModelMessagesTypeAdapter, ModelRequest

from tests.bridges.hosts import call
from tests.bridges.hosts.langchain import (
    HELLO,
    THREAD,
    LangChain,
    LangGraph,
    ScriptedChat,
    StatelessLangChain,
)
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.openai_agents import CONFIG, OpenAIAgents, PlainOpenAIAgents
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.hosts.pydantic_ai import PydanticAI, ResumingPydanticAI
from tests.bridges.tools import Gate, finishing, settle, snap
from toolrt import ToolFlag, ToolResult, tool
from toolrt.bridges import keep_results
from toolrt.bridges.langchain import SessionMiddleware
from toolrt.bridges.openai_agents import take_updates
from toolrt.bridges.pydantic_ai import SessionToolset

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
    lost = [] if type(host) is LangChain else ["b", "c"]  # Its checkpoint has them.
    assert [result.call_id for result in host.session.take_updates()] == lost


@with_runs
async def test_keep_results_can_give_up_without_an_exception(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])
    with keep_results(host.session) as put_back:
        await host.run()
        put_back()
    assert [result.call_id for result in host.session.take_updates()] == ["c1"]


@pytest.mark.parametrize("host_type", [OpenAIAgents, PydanticAI, StatelessLangChain])
async def test_what_keep_results_gives_a_runtime_reaches_no_other_user(start, host_type):
    runtime = await start(Gate(is_open=True).tool)
    alice, bob = host_type(runtime), host_type(runtime)
    alice.script += [call("book", seat=111)], fail
    with pytest.raises(ConnectionError), keep_results(runtime):
        await alice.run()
    await bob.ask(call("book", seat=2))
    assert "seat 111" not in (await bob.chat()).text
    await bob.close()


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


@pytest.mark.parametrize("host_type", [ResumingPydanticAI], indirect=True)
async def test_a_kept_history_hears_a_result_once_after_storage(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    [result] = host.session.take_updates()
    host.session.put_back([ToolResult.from_json(result.to_json())])
    await assert_heard_once(host, "book got seat 1")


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
async def test_a_reply_outlives_a_failure_in_another_middlewares_node(serve):
    @before_model
    async def summarise(state, runtime):
        if state["messages"][-1].type == "tool":
            await fail()

    host = await serve(Gate(is_open=True).tool, middleware=[summarise])
    host.script.append([call("book")])
    with pytest.raises(ConnectionError):
        await host.run()
    await assert_heard_once(host, "book got seat 1")


@with_runs
async def test_keep_results_does_not_repeat_what_the_bridge_has_put_back(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError), keep_results(host.session):
        await host.run()
    await assert_heard_once(host, "book got seat 1")


@with_runs
async def test_keep_results_covers_what_follows_a_run(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])

    async def run_and_save():
        with keep_results(host.session):
            await host.run()
            await fail()

    with pytest.raises(ConnectionError):
        await run_and_save()
    assert [result.call_id for result in host.session.take_updates()] == ["c1"]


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
    run = Runner.run_streamed(host.agent, "Hello", run_config=CONFIG)
    await stall.reached.wait()
    await settle()
    run.cancel()
    async for _ in run.stream_events():
        pass
    host.script.clear()
    await assert_heard_once(host, "book got seat 1")


@with_runs
@pytest.mark.parametrize("ends_in", ["failure", "cancel"])
async def test_a_shared_runtime_keeps_a_lost_reply_from_other_users(start, host_type, ends_in):
    pay = Gate("pay", flags=ToolFlag.CANCELLABLE)
    runtime = await start(Gate(is_open=True).tool, pay.tool)
    alice, bob = host_type(runtime), host_type(runtime)
    if ends_in == "failure":
        alice.script += [call("book", seat=111)], fail
        with pytest.raises(ConnectionError):
            await alice.run()
    else:
        await alice.begin(call("book", seat=111), call("pay", "b"))
        await pay.started.wait()
        await settle()
        await alice.interrupt()
    bob.script.append([call("book", seat=2)])
    await bob.run()
    assert "seat 111" not in bob.requests[-1].text
    assert "c1" not in [result.call_id for result in runtime.take_updates()]


@pytest.mark.parametrize("host_type", [PydanticAI], indirect=True)
@pytest.mark.parametrize("error", [GeneratorExit, ConnectionError])
async def test_an_exception_after_a_streams_end_repeats_nothing(serve, error):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book", seat=1)], [call("book", seat=2)]

    async def stream():
        async with host.agent.run_stream("Hello") as run:
            await run.get_output()
            host.history = ModelMessagesTypeAdapter.validate_json(run.all_messages_json())
            yield

    async with aclosing(stream()) as events:
        await anext(events)
        with pytest.raises(error):
            await events.athrow(error())
    await assert_heard_once(host, "book got seat 1", "book got seat 2")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
@pytest.mark.parametrize("failures", [1, 2])  # After two, the middleware answers for the model.
async def test_a_handled_failure_repeats_nothing_when_ids_are_reused(serve, failures):
    retry = ModelRetryMiddleware(initial_delay=0, jitter=False, max_retries=1)
    host = await serve(Gate(is_open=True).tool, middleware=[retry])
    host.script += [call("book", seat=1)], [call("book", seat=2)], *[fail] * failures
    await host.run()
    await assert_heard_once(host, "book got seat 1", "book got seat 2")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_a_retry_does_not_bring_back_what_the_run_has_trimmed(serve):
    @before_model
    async def trim(state, runtime):
        return {"messages": [RemoveMessage(message.id) for message in state["messages"][1:-2]]}

    retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
    host = await serve(Gate(is_open=True).tool, middleware=[trim, retry])
    host.script += [call("book", "a", seat=1)], [call("book", "b", seat=2)], fail
    await host.run()
    assert "seat 1" not in (await host.chat()).text


@pytest.mark.parametrize("host_type", [LangChain], indirect=True)
async def test_an_apology_after_a_failure_repeats_nothing(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await host.run()
    await host.graph.aupdate_state(THREAD, {"messages": [AIMessage("Sorry.")]}, as_node="model")
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [PlainOpenAIAgents], indirect=True)
@pytest.mark.parametrize("on_copy", [False, True])
async def test_an_openai_tools_timeout_is_not_the_runs_end(serve, on_copy):
    pay = Gate("pay")
    host = await serve(Gate(is_open=True).tool, pay.tool)
    if on_copy:
        host.agent.tools[1] = replace(host.agent.tools[1])
    host.agent.tools[1].timeout_seconds = 0.05
    finished = finishing(host.session, "c")
    host.script += [call("book", "a")], [call("book", "b"), call("pay", "c")]
    await host.run()
    pay.open.set()
    await finished.wait()
    assert [result.call_id for result in host.session.take_updates()] == ["c"]


@pytest.mark.parametrize("host_type", [LangGraph], indirect=True)
async def test_a_timeout_in_a_tool_node_leaves_other_replies_alone(serve, monkeypatch):
    async def impatient(request, handler):
        with suppress(TimeoutError):
            async with asyncio.timeout(0.05 if request.tool_call["name"] == "pay" else None):
                return await handler(request)
        return ToolMessage("Too slow.", tool_call_id=request.tool_call["id"])

    monkeypatch.setattr(
        "tests.bridges.hosts.langchain.ToolNode",
        lambda tools, **_: ToolNode(tools, awrap_tool_call=impatient),
    )
    host = await serve(Gate(is_open=True).tool, Gate("pay").tool)
    host.script += [call("book", "a")], [call("book", "c"), call("pay", "b")]
    await host.run()
    assert host.requests[-1].outputs["b"].text == "Too slow."
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [PydanticAI], indirect=True)
@pytest.mark.parametrize("entry", ["iter", "run_stream"])
async def test_a_reply_outlives_a_run_that_is_left_early(serve, entry):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    host.script.append([call("book")])
    async with getattr(host.agent, entry)("Hello") as run:
        while entry == "iter" and not book.finished:
            await anext(run)
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [PydanticAI], indirect=True)
@pytest.mark.parametrize("ending", ["stream", "iter", "pause", "output tool"])
async def test_a_run_that_reaches_its_end_puts_nothing_back(serve, ending):
    host = await serve(Gate(is_open=True).tool, Gate("pay", needs_approval=True).tool)
    host.script.append([call("book")])
    async with host.agent:
        if ending == "stream":
            async with host.agent.run_stream("Hello") as run:
                await run.get_output()
        elif ending == "iter":
            async with host.agent.iter("Hello") as run:
                async for _ in run:
                    pass
        elif ending == "pause":
            host.script.append([call("pay", "b")])
            await host.run()
        else:
            host.script.append([call("final_result", "b", response=1)])
            await host.agent.run("Hello", output_type=int)
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [PydanticAI], indirect=True)
@pytest.mark.parametrize("fails", [False, True])
async def test_a_toolset_that_is_made_anew_for_each_step(serve, fails):
    host = await serve(Gate(is_open=True).tool)
    host.agent = Agent(host.agent.model, toolsets=[lambda _: SessionToolset(host.session)])
    host.script += [call("book", "a", seat=1)], [call("book", "b", seat=2)], *[fail] * fails
    with suppress(ConnectionError):
        await host.run()
    await assert_heard_once(host, "book got seat 1", "book got seat 2")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_a_reply_outlives_a_graphs_stream_that_is_closed_early(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])
    async with aclosing(host.graph.astream(HELLO, stream_mode="updates")) as steps:
        async for step in steps:
            if "tools" in step:
                break
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_a_subgraphs_reply_outlives_the_failure_of_its_parent(serve):
    async def save(state):
        await fail()

    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])
    graph = StateGraph(MessagesState).add_sequence([("agent", host.graph), save])
    with pytest.raises(ConnectionError):
        await graph.add_edge(START, "agent").compile().ainvoke(HELLO)
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [LangChain], indirect=True)
async def test_a_reply_outlives_a_pause_that_is_never_resumed(serve):
    host = await serve(Gate(is_open=True).tool, Gate("pay", needs_approval=True).tool)
    await host.begin(call("book", "a"), call("pay", "b"))
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
async def test_a_reply_outlives_the_recursion_limit(serve):
    host = await serve(Gate(is_open=True).tool)
    host.script.append([call("book")])
    with pytest.raises(GraphRecursionError):
        await host.graph.ainvoke(HELLO, {"recursion_limit": 3})
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [OpenAIAgents], indirect=True)
@pytest.mark.parametrize("failing", ["inner", "outer"])
async def test_a_sub_agents_reply_outlives_either_failure(serve, failing):
    host = await serve(Gate(is_open=True).tool)
    inner = OpenAIAgents(host.session)
    host.agent.tools.append(inner.agent.as_tool("sub", "Ask."))
    host.script.append([call("sub", "a", input="Hello")])
    inner.script.append([call("book", "b")])
    (inner if failing == "inner" else host).script.append(fail)
    with suppress(ConnectionError):
        await host.run()
    await assert_heard_once(host, "book got seat 1")


@pytest.mark.parametrize("host_type", [OpenAIAgents], indirect=True)
@pytest.mark.parametrize("ending", ["answer", "after_turn", "pause", "failure"])
async def test_a_stream_puts_back_only_if_it_fails(serve, ending):
    host = await serve(Gate(is_open=True).tool, Gate("pay", needs_approval=True).tool)
    host.script += [call("book")], {"pause": [call("pay", "b")], "failure": fail}.get(ending, ())
    run = Runner.run_streamed(host.agent, "Hello", run_config=CONFIG)
    with suppress(ConnectionError):
        async for event in run.stream_events():
            if ending == "after_turn" and getattr(event, "name", "") == "tool_called":
                run.cancel("after_turn")
    assert len(host.session.take_updates()) == (ending == "failure")


@pytest.mark.parametrize("host_type", [OpenAIAgents], indirect=True)
async def test_a_reply_that_the_sdk_has_stored_is_not_repeated(serve):
    host, store = await serve(Gate(is_open=True).tool), SQLiteSession("1")
    host.script += [call("book")], fail
    with pytest.raises(ConnectionError):
        await Runner.run(host.agent, "Hello", run_config=CONFIG, session=store)
    history = await store.get_items()
    store.close()
    assert str(history + take_updates(host.session, history)).count("book got seat 1") == 1


@pytest.mark.parametrize("host_type", [StatelessLangChain], indirect=True)
@pytest.mark.parametrize("order", [1, -1])
async def test_a_failure_that_a_middleware_handles_puts_nothing_back(serve, order):
    host = await serve(Gate(is_open=True).tool)
    middleware = [SessionMiddleware(host.session), ModelRetryMiddleware(max_retries=0)]
    host.graph = create_agent(ScriptedChat(host=host), middleware=middleware[::order])
    host.script += [call("book")], fail
    await host.run()
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [PydanticAI, StatelessLangChain], indirect=True)
async def test_a_sub_agent_leaves_a_late_result_to_the_agent_that_asked_for_it(serve, host_type):
    book = Gate(updates=["looking"])

    @tool
    async def delegate() -> str:
        book.open.set()
        await finished.wait()
        await inner.run()
        return "Delegated."

    host = await serve(book.tool, delegate)
    inner, finished = host_type(host.session), finishing(host.session, "a")
    host.script += [call("book", "a")], [call("delegate", "b")]
    await host.run()
    assert "book got seat 1" not in inner.requests[-1].text
    await assert_heard_once(host, "book got seat 1")
