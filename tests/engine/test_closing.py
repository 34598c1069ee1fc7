import asyncio
import contextlib
import contextvars
import sys
import threading

import anyio
import pytest

from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import ClosedError, RunContext, Runtime, ToolCall, Toolset, tool


async def test_calls_are_refused_before_the_start_and_after_the_close():
    rt = Runtime([Probe().tool])
    await rt.aclose()
    with pytest.raises(ClosedError):
        rt.submit("job")
    with pytest.raises(ClosedError):
        await rt.session("s").start()
    async with rt:
        session = rt.session("s")
        await session.start()
    for closed in (rt, session):
        with pytest.raises(ClosedError):
            await closed.call("job")
        with pytest.raises(ClosedError):
            await closed.call_all([ToolCall("job")])
        await closed.aclose()


async def test_start_and_close_may_be_in_different_tasks_and_may_repeat():
    probe = Probe(flags=CANCELLABLE)
    probe.finish(1)
    rt = Runtime([probe.tool])
    before = asyncio.all_tasks()
    for _ in range(2):
        await asyncio.create_task(rt.start())
        assert (await rt.call("job", {"n": 1})).status == "ok"
        await asyncio.create_task(rt.aclose())
        assert asyncio.all_tasks() == before


async def test_a_close_cancels_what_it_may_and_waits_for_the_rest(start, caplog):
    caplog.set_level("INFO", "toolrt")
    search, pay = Probe("search", flags=CANCELLABLE), Probe("pay", on_duplicate="queue")
    rt = await start(search.tool, pay.tool)
    async with rt.session("s") as session:
        handles = [
            session.submit(name, {"n": n}) for n, name in enumerate(["search", "pay", "pay"])
        ]
        await settle()
        closing = asyncio.create_task(rt.aclose())
        await settle()
        assert not closing.done()
        assert "close is waiting" in caplog.text
        assert handles[1].call_id in caplog.text
        with pytest.raises(ClosedError):
            session.submit("pay", {"n": 3})
        pay.finish(1, 2)
        await closing
    assert [result.status for result in session.take_updates()] == ["cancelled", "ok", "ok"]


@pytest.mark.parametrize("through", ["asyncio", "anyio"])
@pytest.mark.parametrize("level", ["runtime", "session"])
async def test_cancelling_the_host_never_cancels_the_drain(start, through, level):
    probe, scope = Probe(), anyio.CancelScope()
    owner = Runtime([probe.tool]) if level == "runtime" else (await start(probe.tool)).session("s")

    async def host():
        with scope:
            async with owner:
                await owner.call("job", {"n": 1})

    task = asyncio.create_task(host())
    await probe.started(1)
    for _ in range(3):
        task.cancel() if through == "asyncio" else scope.cancel()
        await settle()
    assert not task.done()
    assert task.cancelling() <= 3  # A drain that spins is cancelled on every tick.
    probe.finish(1)
    await asyncio.wait([task])
    assert task.cancelled() or scope.cancelled_caught
    assert [result.status for result in owner.take_updates()] == ["ok"]


async def test_a_cancel_that_arrives_during_a_close_is_raised_after_it(start):
    probe = Probe()
    rt = await start(probe.tool)
    handle = rt.submit("job", {"n": 1})
    closing = asyncio.create_task(rt.aclose())
    await settle()
    closing.cancel()
    probe.finish(1)
    await asyncio.wait([closing])
    assert (closing.cancelled(), await statuses(handle)) == (True, ["ok"])


async def test_an_exception_in_the_host_passes_through_unwrapped():
    probe = Probe()
    probe.finish(1)
    rt = Runtime([probe.tool])

    async def host():
        async with rt:
            rt.submit("job", {"n": 1})
            raise KeyError

    with pytest.raises(KeyError):
        await host()
    assert [result.status for result in rt.take_updates()] == ["ok"]


@pytest.mark.parametrize("flags", [0, CANCELLABLE])
async def test_a_forced_close_reports_the_outcome_as_unknown(start, flags):
    probe = Probe(on_duplicate="queue", flags=flags)
    rt = await start(probe.tool)
    running, waiting = rt.submit("job", {"n": 1}), rt.submit("job", {"n": 2})
    await probe.started(1)
    probe.contexts[1].commit()
    await rt.aclose(timeout=0.01)
    assert await statuses(running, waiting) == ["unknown", "cancelled"]
    assert "outcome is unknown" in (await running.result()).content
    assert "never started" in (await waiting.result()).content


async def test_a_forced_close_cancels_the_coroutine_that_a_plain_function_returned(start):
    probe = Probe()
    rt = await start(tool(name="t", description="", execute=lambda _, ctx: probe.tool(1, ctx)))
    rt.submit("t")
    await probe.started(1)
    await rt.aclose(timeout=0)
    assert ("cancel", 1) in probe.log


async def test_a_second_close_can_force_the_first(start):
    probe = Probe()
    rt = await start(probe.tool)
    handle = rt.submit("job", {"n": 1})
    patient = asyncio.create_task(rt.aclose())
    await settle()
    await rt.aclose(timeout=0)
    await patient
    assert await statuses(handle) == ["unknown"]


async def test_an_abandoned_thread_is_answered_and_keeps_its_key_until_it_ends(start, caplog):
    entered, gate = threading.Event(), threading.Event()

    @tool(on_duplicate="queue", duplicate_within="global")
    def stuck(n: int = 1):
        entered.set()
        gate.wait()

    rt = await start(stuck, cancel_grace=0.01)
    async with rt.session("s") as session:
        handle = session.submit("stuck")
        await asyncio.to_thread(entered.wait)
        await session.aclose(timeout=0)
    assert "outcome is unknown" in (await handle.result()).content
    assert "call abandoned" in caplog.text
    assert (await rt.call("stuck")).status == "unknown"
    behind = rt.submit("stuck", {"n": 2})
    await settle()
    assert [call.state for call in rt.in_flight()] == ["waiting"]
    assert [call.state for call in rt.inspect()] == ["cancelling", "waiting"]
    assert "in stuck" in str(rt.inspect())
    gate.set()
    assert await statuses(behind) == ["ok"]
    assert rt.inspect() == []
    assert "abandoned call ended status='ok'" in caplog.text
    assert [(truth.status, truth.first) for truth in session.take_updates()] == [("ok", False)]
    assert await rt.unknown_calls() == []


async def test_a_forced_close_returns_whatever_hangs(caplog):
    gate = asyncio.Event()

    @tool
    async def stubborn():
        while not gate.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await gate.wait()

    class Hanging(Toolset):
        async def teardown(self):
            await asyncio.Event().wait()

    before = asyncio.all_tasks()
    rt = Runtime([stubborn, Hanging()], cancel_grace=0.01)
    rt.subscribe(lambda event: asyncio.Event().wait())
    await rt.start()
    rt.submit("stubborn")
    await settle()
    await rt.aclose(timeout=0)
    for event in ("call abandoned", "listener abandoned"):
        assert event in caplog.text
    assert "service abandoned service='toolrt toolset'" in caplog.messages
    gate.set()
    await asyncio.wait(asyncio.all_tasks() - before)


async def test_bodies_may_close_their_own_runtime(start):
    probe, seen = Probe(), []

    @tool(on_duplicate="queue", duplicate_key="args")
    async def hang_up(n: int, ctx: RunContext):
        await ctx.session.aclose()
        seen.append(probe.running)

    rt = await start(hang_up, probe.tool)
    handles = [rt.submit("job", {"n": 1}), *(rt.submit("hang_up", {"n": n}) for n in (1, 1, 2))]
    await settle()
    probe.finish(1)
    assert await statuses(*handles) == ["ok"] * 4
    assert seen == [0, 0, 0]


async def test_a_listener_may_close_the_runtime(start):
    rt = await start()
    closed = asyncio.Event()

    async def listener(event):
        await rt.aclose()
        closed.set()

    rt.subscribe(listener)
    await rt.call("nope")
    await closed.wait()
    with pytest.raises(ClosedError):
        rt.submit("nope")


def test_a_loop_that_ends_without_a_close_does_not_hang():
    probe = Probe()
    rt = Runtime([probe.tool])

    async def main():
        await rt.start()
        rt.submit("job", {"n": 1})
        await probe.started(1)
        rt.submit("job", {"n": 2})
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()

    asyncio.run(main())
    torn, unstarted = sorted(rt.take_updates(), key=lambda result: result.status != "unknown")
    assert "outcome is unknown" in torn.content
    assert "never started" in unstarted.content
    assert probe.starts == [1]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there is no eager task factory")
def test_a_call_whose_eager_task_is_cancelled_before_its_body_is_not_unknown():
    probe = Probe()

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with Runtime([probe.tool]) as rt:
            handle = rt.submit("job", {"n": 1})
            next(task for task in asyncio.all_tasks() if task.get_name() == "job").cancel()
            return await statuses(handle)

    assert (asyncio.run(main()), probe.starts) == (["cancelled"], [])


async def test_a_body_that_a_close_waits_for_can_make_nested_calls(start):
    probe, receipt = Probe(), Probe("receipt", flags=CANCELLABLE)
    receipt.finish(1)

    @tool
    async def pay(ctx: RunContext):
        await ctx.session.call("job", {"n": 1})
        [reply] = await ctx.session.call_all([ToolCall("receipt", {"n": 1})])
        return reply.status

    rt = await start(probe.tool, receipt.tool, pay)
    handle = rt.submit("pay")
    await probe.started(1)
    closing = asyncio.create_task(rt.aclose())
    await settle()
    probe.finish(1)
    await closing
    assert (await handle.result()).content == "ok"


async def test_a_task_that_outlived_its_body_cannot_make_calls_during_a_close(start):
    probe, left = Probe(), []

    @tool
    async def leave():
        left.append(contextvars.copy_context())

    rt = await start(probe.tool, leave)
    await rt.call("leave")
    rt.submit("job", {"n": 1})
    closing = asyncio.create_task(rt.aclose())
    await settle()
    with pytest.raises(ClosedError):
        left[0].run(rt.submit, "nope")
    probe.finish(1)
    await closing


@pytest.mark.parametrize("retry_stays", [True, False])
async def test_a_close_leaves_a_redelivered_call_to_the_session_that_retried(start, retry_stays):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    async with rt.session("s") as first, rt.session("s") as retry:
        _, handle = (each.submit("job", {"n": 1}, call_id="c") for each in (first, retry))
        closing = asyncio.create_task(first.aclose())
        await settle()
        assert not closing.done()
        if retry_stays:
            probe.finish(1)
            await closing
    assert await statuses(handle) == ["ok" if retry_stays else "cancelled"]


async def test_a_body_s_close_waits_for_a_body_that_is_closing_another_session(start):
    probe = Probe()

    @tool
    async def delegate(depth: int):
        async with rt.session(f"sub {depth}") as sub:
            sub.submit("delegate", {"depth": 0}) if depth else sub.submit("job", {"n": 1})
            await settle()
            await settle()
        return [result.status for result in sub.take_updates()]

    rt = await start(probe.tool, delegate)
    handle = rt.submit("delegate", {"depth": 1})
    for _ in range(5):
        await settle()
    probe.finish(1)
    assert (await handle.result()).output == ["ok"]


async def test_a_task_that_a_toolset_spawned_gets_a_whole_close(start):
    probe, stored, go = Probe(), [], asyncio.Event()
    probe.finish(1)

    class Consumer(Toolset):
        async def setup(self):
            self.task = asyncio.create_task(self.consume())

        async def consume(self):
            await go.wait()
            async with rt.session("s") as session:
                session.subscribe(store)
                session.submit("job", {"n": 1})
            return len(stored)

    async def store(event):
        await settle()
        stored.append(event)

    consumer = Consumer()
    rt = await start(probe.tool, consumer)
    go.set()
    assert await consumer.task == 2


@pytest.mark.parametrize("flags", [0, CANCELLABLE])
async def test_a_body_that_returned_is_ok_when_a_forced_close_stops_its_middleware(start, flags):
    async def redact(ctx, args, run):
        await run(args)
        await asyncio.Event().wait()

    probe = Probe(flags=flags)
    probe.finish(1)
    rt = await start(probe.tool, middleware=[redact])
    handle = rt.submit("job", {"n": 1})
    await settle()
    await rt.aclose(timeout=0)
    result = await handle.result()
    assert (result.status, result.output, "done" in result.content) == ("ok", None, False)


async def test_a_runtime_that_abandoned_a_listener_can_start_and_close_again(start):
    rt = await start(cancel_grace=0.01)
    unsubscribe = rt.subscribe(lambda event: asyncio.Event().wait())
    await rt.call_all([ToolCall("nope")] * 2)
    await rt.aclose(timeout=0)
    unsubscribe()
    await settle()
    async with rt:
        assert (await rt.call("nope")).status == "unknown_tool"


async def test_every_session_refuses_before_a_runtime_s_close_cancels_anything(start, caplog):
    rt = await start(Probe(flags=CANCELLABLE).tool)
    async with rt.session("a") as first, rt.session("b") as second:
        first.subscribe(lambda event: second.submit("nope"))
        first.submit("job", {"n": 1})
        await rt.aclose()
    assert (second.take_updates(), "ClosedError" in caplog.text) == ([], True)


@pytest.mark.parametrize("order", [1, -1])
async def test_a_body_that_closes_and_one_that_cancels_it_do_not_deadlock(start, order):
    @tool(flags=CANCELLABLE)
    async def hang_up(ctx: RunContext):
        with anyio.CancelScope(shield=True):
            await asyncio.sleep(0)
            await ctx.session.aclose()

    @tool
    async def stop(ctx: RunContext):
        await asyncio.sleep(0)
        await ctx.session.cancel("a")

    rt = await start(hang_up, stop)
    replies = await rt.call_all([ToolCall("hang_up", call_id="a"), ToolCall("stop")][::order])
    assert [reply.status for reply in replies] == ["ok", "ok"]
