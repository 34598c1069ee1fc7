"""When a body starts and when its reply arrives, counted in turns of the loop."""

import asyncio
import sys

import pytest

from tests.conftest import eager_loop, uvloop_loop
from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import Runtime, tool


async def turns_for(suspensions, **options):
    @tool(**options)
    async def body():
        for _ in range(suspensions):
            await asyncio.sleep(0)

    async def count():
        nonlocal turns
        while True:
            await asyncio.sleep(0)
            turns += 1

    turns = 0
    async with Runtime([body]) as rt:
        counter = asyncio.create_task(count())
        await asyncio.sleep(0)
        assert (await rt.call("body")).status == "ok"
        counter.cancel()
        return turns


class PlainLoop(asyncio.SelectorEventLoop):
    """Like a third party's loop that knows nothing of `eager_start`."""

    def create_task(self, coro, *, name=None, context=None):
        return super().create_task(coro, name=name, context=context)


@pytest.mark.parametrize("suspensions", [0, 1])
@pytest.mark.parametrize("loop", [asyncio.new_event_loop, uvloop_loop, PlainLoop])
def test_a_short_body_costs_its_caller_no_spare_turn(loop, suspensions):
    eager = sys.version_info >= (3, 14) and loop is not PlainLoop
    with asyncio.Runner(loop_factory=loop) as runner:
        assert runner.run(turns_for(suspensions)) == suspensions + (not eager)
        assert runner.run(turns_for(suspensions, on_duplicate="queue")) == suspensions + 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there is no eager task factory yet")
@pytest.mark.parametrize("withdrawn", [False, True])
def test_no_body_starts_inside_submit_even_under_an_eager_task_factory(withdrawn):
    async def main():
        probe = Probe(flags=CANCELLABLE)
        probe.finish(1)
        async with Runtime([probe.tool]) as rt:
            before = asyncio.all_tasks()
            handle = rt.submit("job", {"n": 1})
            assert probe.starts == []
            if withdrawn:  # And its task is cancelled as well, as by a dying loop.
                rt.interrupt()
                (asyncio.all_tasks() - before).pop().cancel()
            await settle()
            assert await statuses(handle) == ["cancelled" if withdrawn else "ok"]
            assert (await rt.call("job", {"n": 1})).status == "ok"

    with asyncio.Runner(loop_factory=eager_loop) as runner:
        runner.run(main())


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
async def test_an_interruption_just_after_the_spawn_loses_no_result(interruption):
    loop = asyncio.get_running_loop()
    usual = loop.get_task_factory()

    def interrupted(loop, coroutine, *, context, **options):
        loop.set_task_factory(usual)
        spawned.append(loop.create_task(coroutine, context=context))
        raise interruption

    spawned = []
    async with Runtime([tool(lambda: "ran", name="job")]) as rt:
        loop.set_task_factory(interrupted)
        with pytest.raises(interruption):
            await rt.call("job")
        await spawned[0]
        assert [result.content for result in rt.take_updates()] == ["ran"]
