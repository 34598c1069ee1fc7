import asyncio
import contextvars
import gc
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import anyio
import pytest

from toolrt import OutcomeUnknown, Runtime, tool
from toolrt._run.threads import Threads
from toolrt.testing import run_virtual


@pytest.fixture
async def threads():
    threads = Threads()
    yield threads
    await threads.aclose()


def run(threads, function, cancel_requested=False):
    job = tool(name="job", execute=lambda args, ctx: function())
    return threads.run(job, {}, SimpleNamespace(cancel_requested=cancel_requested))


class Held:
    """A body that waits at a gate, and then calls a function."""

    def __init__(self, then=lambda: "done"):
        self.entered, self.gate, self.then = threading.Event(), threading.Event(), then

    def __call__(self):
        self.thread = threading.current_thread()
        self.entered.set()
        self.gate.wait()
        return self.then()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


async def test_one_thread_serves_calls_that_come_one_at_a_time(threads):
    used = {await run(threads, threading.current_thread) for _ in range(20)}
    assert len(used) == 1
    assert threading.current_thread() not in used


async def test_every_body_has_a_thread_at_once(threads):
    for width in (3, 40, 10):
        barrier = threading.Barrier(width)
        places = await asyncio.gather(*(run(threads, barrier.wait) for _ in range(width)))
        assert sorted(places) == list(range(width))


@pytest.mark.parametrize("kind", [KeyError, SystemExit, asyncio.CancelledError])
async def test_it_raises_what_the_body_raised(threads, kind):
    def body():
        raise kind("why")

    with pytest.raises(kind, match="why"):
        await run(threads, body)


async def test_a_lazy_result_is_drained_on_the_thread_until_a_cancel(threads):
    def body():
        return (threading.current_thread().name for _ in range(2))

    assert await run(threads, body) == ["toolrt", "toolrt"]
    with pytest.raises(asyncio.CancelledError):
        await run(threads, body, cancel_requested=True)


async def test_a_body_gets_a_copy_of_the_context(threads):
    request = contextvars.ContextVar("request")
    request.set("mine")
    assert await run(threads, lambda: (request.get(), request.set("changed"))[0]) == "mine"
    assert await run(threads, request.get) == "mine"


async def test_a_body_can_call_back_into_the_loop(threads):
    def body():
        anyio.from_thread.check_cancelled()
        loop = anyio.from_thread.run_sync(asyncio.get_running_loop)
        return loop, anyio.from_thread.run(asyncio.sleep, 0, "slept")

    assert await run(threads, body) == (asyncio.get_running_loop(), "slept")


def test_a_body_can_run_a_loop_of_its_own():
    async def main():
        threads = Threads()
        try:
            return await run(threads, lambda: anyio.run(asyncio.sleep, 0, "slept"))
        finally:
            await threads.aclose()

    assert anyio.run(main) == "slept"


async def test_a_native_cancel_waits_for_the_body_and_gives_its_result(threads):
    body = Held()
    task = asyncio.create_task(run(threads, body))
    await asyncio.to_thread(body.entered.wait)
    for _ in range(2):
        task.cancel()
        await settle()
    assert not task.done()
    body.gate.set()
    assert await task == "done"


async def test_a_body_can_see_that_its_scope_is_cancelled(threads):
    body, scope = Held(then=anyio.from_thread.check_cancelled), anyio.CancelScope()

    async def call():
        with scope, pytest.raises(asyncio.CancelledError):
            await run(threads, body)

    task = asyncio.create_task(call())
    await asyncio.to_thread(body.entered.wait)
    scope.cancel()
    await settle()
    assert not task.done()
    body.gate.set()
    await task


async def test_a_body_is_not_started_in_a_cancelled_scope(threads):
    ran = []
    with anyio.CancelScope() as scope:
        scope.cancel()
        await run(threads, lambda: ran.append(True))
    assert (scope.cancelled_caught, ran) == (True, [])


async def test_idle_threads_retire_and_others_take_their_place():
    threads = Threads(idle=0.001)
    body = Held()
    busy = asyncio.create_task(run(threads, body))
    await asyncio.to_thread(body.entered.wait)
    for _ in range(2):
        spare = await run(threads, threading.current_thread)
        await asyncio.to_thread(spare.join)
    body.gate.set()
    assert await busy == "done"
    await asyncio.to_thread(body.thread.join)


async def test_an_idle_thread_keeps_nothing_of_its_last_call(threads):
    class Output:
        pass

    output = weakref.ref(await run(threads, Output))
    await run(threads, int)
    gc.collect(0)
    assert output() is None


async def test_a_thread_that_cannot_start_fails_only_its_call(threads, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    ran = []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError, match="can't start"):
            await run(threads, lambda: ran.append(1))
    await run(threads, lambda: ran.append(2))
    assert ran == [2]


async def test_abandon_ends_the_wait_and_the_thread_ends_with_its_body(threads):
    body = Held()
    task = asyncio.create_task(run(threads, body))
    await asyncio.to_thread(body.entered.wait)
    threads.abandon()
    with pytest.raises(OutcomeUnknown):
        await task
    body.gate.set()
    await asyncio.to_thread(body.thread.join)


def test_python_exits_though_an_abandoned_thread_is_stuck():
    program = """
import asyncio, threading, toolrt

async def main():
    stuck = toolrt.tool(lambda: threading.Event().wait(), name="stuck")
    async with toolrt.Runtime([stuck], cancel_grace=0.01) as rt:
        handle = rt.submit("stuck")
        await asyncio.sleep(0)
        await rt.aclose(timeout=0)
    print((await handle.result()).status.value)

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "unknown\n"


async def test_inspect_shows_where_a_thread_is():
    body = Held()
    async with Runtime([tool(body, name="held")]) as rt:
        rt.submit("held")
        await asyncio.to_thread(body.entered.wait)
        stack = rt.inspect()[0].stack
        body.gate.set()
    assert "in __call__\n    self." in stack
    assert "in serve" not in stack


def test_bodies_sleep_in_virtual_time():
    async def main():
        threads, loop = Threads(), asyncio.get_running_loop()

        async def nap(seconds):
            await run(threads, lambda: time.sleep(seconds))
            return loop.time()

        return await asyncio.gather(nap(300), nap(100), nap(100))

    assert run_virtual(main()) == [300, 100, 100]
