"""Redis down, slow, emptied or out of earshot."""

import asyncio
import time

import pytest

from tests.probe import CANCELLABLE, Probe, settle, statuses
from toolrt import CancelUnknownError, control_tools, tool
from toolrt.redis._lane import Lane
from toolrt.redis._link import Link


@pytest.fixture
def settings():
    return {"lease": 60, "timeout": 0.6}


async def once_back(rt, *call):
    """Give the first reply that is not an outage's."""
    async with asyncio.timeout(30):
        while (reply := await rt.call(*call)).status == "overloaded":
            pass
    return reply


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_it_fails_closed_and_recovers(start, server, entries, fault, caplog):
    probe = Probe(on_duplicate="reject")
    rt = await start(probe.tool, tool(lambda: 1, name="plain"), *control_tools)
    probe.finish(0, 1, 2)
    await once_back(rt, "job", {"n": 0})
    caplog.clear()  # A busy machine may have been slow to connect.
    getattr(server, fault)()
    refused = rt.submit("job", {"n": 1})
    assert (await rt.call("plain")).status == "ok"
    assert await statuses(refused) == ["overloaded"]
    with pytest.raises(CancelUnknownError):
        await rt.cancel("elsewhere")
    assert "not known" in (await rt.call("cancel_call", {"call_id": "elsewhere"})).content
    assert caplog.text.count("Redis failed") == 1

    # A paused server now reads the requests that were given up on. They must hold nothing.
    await asyncio.to_thread(server.start)
    await entries("key", 0)
    assert (await once_back(rt, "job", {"n": 2})).status == "ok"
    await entries("id", 0)
    assert probe.starts == [0, 2]


async def test_it_starts_and_closes_without_redis(start, server):
    server.kill()
    probe = Probe(on_duplicate="queue")
    rt = await start(probe.tool, tool(lambda: 1, name="plain"))
    assert await statuses(rt.submit("job", {"n": 1}), rt.submit("plain")) == ["overloaded", "ok"]
    await rt.aclose()


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_an_outage_loses_no_result_and_it_is_remembered_afterwards(
    start, server, prefix, fault, settings
):
    settings["timeout"] = 1.5
    probe = Probe(on_duplicate="queue", remember=60, flags=CANCELLABLE)
    other = Probe("other", flags=CANCELLABLE)
    a, b = await start(probe.tool, other.tool), await start(probe.tool)
    handle, cancelled = a.submit("job", {"n": 1}), a.submit("other", {"n": 1})
    await probe.started(1)
    await other.started(1)
    getattr(server, fault)()
    probe.finish(1)
    assert (await handle.reply()).content == "done 1"
    assert await a.cancel(cancelled.call_id)
    await asyncio.to_thread(server.start)
    while not any(":memo:" in key for key in server.dump(prefix)):
        await asyncio.sleep(0.01)
    assert (await once_back(b, "job", {"n": 1})).reused_from == handle.call_id


async def test_a_long_outage_costs_the_lease(start, server, settings, entries, caplog):
    settings.update(lease=3, timeout=1.5)
    soft, hard = Probe("soft", flags=CANCELLABLE), Probe("hard", on_duplicate="queue")
    a, b = await start(soft.tool, hard.tool), await start(hard.tool)
    stopped, kept = a.submit("soft", {"n": 1}), a.submit("hard", {"n": 1}, call_id="c")
    await hard.started(1)
    queued, again = b.submit("hard", {"n": 2}), b.submit("hard", {"n": 1}, call_id="c")
    await entries("key", 2)
    await b.cancel("a round trip, after which b has read its records")
    server.kill()
    assert await statuses(stopped, queued) == ["cancelled", "overloaded"]
    assert "outcome is unknown" in (await again.reply()).content

    # The body that could not be stopped takes its key back.
    await asyncio.to_thread(server.start)
    await entries("key", 1)
    assert caplog.text.count("call lost its lease") == 2
    hard.finish(1)
    assert await statuses(kept) == ["ok"]
    assert hard.starts == [1]


async def test_renewal_keeps_a_key_for_longer_than_the_lease(start, settings):
    settings.update(lease=3, timeout=30)
    probe = Probe(on_duplicate="reject", flags=CANCELLABLE)
    a, b = await start(probe.tool), await start(probe.tool)
    handle = a.submit("job", {"n": 1})
    await probe.started(1)
    await asyncio.sleep(3.2)  # Redis's clock cannot be moved.
    assert (await b.call("job", {"n": 2})).status == "rejected"
    probe.finish(1)
    assert await statuses(handle) == ["ok"]


async def test_a_blocked_loop_is_not_taken_for_an_outage(start):
    probe = Probe(on_duplicate="reject")
    rt = await start(probe.tool)
    probe.finish(0, 1)
    await once_back(rt, "job", {"n": 0})
    handle = rt.submit("job", {"n": 1})
    await asyncio.sleep(0)
    time.sleep(0.8)
    assert await statuses(handle) == ["ok"]


async def test_a_failover_that_drops_a_waiter_or_revives_a_holder(
    start, server, prefix, settings, entries
):
    settings["timeout"] = 30
    probe = Probe(on_duplicate="queue")
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}) for n in range(3)]
    await probe.started(0)
    (key,) = [key for key in server.dump(prefix) if ":key:" in key]

    def on_key(action):
        return next(filter(None, server.on_each(lambda node: node.keys(key) and action(node))))

    head = dict(on_key(lambda node: node.zrange(key, 1, 1, withscores=True)))
    probe.finish(0)
    await probe.started(1)
    on_key(lambda node: node.zadd(key, head))
    probe.finish(1)
    await probe.started(2)

    handles.append(rt.submit("job", {"n": 3}))
    await entries("key", 2)
    on_key(lambda node: node.zpopmax(key))
    probe.finish(2)
    assert await statuses(*handles) == ["ok", "ok", "ok", "overloaded"]


async def test_fences_rise_although_the_clock_steps_back(start, server, prefix, settings):
    settings["timeout"] = 30
    rt = await start(tool(name="f", on_duplicate="reject", execute=lambda _, ctx: ctx.fence))
    ahead = (await rt.call("f")).output + 3600 * 10**6
    server.on_each(lambda node: [node.set(key, ahead) for key in node.keys(f"{prefix}*:clock")])
    assert (await rt.call("f")).output > ahead


async def test_a_close_answers_a_cancel_that_still_waits(start, settings):
    settings["timeout"] = 30
    probe = Probe(flags=CANCELLABLE, slow_cleanup=True)
    a, b = await start(probe.tool), await start(probe.tool)
    handle = a.submit("job", {"n": 1})
    await probe.started(1)
    cancel = asyncio.create_task(b.cancel(handle.call_id))
    await probe.cancelled(1)
    await b.aclose()
    with pytest.raises(CancelUnknownError):
        await cancel
    probe.finish(1)
    assert await statuses(handle) == ["cancelled"]


async def test_a_revived_entry_does_not_hide_the_holder_behind_it(start, server, prefix, settings):
    settings["timeout"] = 30
    probe = Probe(on_duplicate="queue")
    a, b = await start(probe.tool), await start(probe.tool)
    first = a.submit("job", {"n": 0})
    await probe.started(0)
    (key,) = [key for key in server.dump(prefix) if ":key:" in key]
    lost = server.on_each(lambda node: node.keys(key) and node.zrange(key, 0, -1, withscores=True))
    probe.finish(0, 2)
    await first.reply()
    holder = b.submit("job", {"n": 1})
    await probe.started(1)
    server.on_each(lambda node: node.keys(key) and node.zadd(key, dict(max(lost))))
    behind = a.submit("job", {"n": 2})
    for _ in range(3):
        await a.cancel("a round trip")
    probe.finish(1)
    assert await statuses(holder, behind) == ["ok", "ok"]
    assert probe.peak == 1


@pytest.mark.usefixtures("unsubscribed")
async def test_a_call_does_not_start_before_its_id_is_on_record(
    start, server, prefix, settings, monkeypatch
):
    settings["timeout"] = 30
    real_sync = Link.sync

    async def after_the_bodies(*arguments):
        await settle()
        return await real_sync(*arguments)

    monkeypatch.setattr(Link, "sync", after_the_bodies)
    old, new = Probe("old", flags=CANCELLABLE), Probe("new", on_duplicate="reject")
    on_record = []

    async def look(ctx, args, run):
        on_record.append(any(":id:" in key for key in server.dump(prefix)))
        return await run(args)

    rt = await start(old.tool, new.tool, middleware=[look])
    lost = rt.submit("old", {"n": 1}, call_id="c")
    await old.started(1)
    server.on_each(lambda node: [node.delete(key) for key in node.keys(f"{prefix}*:id:*")])
    new.finish(1)
    assert await statuses(rt.submit("new", {"n": 1}, call_id="c"), lost) == ["ok", "cancelled"]
    assert on_record == [True, True]


async def test_a_user_who_may_not_publish_only_waits_longer(start, server, settings, entries):
    settings.update(lease=4, timeout=30)
    probe = Probe(on_duplicate="queue")
    server.ask("ACL", "SETUSER", "default", "resetchannels")  # As Redis 7 makes a new user.
    try:
        a, b = await start(probe.tool), await start(probe.tool)
        first = a.submit("job", {"n": 1})
        await probe.started(1)
        second = b.submit("job", {"n": 2})
        await entries("key", 2)
        server.ask("CONFIG", "RESETSTAT")
        probe.finish(1, 2)
        assert await statuses(first, second) == ["ok", "ok"]
        stats = server.ask("INFO", "commandstats")
        assert not any(node.get("cmdstat_evalsha", {}).get("failed_calls") for node in stats)
    finally:
        server.ask("ACL", "SETUSER", "default", "allchannels")


@pytest.fixture
def cut_off(monkeypatch):
    """Gives a function after which one runtime's requests no longer reach Redis."""
    links, real_sync = set(), Link.sync

    async def sync(link, keys, request):
        if link in links:
            raise ConnectionError
        return await real_sync(link, keys, request)

    monkeypatch.setattr(Link, "sync", sync)
    return lambda rt: links.add(rt._engine.remote._coordinator._link)


@pytest.mark.parametrize("silent", ["the other worker", "redis"])
async def test_a_call_of_its_own_does_not_make_a_cancel_certain(start, settings, cut_off, silent):
    settings["lease"] = 3
    probe = Probe(flags=CANCELLABLE)
    a, b = await start(probe.tool), await start(probe.tool)
    b.submit("job", {"n": 1}, call_id="c")
    await probe.started(1)
    own = a.submit("job", {"n": 2}, call_id="c")
    await probe.started(2)
    cut_off(a if silent == "redis" else b)
    with pytest.raises(CancelUnknownError):
        await a.cancel("c")
    assert a.in_flight() == []
    assert await statuses(own) == ["cancelled"]


async def test_withdrawing_a_retry_in_an_outage_does_not_cancel_its_original(start, cut_off):
    probe = Probe(flags=CANCELLABLE)
    a, b = await start(probe.tool), await start(probe.tool)
    b.submit("job", {"n": 1}, call_id="c")
    await probe.started(1)
    cut_off(a)
    a.submit("job", {"n": 1}, call_id="c")
    with pytest.raises(CancelUnknownError):
        await a.cancel("c")
    assert probe.running == 1


async def test_a_redelivery_on_a_dead_worker_keeps_nothing_alive(start, settings, cut_off, entries):
    settings.update(lease=3, timeout=1.5)
    probe = Probe(flags=CANCELLABLE)
    a, b = await start(probe.tool), await start(probe.tool)
    caller = asyncio.create_task(a.call("job", {"n": 1}, call_id="c"))
    await probe.started(1)
    b.submit("job", {"n": 1}, call_id="c")
    await entries("id", 2)
    a.submit("job", {"n": 2}, call_id="c")  # So that a reads the record.
    await probe.started(2)
    caller.cancel()
    await settle()
    assert probe.running == 2
    cut_off(b)
    async with asyncio.timeout(20):
        await probe.cancelled(1)


async def test_a_fault_in_handling_one_answer_does_not_stop_the_shard(start, monkeypatch, caplog):
    real_react = Lane._react

    def react(lane):
        monkeypatch.undo()
        real_react(lane)
        raise ZeroDivisionError

    monkeypatch.setattr(Lane, "_react", react)
    rt = await start(tool(lambda: 1, name="once", on_duplicate="reject"))
    assert [(await once_back(rt, "once")).status for _ in range(2)] == ["ok", "ok"]
    assert "ZeroDivisionError" in caplog.text


async def test_a_call_whose_admission_went_unanswered_still_acknowledges_a_cancel(
    start, settings, entries, monkeypatch
):
    settings["timeout"] = 30
    probe = Probe(flags=CANCELLABLE)
    a, b = await start(probe.tool), await start(probe.tool)
    real_sync, lose_the_answer = Link.sync, asyncio.Event()

    async def sync(*arguments):
        monkeypatch.undo()
        await real_sync(*arguments)
        await lose_the_answer.wait()
        raise ConnectionError

    monkeypatch.setattr(Link, "sync", sync)
    handle = a.submit("job", {"n": 1}, call_id="c")
    await entries("id", 1)
    cancel = asyncio.create_task(b.cancel("c"))
    await entries("id", 2)
    handle.interrupt()
    lose_the_answer.set()
    assert await cancel
    await entries("id", 0)


async def test_a_coordinator_that_raises_fails_closed(workers, monkeypatch):
    probe = Probe(on_duplicate="reject")
    rt, _ = await workers(probe.tool)
    with monkeypatch.context() as patch:
        patch.setattr("toolrt.redis.RedisCoordinator.claim", lambda self, claim: 1 / 0)
        assert (await rt.call("job", {"n": 1})).status == "overloaded"
    probe.finish(2)
    assert (await rt.call("job", {"n": 2})).status == "ok"
    assert probe.starts == [2]
