"""The runtime's own tasks: those of async listeners, and a coordinator's jobs."""

import asyncio
import contextvars

import pytest

from tests.probe import settle


@pytest.mark.parametrize("cancelled", [False, True])
async def test_an_async_listener_keeps_its_context_though_its_task_is_cancelled_unstarted(
    start, cancelled
):
    who, heard = contextvars.ContextVar("who"), []

    async def listener(event):
        heard.append((who.get(), asyncio.current_task().get_name()))

    rt = await start()
    who.set("subscriber")
    rt.subscribe(listener)
    who.set("caller")
    before = asyncio.all_tasks()
    rt.submit("nope")
    for task in asyncio.all_tasks() - before if cancelled else ():
        task.cancel()
    await settle()
    assert heard == [("subscriber", "toolrt listener")]


async def test_a_coordinator_s_job_that_fails_is_logged_and_harms_nothing(start, caplog):
    class Failing:
        async def start(self, spawn):
            spawn("renewal", self.renew)

        async def renew(self):
            raise OSError

        async def aclose(self):
            pass

    rt = await start(coordinator=Failing())
    await settle()
    [record] = caplog.records
    assert (record.message, record.exc_info[0]) == ("service failed service='renewal'", OSError)
    assert (await rt.call("nope")).status == "unknown_tool"
