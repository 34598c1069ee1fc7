"""Waiting costs no CPU: the loop sleeps through it, whatever is being waited for."""

import asyncio
import selectors

import anyio
import pytest

from tests.probe import CANCELLABLE, settle
from toolrt import Runtime, tool


class CountingSelector(selectors.DefaultSelector):
    turns = 0

    def select(self, timeout=None):
        self.turns += 1
        return super().select(timeout)


async def slow_cleanup(gate):
    try:
        await asyncio.Event().wait()
    finally:
        await gate.wait()


async def behind_a_shield(gate):
    with anyio.CancelScope(shield=True):
        await gate.wait()


async def in_an_asyncio_group(gate):
    async with asyncio.TaskGroup() as group:
        group.create_task(slow_cleanup(gate))


async def in_an_anyio_group(gate):
    async with anyio.create_task_group() as group:
        group.start_soon(behind_a_shield, gate)


@pytest.mark.parametrize(
    "wait", [slow_cleanup, behind_a_shield, in_an_asyncio_group, in_an_anyio_group]
)
def test_a_cancelled_body_a_queue_and_a_cancelled_drain_leave_the_loop_asleep(wait):
    selector = CountingSelector()

    async def main():
        gate, scope = asyncio.Event(), anyio.CancelScope()

        @tool(flags=CANCELLABLE, max_concurrency=1)
        async def body():
            await wait(gate)

        async def host():
            with scope:
                async with Runtime([body]) as rt:
                    rt.submit("body")
                    await rt.call("body")

        task = asyncio.create_task(host())
        await settle()
        scope.cancel()
        await settle()
        before = selector.turns
        await asyncio.sleep(0.02)  # A spinning loop turns thousands of times in this.
        turns = selector.turns - before
        assert not task.done()
        gate.set()
        await task
        return turns

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        assert runner.run(main()) <= 4
