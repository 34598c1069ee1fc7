"""What holds in the two frameworks that stay live between turns."""

import asyncio

import pytest

from tests.bridges.hosts import call
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.tools import Gate, costly, finishing, settle
from toolrt import RunContext, ToolFlag, tool


@pytest.fixture(params=[LiveKit, Pipecat])
def host_type(request):
    return request.param


async def test_each_update_makes_the_model_speak_and_progress_does_not(serve):
    steps = asyncio.Queue()

    @tool
    async def search(ctx: RunContext) -> str:
        for update in ("first {find}", "second find"):
            await ctx.update(update)
            await steps.get()
            ctx.progress("private")
        return "last find"

    host = await serve(search)
    await host.begin(call("search"))
    for find in ("first {find}", "second find", "last find"):
        request = await host.until(lambda request, find=find: find in request.text)
        steps.put_nowait(None)
    assert "private" not in request.text


async def test_a_quick_call_is_not_held_up_by_a_background_one(serve):
    slow, quick = Gate("slow", updates=["looking"]), Gate("quick")
    host = await serve(slow.tool, quick.tool)
    await host.begin(call("slow", "a"), call("quick", "b"))
    await quick.started.wait()
    quick.open.set()
    await host.outputs("a", "b")
    assert slow.finished == []


async def test_an_interruption_spares_a_call_in_the_background(serve):
    search = Gate("search", updates=["looking"], flags=ToolFlag.CANCELLABLE)
    host = await serve(search.tool)
    await host.ask(call("search"))
    await host.interrupt()
    await host.idle()
    search.open.set()
    await host.until(lambda request: "search got seat 1" in request.text)


async def test_an_interruption_spares_calls_that_this_model_did_not_make(serve):
    search = Gate("search", flags=ToolFlag.CANCELLABLE)
    host = await serve(search.tool)
    other = host.session.submit("search", call_id="other")
    finished = finishing(host.session, "c1")
    await search.started.wait()
    search.started.clear()
    await host.begin(call("search"))
    await search.started.wait()
    await host.interrupt()
    await finished.wait()
    search.open.set()
    assert (await other.reply()).status == "ok"


async def test_ending_the_conversation_stops_a_cancellable_call(serve):
    search = Gate("search", updates=["looking"], flags=ToolFlag.CANCELLABLE)
    host = await serve(search.tool)
    finished = finishing(host.session, "c1")
    await host.ask(call("search"))
    await host.close()
    await finished.wait()
    assert search.stopped.is_set()
    assert host.session.in_flight() == []


async def test_the_approver_is_asked_about_the_calls_that_need_it(serve):
    asked = []

    async def approve(call):
        asked.append(call.call_id)
        return call.call_id == "b"

    book = Gate(needs_approval=costly, is_open=True)
    host = await serve(book.tool, approve=approve)
    outputs = await host.ask(
        call("book", "a", seat=1), call("book", "b", seat="11"), call("book", "c", seat=12)
    )
    assert asked == ["b", "c"]
    assert book.calls == ["a", "b"]
    assert "denied" in outputs["c"].text


async def test_without_an_approver_the_call_does_not_run(serve):
    book = Gate(needs_approval=True, is_open=True)
    host = await serve(book.tool)
    assert "approval" in (await host.ask(call("book")))["c1"].text
    assert book.calls == []


async def test_a_spoken_yes_does_not_cancel_what_it_approves(serve):
    async def approve(call):
        await host.interrupt()
        return True

    book = Gate(needs_approval=True, flags=ToolFlag.CANCELLABLE)
    host = await serve(book.tool, approve=approve)
    finished = finishing(host.session, "c1")
    await host.begin(call("book"))
    await book.started.wait()
    await settle()
    book.open.set()
    await finished.wait()
    assert book.finished == ["c1"]


@pytest.mark.parametrize("ends", ["between the sessions", "in the second"])
async def test_the_model_hears_what_an_earlier_session_left(start, host_type, ends):
    book = Gate(updates=["looking"])
    runtime = await start(book.tool)
    finished = finishing(runtime, "c1")
    async with runtime.session("alice", detach=True) as session:
        await session.call("book", call_id="c1")
    if ends == "between the sessions":
        book.open.set()
        await finished.wait()
    async with runtime.session("alice") as session:
        host = host_type(session)
        await host.open()
        book.open.set()
        await finished.wait()
        await settle()
        heard = [str((await host.chat()).raw).count("book got seat 1") for _ in range(2)]
        await host.close()
        assert (heard, session.take_updates()) == ([1, 1], [])


async def test_an_earlier_result_stays_if_the_model_is_never_asked(start, host_type):
    async with (await start(Gate(is_open=True).tool)).session("alice") as session:
        session.put_back([result := await session.call("book")])
        host = host_type(session)
        await host.open()
        await settle()
        await host.close()
        assert session.take_updates() == [result]


async def test_a_runtimes_other_results_reach_no_caller(start, host_type):
    runtime = await start(Gate(is_open=True).tool)
    runtime.put_back([result := await runtime.call("book", call_id="c1")])
    host = host_type(runtime)
    await host.open()
    request = await host.chat()
    await host.close()
    assert "book got" not in str(request.raw)
    assert runtime.take_updates() == [result]
