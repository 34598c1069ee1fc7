"""When a body starts and when its reply arrives, counted in turns of the loop."""

import asyncio
import sys

import pytest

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


@pytest.mark.parametrize("suspensions", [0, 1])
def test_a_short_body_costs_its_caller_no_spare_turn(suspensions):
    spawning = 0 if sys.version_info >= (3, 14) else 1
    assert asyncio.run(turns_for(suspensions)) == suspensions + spawning
    assert asyncio.run(turns_for(suspensions, on_duplicate="queue")) == suspensions + 1


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there is no eager task factory yet")
def test_no_body_starts_inside_submit_even_under_an_eager_task_factory():
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with Runtime([tool(body)]) as rt:
            rt.submit("body")
            log.append("submitted")

    async def body():
        log.append("started")

    log = []
    asyncio.run(main())
    assert log == ["submitted", "started"]
