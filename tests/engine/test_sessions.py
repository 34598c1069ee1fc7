import asyncio
import contextvars
import gc
import threading
import weakref

import anyio
import pytest

from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import RunContext, Runtime, ToolCall, tool

request = contextvars.ContextVar("request", default=None)


@tool
async def whoami(ctx: RunContext):
    seen = request.get()
    request.set("changed by the body")
    return ctx.userdata, ctx.tenant, ctx.session_id, ctx.call_id, ctx.name, ctx.fence, seen


async def test_a_session_inherits_what_it_leaves_out(start):
    rt = await start(whoami, userdata="base")
    async with rt.session("a", tenant="t") as a, rt.session("b", userdata=None) as b:
        outputs = [(await each.call("whoami", call_id="c")).output[:6] for each in (rt, a, b)]
    assert outputs == [
        ("base", None, None, "c", "whoami", None),
        ("base", "t", "a", "c", "whoami", None),
        (None, None, "b", "c", "whoami", None),
    ]


async def test_a_body_gets_a_copy_of_its_submitter_s_context_even_after_waiting(start):
    rt = await start(whoami.replace(on_duplicate="queue"), whoami.replace(name="at_once"))
    handles = []
    for value in "abc":
        request.set(value)
        handles.append(rt.submit("whoami"))
    assert [(await handle.result()).output[-1] for handle in handles] == ["a", "b", "c"]
    assert (await rt.call("at_once")).output[-1] == request.get() == "c"


async def test_sessions_are_sealed(start):
    probe = Probe(flags=CANCELLABLE, on_duplicate="replace")
    rt = await start(probe.tool)
    async with rt.session("a", tenant="t") as a, rt.session("a", tenant="u") as b:
        a.submit("job", {"n": 1}, call_id="c")
        await probe.started(1)
        for stranger in (rt, b):
            stranger.interrupt(background=True)
            assert (stranger.in_flight(), await stranger.cancel("c")) == ([], False)
        b.submit("job", {"n": 1}, call_id="c")
        await settle()
        assert probe.peak == 2
        probe.finish(1)
        await settle()
        assert [len(each.take_updates()) for each in (rt, a, b)] == [0, 1, 1]


async def test_openers_of_one_conversation_share_it_but_drain_only_their_own(start):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    async with rt.session("s", userdata="outer") as outer:
        outer.submit("job", {"n": 1}, call_id="kept")
        async with rt.session("s", userdata="inner") as inner:
            inner.submit("job", {"n": 2}, call_id="dropped")
            await probe.started(1, 2)
            assert [probe.contexts[n].userdata for n in (1, 2)] == ["outer", "inner"]
            assert [call.call_id for call in inner.in_flight("job")] == ["kept", "dropped"]
        assert [result.call_id for result in outer.take_updates()] == ["dropped"]
        assert outer.in_flight()[0].arguments == {"n": 1, "key": ""}
    async with rt.session("s") as later:
        assert [result.call_id for result in later.take_updates()] == ["kept"]
    assert outer.take_updates() == []


async def test_a_closed_session_is_freed(start):
    class Big:
        pass

    rt = await start(whoami.replace(on_duplicate="reject", flags=CANCELLABLE, max_concurrency=1))
    userdata = Big()
    async with rt.session("s", userdata=userdata) as session:
        session.watch_tools(print)
        session.submit("whoami")
        await session.call("whoami")
    reference = weakref.ref(userdata)
    del userdata, session
    await settle()
    gc.collect()
    assert reference() is None


async def test_a_turn_is_admitted_before_any_body_starts_and_answered_in_order(start):
    seen = []

    @tool
    async def look(n: int, ctx: RunContext):
        seen.append(len(ctx.session.in_flight()))
        for _ in range(3 - n):
            await asyncio.sleep(0)
        return n

    rt = await start(look)
    replies = await rt.call_all([ToolCall("look", {"n": n}) for n in range(3)])
    assert ([reply.output for reply in replies], seen) == ([0, 1, 2], [3, 3, 3])
    assert await rt.call_all([]) == []


async def test_submit_returns_before_the_body_starts(start):
    probe = Probe()
    rt = await start(probe.tool)
    rt.submit(ToolCall("job", b'{"n": 1}'))
    assert probe.log == []
    await probe.started(1)


async def test_a_loop_of_calls_starves_no_other_task(start):
    rt = await start(whoami)
    for name in ("whoami", "nope"):
        ticked = asyncio.Event()
        asyncio.get_running_loop().call_soon(ticked.set)
        for _ in range(20):
            await rt.call(name)
        assert ticked.is_set()


async def test_threads_have_a_limit_of_their_own(start):
    gate, entered = threading.Event(), threading.Semaphore(0)

    @tool
    def block():
        entered.release()
        gate.wait()
        return threading.current_thread() is not threading.main_thread(), request.get()

    rt = await start(block)
    request.set("mine")
    handles = [rt.submit("block") for _ in range(70)]
    for _ in range(64):
        await anyio.to_thread.run_sync(entered.acquire)  # The host's own threads still run.
    assert rt.stats()["block"].waiting == 6
    gate.set()
    assert {(await handle.result()).output for handle in handles} == {(True, "mine")}


async def test_a_plain_function_that_gives_a_coroutine_is_awaited(start):
    rt = await start(tool(name="t", description="", execute=lambda a, c: asyncio.sleep(0, "hi")))
    assert (await rt.call("t")).content == "hi"


async def test_misuse_by_the_host_raises_and_runs_nothing(start):
    probe = Probe()
    rt = await start(probe.tool)
    with pytest.raises(TypeError, match="ToolCall"):
        await rt.call_all([ToolCall("job", {"n": 1}), ("job", {})])
    with pytest.raises(TypeError, match="either"):
        await rt.call(ToolCall("job"), {"n": 1})
    with pytest.raises(TypeError, match="approved"):
        ToolCall("job", approved="no")
    with pytest.raises(RuntimeError, match="event loop"):
        await asyncio.to_thread(rt.submit, "job", {"n": 1})
    with pytest.raises(RuntimeError, match="started already"):
        await rt.start()
    assert (rt.in_flight(), probe.log) == ([], [])
    probe.finish(1)
    assert await statuses(rt.submit("job", {"n": 1})) == ["ok"]


@pytest.mark.parametrize(
    "option",
    [
        {"timeout": -1},
        {"timeout": float("nan")},
        {"cancel_grace": 0},
        {"max_concurrency": 0},
        {"max_in_flight": 1.5},
        {"max_content_chars": None},
        {"middleware": [1]},
    ],
)
def test_a_wrong_runtime_option_fails_at_once(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Runtime([], **option)
