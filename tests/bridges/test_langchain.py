import asyncio
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel._loop import AsyncPregelLoop
from langgraph.types import Command, RetryPolicy, interrupt
from pydantic import ValidationError
from structlog.testing import capture_logs

from tests.bridges.hosts import call
from tests.bridges.hosts.langchain import HELLO, THREAD, LangChain, LangGraph
from tests.bridges.tools import Gate, costly, count, finishing, settle, snap
from toolrt import RunContext, ToolFlag, tool
from toolrt.bridges.langchain import session_tools

APPROVE, REJECT = {"type": "approve"}, {"type": "reject", "message": "Too dear."}
agent_only = pytest.mark.parametrize("host_type", [LangChain], indirect=True)


@pytest.fixture(params=[LangChain, LangGraph])
def host_type(request):
    return request.param


async def answer_all(host, answer):
    """Resume the graph until it stops pausing. Gives what it asked."""
    asked, state = [], await host.idle()
    while pauses := state.get("__interrupt__"):
        asked += [pause.value for pause in pauses]
        state = await host.run(Command(resume={p.id: answer(p.value) for p in pauses}))
    return asked


async def test_each_approval_goes_to_its_own_call_and_nothing_runs_twice(serve):
    book = Gate(needs_approval=costly, is_open=True)
    host = await serve(book.tool)
    seats = {"a": 1, "b": "11", "c": 12, "d": 13}
    await host.begin(*(call("book", id, seat=seat) for id, seat in seats.items()))
    asked = await answer_all(host, lambda ask: REJECT if ask["tool_call_id"] == "c" else APPROVE)
    assert [(ask["type"], ask["args"]["seat"]) for ask in asked] == [
        ("tool_approval", seats[id]) for id in "bcd"
    ]
    assert sorted(book.calls) == ["a", "b", "d"]
    outputs = host.requests[-1].outputs
    assert outputs["a"] == ("book got seat 1", False)
    assert outputs["c"].is_error
    assert outputs["c"].text.endswith("Too dear.")


async def test_a_rejected_duplicate_stays_rejected_after_a_resume(serve):
    book, pay = Gate(on_duplicate="reject", is_open=True), Gate("pay", needs_approval=True)
    host = await serve(book.tool, pay.tool)
    await host.begin(call("book", "a"), call("book", "b"), call("pay", "c"))
    await answer_all(host, lambda _: REJECT)
    assert book.calls == ["a"]
    assert host.requests[-1].outputs["b"].is_error


@pytest.mark.parametrize("answer", ["no", {"type": "edit"}, True])
async def test_an_unclear_answer_is_no_consent(serve, answer):
    book = Gate(needs_approval=True, is_open=True)
    host = await serve(book.tool)
    await host.begin(call("book"))
    with pytest.raises(ValidationError):
        await answer_all(host, lambda _: answer)
    assert book.calls == []


@pytest.mark.parametrize("options", [{}, {"on_duplicate": "reject", "duplicate_key": "args"}])
async def test_bodies_can_pause_the_graph(serve, options):
    @tool(**options)
    async def ask(question: str) -> str:
        return interrupt(question)

    host = await serve(ask)
    await host.begin(call("ask", "a", question="who?"), call("ask", "b", question="when?"))
    with capture_logs() as logs:
        await answer_all(host, str.upper)
    assert [log for log in logs if log["log_level"] == "error"] == []
    assert host.requests[-1].outputs == {"a": ("WHO?", False), "b": ("WHEN?", False)}


@pytest.mark.parametrize("ends_first", [False, True])
async def test_resuming_a_cancelled_run_repeats_only_what_was_stopped(serve, ends_first):
    book, search = Gate(), Gate("search", flags=ToolFlag.CANCELLABLE)
    host = await serve(book.tool, search.tool)
    finished = finishing(host.session, "a")
    await host.begin(call("book", "a"), call("search", "b"))
    await book.started.wait()
    await search.started.wait()
    await host.interrupt()
    await search.stopped.wait()
    if ends_first:
        book.open.set()
        await finished.wait()
    search.started.clear()
    resumed = asyncio.create_task(host.run(None))
    await search.started.wait()
    book.open.set()
    search.open.set()
    await resumed
    assert (book.calls, search.calls) == (["a"], ["b", "b"])
    assert host.requests[-1].outputs["a"] == ("book got seat 1", False)
    assert "tool_data" not in host.requests[-1].text
    assert host.session.take_updates() == []


async def test_an_id_that_a_later_turn_reuses_is_a_new_call(serve):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    for _ in range(2):
        await host.begin(call("book"))
        await host.idle()
    assert book.calls == ["c1", "c1"]


async def test_progress_is_in_the_custom_stream(serve):
    host = await serve(count)
    host.script.append([call("count")])
    chunks = [chunk async for chunk in host.graph.astream(HELLO, THREAD, stream_mode="custom")]
    header = {"type": "tool_progress", "tool_call_id": "c1", "name": "count", "total": 2}
    assert chunks == [
        header | {"message": "one", "done": 1},
        header | {"message": "two", "done": 2},
    ]


async def test_media(serve):
    host = await serve(snap)
    await host.ask(call("snap"))
    _, image = host.requests[-1].raw[-1].content_blocks
    assert image == {"type": "image", "base64": "cG5n", "mime_type": "image/png"}


async def test_a_body_can_return_a_command(serve):
    @tool
    async def note(ctx: RunContext):
        return Command(update={"messages": [ToolMessage("noted", tool_call_id=ctx.call_id)]})

    host = await serve(note)
    assert await host.ask(call("note")) == {"c1": ("noted", False)}


async def test_a_resumed_run_hears_a_finished_call_once(serve):
    book, search = Gate(is_open=True), Gate("search", flags=ToolFlag.CANCELLABLE)
    host = await serve(book.tool, search.tool)
    await host.begin(call("book", "a", seat=4), call("search", "b"))
    await search.started.wait()
    await settle()
    await host.interrupt()
    await search.stopped.wait()
    search.open.set()
    await host.run(None)
    assert book.calls == ["a"]
    assert host.requests[-1].text.count("book got seat 4") == 1
    assert host.session.take_updates() == []


@agent_only
async def test_an_open_call_is_answered_although_its_id_was_used_before(serve):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    await host.ask(call("book"))
    book.open.clear()
    book.started.clear()
    await host.begin(call("book"))
    await book.started.wait()
    await host.interrupt()
    assert [message.type for message in (await host.chat()).raw[-3:]] == ["ai", "tool", "human"]


async def test_a_history_under_another_key(start):
    @dataclass
    class State:
        log: list

    book = Gate(on_duplicate="reject", is_open=True)
    node = ToolNode(session_tools(await start(book.tool)), messages_key="log")
    graph = StateGraph(State).add_node("tools", node).add_edge(START, "tools").compile()
    calls = [{"name": "book", "args": {"toolrt_runtime": {}}, "id": id} for id in "ab"]
    turn = AIMessage("", tool_calls=calls, response_metadata={"finish_reason": "length"})
    for _ in range(2):  # The same message in a new run is a new turn.
        state = await graph.ainvoke(State([turn]))
        assert "cut off" in state["log"][-1].content
    assert book.calls == ["a", "a"]


@agent_only
async def test_a_call_left_open_by_a_cancelled_run_is_answered(serve):
    book = Gate()
    host = await serve(book.tool)
    await host.begin(call("book"))
    await book.started.wait()
    await host.interrupt()
    request = await host.chat()
    assert [message.type for message in request.raw] == ["human", "ai", "tool", "human"]
    assert "interrupted" in request.outputs["c1"].text


@pytest.mark.parametrize(
    "metadata",
    [{"finish_reason": "length"}, {"finish_reason": "MAX_TOKENS"}, {"stop_reason": "max_tokens"}],
)
async def test_the_last_call_of_a_cut_off_turn_does_not_run(serve, metadata):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    host.metadata = metadata
    outputs = await host.ask(call("book", "a"), call("book", "b"))
    assert book.calls == ["a"]
    assert "cut off" in outputs["b"].text


@pytest.mark.parametrize(
    ("metadata", "runs"),
    [
        ({"stop_reason": "refusal"}, False),
        ({"finish_reason": "content_filter"}, False),
        ({"finish_reason": "lengthlength"}, False),
        ({"finish_reason": "network_error"}, False),
        ({"model_provider": "openai"}, False),  # A stream that broke.
        ({"model_provider": "openai", "finish_reason": None}, True),
        ({"finish_reason": "tool_callstool_calls"}, True),
        ({"finish_reason": "STOP"}, True),
    ],
)
async def test_a_call_runs_only_after_a_good_ending(serve, metadata, runs):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    host.metadata = metadata
    await host.ask(call("book"))
    assert book.calls == ["c1"] * runs


@pytest.mark.parametrize(("text", "runs"), [('{"seat": 10', False), ('{"seat": 1000}', True)])
@pytest.mark.parametrize("reason", [None, "network_error", "length", "stop"])
async def test_a_chunk_is_judged_by_its_text(start, text, runs, reason):
    book = Gate(is_open=True)
    node = ToolNode(session_tools(await start(book.tool)))
    graph = StateGraph(list).add_node("tools", node).add_edge(START, "tools").compile()
    chunks = [{"name": "book", "args": text, "id": "a", "index": 0}]
    metadata = {"finish_reason": reason}
    await graph.ainvoke([AIMessageChunk("", tool_call_chunks=chunks, response_metadata=metadata)])
    assert book.calls == ["a"] * (runs and reason != "length")  # A server may have closed it up.


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("restarts", [False, True])
async def test_another_session_resumes_without_repeating_a_call(
    start, host_type, durability, restarts
):
    book, pay = Gate(is_open=True), Gate("pay", needs_approval=True, is_open=True)
    runtime = await start(book.tool, pay.tool)
    async with runtime.session("alice") as session:
        first = host_type(session, is_serial=restarts)
        first.script.append([call("book", "a"), call("pay", "b")])
        await first.graph.ainvoke(HELLO, THREAD, durability=durability)
    if restarts:
        runtime = await start(book.tool, pay.tool)
    async with runtime.session("alice") as session:
        second = host_type(session)
        second.graph.checkpointer = first.saver
        assert len((await second.graph.aget_state(THREAD)).interrupts) == 1
        await second.run(Command(resume=APPROVE))
        assert session.take_updates() == []
    assert (book.calls, pay.calls) == (["a"], ["b"])
    assert second.requests[-1].outputs["a"] == ("book got seat 1", False)
    assert second.requests[-1].text.count("book got seat 1") == 1


@pytest.mark.parametrize("host_type", [LangGraph], indirect=True)
async def test_a_call_whose_result_is_gone_is_not_repeated(serve):
    book, pay = Gate(), Gate("pay", needs_approval=True, is_open=True)
    host = await serve(book.tool, pay.tool)
    await host.begin(call("book", "a"), call("pay", "b"))
    await host.idle()
    book.open.set()
    await settle()
    assert len(host.session.take_updates()) == 1
    await host.run(Command(resume=APPROVE))
    assert book.calls == ["a"]
    assert "may have taken effect" in host.requests[-1].outputs["a"].text


@pytest.mark.parametrize("host_type", [LangGraph], indirect=True)
@pytest.mark.parametrize("ends", ["before the resume", "after the resume"])
async def test_a_call_that_outlasts_a_pause_runs_once(serve, ends):
    book, pay = Gate(), Gate("pay", needs_approval=True, is_open=True)
    host = await serve(book.tool, pay.tool)
    await host.begin(call("book", "a"), call("pay", "b"))
    await host.idle()
    if ends == "before the resume":
        book.open.set()
        await settle()
    resumed = asyncio.create_task(host.run(Command(resume=APPROVE)))
    await pay.started.wait()
    book.open.set()
    await resumed
    assert book.calls == ["a"]
    assert host.requests[-1].outputs["a"] == ("book got seat 1", False)
    assert host.session.take_updates() == []


async def test_a_node_that_is_retried_repeats_no_call(start):
    book, failures = Gate(is_open=True), [ConnectionError()]
    node = ToolNode(session_tools(await start(book.tool)))

    async def flaky(state):
        update = await node.ainvoke(state)
        if failures:
            raise failures.pop()
        return update

    graph = StateGraph(list).add_node(flaky, retry_policy=RetryPolicy(0, jitter=False), timeout=60)
    turn = AIMessage("", tool_calls=[{"name": "book", "args": {}, "id": "a"}])
    [answer] = await graph.add_edge(START, "flaky").compile().ainvoke([turn])
    assert (answer.content, book.calls) == ("book got seat 1", ["a"])


async def test_a_run_that_the_bridge_cannot_follow_is_refused(serve, monkeypatch):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    monkeypatch.setattr(AsyncPregelLoop, "__aenter__", AsyncPregelLoop.__aenter__.__wrapped__)
    host.script.append([call("book")])
    with pytest.raises(RuntimeError, match="cannot follow this run"):
        await host.run()
    assert book.calls == []


async def test_outside_a_graph(start):
    pay = Gate("pay", needs_approval=True, is_open=True)
    book, guarded = session_tools(await start(Gate(is_open=True).tool, pay.tool))
    assert await book.ainvoke({"seat": 2}) == "book got seat 2"
    message = await guarded.ainvoke({"type": "tool_call", "name": "pay", "args": {}, "id": "c1"})
    assert (message.status, pay.calls) == ("error", [])
    with pytest.raises(NotImplementedError, match="use ainvoke"):
        book.invoke({})


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("first", "runs"), [(APPROVE, ["a"]), (REJECT, ["b"])])
async def test_duplicates_that_are_approved_one_by_one_run_once(
    start, host_type, restarts, first, runs
):
    book = Gate(needs_approval=True, on_duplicate="reject", is_open=True)
    host = host_type(await start(book.tool))
    host.script.append([call("book", "a"), call("book", "b")])
    state = await host.run()
    for answer in first, APPROVE:
        if restarts:
            saver, host = host.saver, host_type(await start(book.tool))
            host.saver = host.graph.checkpointer = saver
        pause = min(state["__interrupt__"], key=lambda pause: pause.value["tool_call_id"])
        state = await host.run(Command(resume={pause.id: answer}))
    assert book.calls == runs
    assert [output.is_error for output in host.requests[-1].outputs.values()].count(True) == 1


async def test_a_loop_inside_one_node_may_reuse_an_id(start):
    book = Gate(is_open=True)
    node = ToolNode(session_tools(await start(book.tool)))

    async def loop(state):
        for id in "12":
            calls = [{"name": "book", "args": {}, "id": "call_0"}]
            state += await node.ainvoke([AIMessage("", id=id, tool_calls=calls)])
        return state

    await StateGraph(list).add_node(loop).add_edge(START, "loop").compile().ainvoke([])
    assert book.calls == ["call_0", "call_0"]
