import asyncio

import pytest

from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import CallProgress, RunContext, ToolCall, control_tools, tool


def brief(results):
    return [(r.status, r.output, r.first, r.final) for r in results]


async def test_the_first_update_answers_and_the_rest_follow(start):
    probe = Probe()
    rt = await start(probe.tool)
    caller = asyncio.create_task(rt.call("job", {"n": 1}))
    await probe.started(1)
    ctx = probe.contexts[1]
    await ctx.update({"step": 1})
    reply = await caller
    assert brief([reply]) == [("running", {"step": 1}, True, False)]
    assert "has not finished" in reply.content
    assert '{"step":1}' in reply.content
    assert not reply.is_error
    await ctx.update(2)
    await ctx.update(3)
    assert brief(rt.take_updates()) == [("running", 3, False, False)]
    await ctx.update(4)
    probe.finish(1)
    await settle()
    await ctx.update("too late")
    assert brief(rt.take_updates()) == [("ok", "done 1", False, True)]
    assert rt.take_updates() == []


@tool
async def steps(ctx: RunContext):
    await ctx.update(1)
    await ctx.update(2)
    return 3


async def test_a_missed_reply_is_never_superseded(start):
    rt = await start(steps)
    rt.submit("steps")
    await settle()
    assert brief(rt.take_updates()) == [("running", 1, True, False), ("ok", 3, False, True)]


async def test_what_a_handle_has_returned_counts_as_taken(start):
    rt = await start(steps)
    early, late = rt.submit("steps"), rt.submit("steps")
    await early.result()
    await settle()
    await late.reply()
    assert [(r.call_id, r.output) for r in rt.take_updates()] == [
        (early.call_id, 1),
        (late.call_id, 3),
    ]


async def test_a_result_that_is_awaited_is_not_also_an_update(start):
    probe = Probe()
    rt = await start(probe.tool, steps)
    batches = []

    async def consume():
        async for batch in rt.updates():
            batches.extend(batch)

    consumer = asyncio.create_task(consume())
    probe.finish(1)
    await rt.submit("job", {"n": 1}).result()
    handle = rt.submit("steps")
    await handle.reply()
    await handle.result()
    await rt.aclose()
    await consumer
    assert [result for result in batches if result.first or result.final] == []


async def test_an_update_never_overtakes_its_reply(start):
    probe = Probe()
    rt = await start(probe.tool, steps)
    turn = asyncio.create_task(rt.call_all([ToolCall("steps"), ToolCall("job", {"n": 1})]))
    await settle()
    assert rt.take_updates() == []
    probe.finish(1)
    assert [reply.status for reply in await turn] == ["running", "ok"]
    assert brief(rt.take_updates()) == [("ok", 3, False, True)]


async def test_updates_waits_and_ends_after_the_close_s_last_result(start):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    async with rt.session("s") as session:

        async def consume():
            return [[result.status for result in batch] async for batch in session.updates()]

        consumer = asyncio.create_task(consume())
        session.submit("job", {"n": 1})
        session.submit("job", {"n": 2})
        probe.finish(1)
        await settle()
    assert await consumer == [["ok"], ["cancelled"]]


async def test_without_background_an_update_is_only_progress(start):
    rt = await start(steps)
    events = []
    async with rt.session("s", background=False) as session:
        session.subscribe(events.append)
        assert brief([await session.call("steps")]) == [("ok", 3, True, True)]
    assert [event.message for event in events if isinstance(event, CallProgress)] == ["1", "2"]
    assert session.take_updates() == []


async def test_a_session_keeps_ten_thousand_untaken_results(start, caplog):
    rt = await start()
    for n in range(10_001):
        rt.submit(ToolCall("nope", call_id=f"c{n}"))
    kept = rt.take_updates()
    assert (len(kept), kept[0].call_id) == (10_000, "c1")
    [record] = caplog.records
    assert record.levelname == "ERROR"
    assert "call_id='c0'" in record.message


async def test_the_model_manages_its_own_calls(start):
    search, pay = Probe("search", flags=CANCELLABLE), Probe("pay")
    rt = await start(search.tool, pay.tool, *control_tools)
    searching = rt.submit("search", {"n": 1}, call_id="s")
    rt.submit("pay", {"n": 1}, call_id="p")
    await settle()
    async with rt.session("other") as other:
        assert (await other.call("list_running_calls")).output == []
        assert "not running" in (await other.call("cancel_call", {"call_id": "s"})).content
    listed = (await rt.call("list_running_calls")).output
    assert [(c["call_id"], c["arguments"]["n"], c["cancellable"]) for c in listed] == [
        ("s", 1, True),
        ("p", 1, False),
    ]
    assert (await rt.call("cancel_call", {"call_id": "s"})).content == "Call s was cancelled."
    assert await statuses(searching) == ["cancelled"]
    refused = await rt.call("cancel_call", {"call_id": "p"})
    assert (refused.status, "cannot be cancelled" in refused.content) == ("error", True)


async def test_iterating_a_handle_takes_each_of_its_results(start):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    handle, seen = rt.submit("job", {"n": 1}), []
    await probe.started(1)
    await probe.contexts[1].update(1)
    async for result in handle:
        seen.append(result)
        if len(seen) == 1:
            await probe.contexts[1].update(2)
        handle.interrupt()
        assert rt.take_updates() == []
    assert [(result.status, result.output) for result in seen] == [
        ("running", 1),
        ("running", 2),
        ("cancelled", None),
    ]


async def test_control_tools_work_under_a_full_limit_and_a_reused_id_and_show_no_secrets(start):
    async def sign(ctx, args, run):
        if ctx.name == "job":
            args["key"] = "secret"
        return await run(args)

    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool, *control_tools, max_concurrency=1, middleware=[sign])
    rt.submit("job", {"n": 1}, call_id="0")
    await probe.started(1)
    assert (await rt.call("list_running_calls")).output[0]["arguments"] == {"n": 1}
    assert "was cancelled" in (await rt.call("cancel_call", {"call_id": "0"}, call_id="0")).content


async def test_a_barge_in_spares_the_nested_calls_of_a_background_call(start):
    probe = Probe(flags=CANCELLABLE)

    @tool
    async def research(ctx: RunContext):
        await ctx.update("on it")
        return (await ctx.session.call("job", {"n": 1})).status

    rt = await start(probe.tool, research)
    handle = rt.submit("research")
    await probe.started(1)
    rt.interrupt()
    probe.finish(1)
    assert (await handle.result()).content == "ok"


async def test_take_updates_can_leave_some(start):
    rt = await start()
    for call_id in "abc":
        rt.submit("nope", call_id=call_id)
    taken = rt.take_updates(lambda result: result.call_id == "b") + rt.take_updates()
    assert [result.call_id for result in taken] == ["b", "a", "c"]


async def test_updates_that_are_put_back_come_first_and_once(start):
    rt = await start(steps)
    await rt.call("steps", call_id="a")
    await rt.call("steps", call_id="b")
    await settle()
    taken = rt.take_updates()
    await rt.call("steps", call_id="c")
    await rt.aclose()
    rt.put_back(taken)
    rt.put_back(iter(taken))
    assert [result.call_id for result in rt.take_updates()] == ["a", "b", "c"]


async def test_putting_back_wakes_a_reader(start):
    rt = await start(steps)
    await rt.call("steps")
    await settle()
    taken = rt.take_updates()
    reader = asyncio.ensure_future(anext(rt.updates()))
    await settle()
    rt.put_back(taken)
    assert await reader == taken


async def test_each_caller_hears_the_progress_of_its_call_until_the_reply(start):
    probe, first, second = Probe(), [], []
    rt = await start(probe.tool)
    callers = [
        asyncio.ensure_future(rt.call("job", {"n": 1}, call_id="same", on_progress=heard.append))
        for heard in (first, second)
    ]
    await probe.started(1)
    probe.contexts[1].progress("begun")
    await probe.contexts[1].update("halfway")
    await asyncio.gather(*callers)
    probe.contexts[1].progress("too late")
    probe.finish(1)
    assert [event.message for event in first] == ["begun", "halfway"]
    assert second == first


async def test_a_handle_hears_the_progress_of_its_own_call_alone(start):
    probe = Probe()
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}, call_id="same") for n in (1, 2)]
    heard = []
    stop = handles[0].watch_progress(lambda event: heard.append(event.message))
    await probe.started(2)
    probe.contexts[1].progress("mine")
    probe.contexts[2].progress("theirs")
    stop()
    probe.contexts[1].progress("too late")
    probe.finish(1)
    probe.finish(2)
    await handles[0].result()
    assert heard == ["mine"]


async def test_a_reader_that_puts_each_batch_back_lets_other_tasks_run(start):
    rt = await start(steps)
    await rt.call("steps")
    await settle()
    other = asyncio.create_task(asyncio.Event().wait())
    other.cancel()
    updates = rt.updates()
    for _ in range(3):
        rt.put_back(await anext(updates))
    assert other.done()
    await updates.aclose()


async def test_only_results_can_be_put_back(start):
    rt = await start(steps)
    with pytest.raises(TypeError, match="ToolResult"):
        rt.put_back("ab")
    assert rt.take_updates() == []
