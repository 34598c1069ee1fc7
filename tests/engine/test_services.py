"""The runtime's own tasks: those of async listeners, and a coordinator's."""

import asyncio
import contextvars

import pytest

from tests.probe import CANCELLABLE, Probe, settle
from toolrt import Turn


class Permissive:
    """A coordinator that lets every call run."""

    async def start(self, host):
        pass

    async def aclose(self):
        pass

    def claim(self, claim):
        soon = asyncio.get_running_loop().call_soon
        soon(claim.admit, None)
        soon(claim.begin, claim.record.idempotency_key)
        return lambda: claim.result and soon(claim.deliver)

    def received(self, conversation, result):
        pass

    def told(self, conversation, result, number):
        pass


@pytest.mark.parametrize("cancelled", [False, True])
async def test_an_async_listener_keeps_its_context_though_its_task_is_cancelled_unstarted(
    start, cancelled
):
    who, heard = contextvars.ContextVar("who"), []

    async def listener(event):
        heard.append((who.get(), asyncio.current_task()))

    rt = await start()
    who.set("subscriber")
    rt.subscribe(listener)
    who.set("caller")
    before = asyncio.all_tasks()
    rt.submit("nope")
    for task in asyncio.all_tasks() - before if cancelled else ():
        task.cancel()
    await settle()
    assert [(who, task.get_name()) for who, task in heard] == [("subscriber", "toolrt listener")]


async def test_a_coordinator_s_job_that_fails_is_logged_and_harms_nothing(start, caplog):
    async def renew():
        raise OSError

    class Failing(Permissive):
        async def start(self, host):
            host.spawn("renewal", renew)

    rt = await start(coordinator=Failing())
    await settle()
    [record] = caplog.records
    assert (record.message, record.exc_info[0]) == ("service failed service='renewal'", OSError)
    assert (await rt.call("nope")).status == "unknown_tool"


async def test_a_coordinator_s_word_does_not_open_a_barrier(start):
    probe, turn = Probe(flags=CANCELLABLE, sequential=True), Turn()
    rt = await start(probe.tool, coordinator=Permissive())
    for n in (1, 2):
        rt.submit("job", {"n": n}, turn=turn)
    await settle()
    assert probe.starts == [1]
    probe.finish(1)
    await probe.started(2)
