"""Deadlines and expiry, in virtual time."""

import asyncio
import math
import time
from contextlib import suppress

import anyio
import pytest

from tests.probe import CANCELLABLE, now, virtual
from toolrt import Cancelled, RunContext, Runtime, tool


async def work(seconds: float, ctx: RunContext, cleanup: float = 0, commit: bool = False):
    if commit:
        ctx.commit()
    try:
        await asyncio.sleep(seconds)
    finally:
        await asyncio.sleep(cleanup)
    return "done"


@virtual
async def test_a_cancellable_body_is_stopped_at_its_timeout_counted_from_its_start():
    async with Runtime([tool(work, flags=CANCELLABLE, timeout=10, max_concurrency=1)]) as rt:
        rt.submit("work", {"seconds": 9})
        reply = await rt.call("work", {"seconds": 11, "cleanup": 2})
        assert (reply.status, reply.final, now()) == ("timed_out", True, 21)
        assert "was stopped" in reply.content


@pytest.mark.parametrize(("flags", "commit"), [(0, False), (CANCELLABLE, True)])
@virtual
async def test_a_body_that_cannot_be_stopped_stays_in_flight_and_its_result_follows(flags, commit):
    async with Runtime([tool(work, flags=flags, on_duplicate="reject")], timeout=10) as rt:
        reply = await rt.call("work", {"seconds": 60, "commit": commit})
        assert (reply.status, reply.final, now()) == ("timed_out", False, 10)
        assert "may still take effect. Do not retry" in reply.content
        assert (await rt.call("work", {"seconds": 1})).status == "rejected"
    [late] = rt.take_updates()
    assert (late.status, late.first, late.final, now()) == ("ok", False, True, 60)


@virtual
async def test_past_the_grace_the_caller_is_answered_without_the_body():
    @tool(flags=CANCELLABLE, timeout=10)
    async def deaf():
        for _ in range(3):
            try:
                await asyncio.sleep(1000)
            except asyncio.CancelledError:
                hits.append(now())

    hits = []
    async with Runtime([deaf]) as rt:
        reply = await rt.call("deaf")
        assert (reply.status, reply.final, now()) == ("timed_out", False, 15)
    assert hits == [10, 15, 20]
    assert [late.status for late in rt.take_updates()] == ["ok"]


@virtual
async def test_a_thread_is_answered_at_its_timeout_and_asked_to_stop():
    @tool(flags=CANCELLABLE, timeout=10)
    def poll(ctx: RunContext):
        while not ctx.cancel_requested:
            time.sleep(3)
        raise Cancelled

    async with Runtime([poll]) as rt:
        reply = await rt.call("poll")
        assert (reply.status, reply.final, now()) == ("timed_out", False, 10)
    assert [(late.status, late.final) for late in rt.take_updates()] == [("timed_out", True)]


@virtual
async def test_updates_do_not_reset_the_timeout():
    @tool(flags=CANCELLABLE, timeout=10)
    async def chatty(ctx: RunContext):
        while True:
            await ctx.update("still here")
            await asyncio.sleep(3)

    async with Runtime([chatty]) as rt:
        assert ((await rt.submit("chatty").result()).status, now()) == ("timed_out", 10)


@virtual
async def test_a_tool_s_own_timeout_overrides_the_default():
    async with Runtime([tool(work, timeout=math.inf)], timeout=1) as rt:
        assert (await rt.call("work", {"seconds": 5})).status == "ok"


@virtual
async def test_a_forced_close_takes_its_timeout_and_one_grace():
    async with Runtime([tool(work)]) as rt:
        handle = rt.submit("work", {"seconds": 100, "cleanup": 3})
        await rt.aclose(timeout=10)
        assert ((await handle.result()).status, now()) == ("unknown", 13)


@virtual
async def test_the_grace_starts_afresh_when_a_forced_close_stops_middleware():
    async def audit(ctx, args, run):
        await run(args)
        await work(100, ctx, cleanup=4)

    async with Runtime([tool(work, flags=CANCELLABLE)], middleware=[audit]) as rt:
        handle = rt.submit("work", {"seconds": 0})
        await asyncio.sleep(1)
        await rt.aclose(timeout=2)
        assert ((await handle.result()).status, now()) == ("ok", 7)


@virtual
async def test_a_cancel_that_passed_as_the_body_s_own_is_repeated_after_the_grace():
    @tool(flags=CANCELLABLE)
    async def body():
        try:
            with anyio.CancelScope() as own:
                own.cancel()
                asyncio.get_running_loop().call_soon(rt.interrupt)
                await asyncio.sleep(100)
        finally:
            await asyncio.sleep(100)

    async with Runtime([body]) as rt:
        assert ((await rt.call("body")).status, now()) == ("cancelled", 5)


@virtual
async def test_cancel_after_cancel_may_pass_as_the_body_s_own():
    @tool(flags=CANCELLABLE, timeout=2)
    async def body():
        for _ in range(2):
            with suppress(asyncio.CancelledError), anyio.move_on_after(1):
                try:
                    await asyncio.sleep(100)
                finally:
                    with anyio.CancelScope(shield=True):
                        await asyncio.sleep(3)

    async with Runtime([body]) as rt:
        assert ((await rt.submit("body").result()).status, now()) == ("ok", 8)


@virtual
async def test_a_remembered_result_expires_however_often_it_is_reused():
    async with Runtime([tool(work, remember=10)]) as rt:
        reused = []
        for _ in range(4):
            reused.append((await rt.call("work", {"seconds": 0})).reused_from is not None)
            await asyncio.sleep(4)
    assert reused == [False, True, True, False]


@pytest.mark.parametrize("cap", [{"max_remembered": 2}, {"max_remembered_size": 9}])
@virtual
async def test_the_oldest_cached_results_make_way(cap):
    async with Runtime([tool(work, remember=1000, read_only=True)], **cap) as rt:
        replies = [await rt.call("work", {"seconds": n}) for n in (1, 2, 3, 3, 2, 1)]
    assert [reply.reused_from is not None for reply in replies] == [0, 0, 0, 1, 1, 0]


@virtual
async def test_a_thread_that_returns_just_as_it_is_abandoned_is_ok():
    async with Runtime([tool(lambda: time.sleep(8), name="charge")]) as rt:
        handle = rt.submit("charge")
        await asyncio.sleep(3)
        await rt.aclose(timeout=0)
    assert ((await handle.result()).status, now()) == ("ok", 8)


@virtual
async def test_the_coroutine_that_a_plain_function_gives_can_be_cancelled():
    waiting = tool(lambda: asyncio.sleep(100), name="wait", flags=CANCELLABLE, timeout=10)
    async with Runtime([waiting]) as rt:
        reply = await rt.call("wait")
        assert (reply.status, reply.final, now()) == ("timed_out", True, 10)


@pytest.mark.parametrize("read_only", [False, True])
@virtual
async def test_only_a_tool_with_side_effects_is_said_to_be_able_to_take_effect(read_only):
    async with Runtime([tool(work, timeout=1, read_only=read_only)]) as rt:
        reply = await rt.call("work", {"seconds": 2})
    assert (reply.final, "may still take effect" in reply.content) == (False, not read_only)
