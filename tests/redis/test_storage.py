"""What is in Redis, what it costs, and the coordinator's options."""

import asyncio
import json

import pytest
import redis

from tests.probe import CANCELLABLE, Probe, statuses
from tests.redis.servers import CLUSTER, connect
from toolrt import File, Runtime, ToolCall, tool
from toolrt.redis import RedisCoordinator, _format, _shard
from toolrt.redis._link import Link


def scripts_run(server):
    stats = server.ask("INFO", "commandstats")
    return sum(node.get("cmdstat_evalsha", {"calls": 0})["calls"] for node in stats)


async def test_keys_expire_and_hold_neither_arguments_nor_results(start, server, prefix, entries):
    probe = Probe(on_duplicate="reject", duplicate_key=lambda args: args["key"])
    rt = await start(probe.tool)
    async with rt.session("private-session", tenant="private-tenant") as session:
        handle = session.submit("job", {"n": 1, "key": "private-argument"})
        await probe.started(1)
        during = server.dump(prefix)
        probe.finish(1)
        await handle.reply()
    after = server.dump(prefix)
    assert sorted(key.split(":")[2] for key in during) == ["clock", "id", "key", "sequence"]
    assert sorted(key.split(":")[2] for key in after) == ["clock", "sequence"]
    assert all(life > 0 for life, _ in during.values())
    assert "private" not in repr(during)
    stored = [found[-1] for _, found in during.values() if isinstance(found, list)]
    assert [json.loads(text)["version"] for text in stored] == [1, 1]


async def test_a_cancel_stores_no_result_and_its_note_expires(start, server, prefix):
    begun = asyncio.Event()

    @tool(flags=CANCELLABLE)
    async def stubborn():
        begun.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "private"

    a, b = await start(stubborn), await start(stubborn)
    handle = a.submit("stubborn")
    await begun.wait()
    await b.cancel(handle.call_id)
    await b.aclose()
    stored = server.dump(prefix)
    assert '"status":"ok"' in repr(stored)
    assert "private" not in repr(stored)
    assert all(life > 0 for life, _ in stored.values())


@pytest.mark.parametrize("seconds", [30, 1e300])
async def test_a_remembered_result_expires_and_a_repeat_does_not_extend_it(
    start, server, prefix, seconds
):
    quote = tool(lambda: 1, name="quote", remember=seconds)
    a, b = await start(quote), await start(quote)
    await a.call("quote")
    ((key, (life, _)),) = [item for item in server.dump(prefix).items() if ":memo:" in item[0]]
    assert 0 < life <= seconds * 1000
    server.on_each(lambda node: node.keys(key) and node.pexpire(key, 20_000))
    assert (await b.call("quote")).reused_from
    assert server.dump(prefix)[key][0] <= 20_000


async def test_a_huge_result_is_remembered_by_its_content(start, monkeypatch, caplog):
    monkeypatch.setattr(_format, "MAX_RESULT_BYTES", 1000)
    scan = tool(lambda: ["scanned", File(b"x" * 1000, "image/png")], name="scan", remember=60)
    first = await (await start(scan)).call("scan")
    again = await (await start(scan)).call("scan")
    assert (again.reused_from, again.content, again.parts) == (first.call_id, first.content, ())
    assert "tool='scan'" in caplog.text


@pytest.mark.parametrize(
    ("kind", "status"), [("memo", "overloaded"), ("id", "overloaded"), ("key", "rejected")]
)
async def test_a_record_of_another_version_fails_closed(
    start, server, prefix, kind, status, caplog
):
    probe = Probe(on_duplicate="replace", flags=CANCELLABLE, remember=60)
    a, b = await start(probe.tool), await start(probe.tool)
    first = a.submit("job", {"n": 1}, call_id="c")
    await probe.started(1)
    if kind == "memo":
        probe.finish(1)
        await first.reply()

    def upgrade(node):
        for key in node.keys(f"{prefix}*:{kind}:*"):
            if kind == "memo":
                node.set(key, node.get(key).replace('"version":1', '"version":2'))
            else:
                ((text, ticket),) = node.zrange(key, -1, -1, withscores=True)
                node.zadd(key, {text.replace('"version":1', '"version":2'): ticket})
                node.zrem(key, text)

    server.on_each(upgrade)
    reply = await b.call("job", {"n": 1}, call_id="c" if kind == "id" else "d")
    assert (reply.status, probe.starts) == (status, [1])
    assert "format version 2" in caplog.text


@pytest.mark.skipif(CLUSTER, reason="these keys have a single server's shard")
async def test_version_1_as_it_was_released_still_opens(start, server, prefix, settings):
    """The names are digests, so this also holds how calls and their arguments are named."""
    settings["lease"] = 3  # Nobody wakes the redelivery, so it reads its note on renewing.
    worker = "7370f10e23e836c2"
    records = {
        "id:5f6f58ff903b45750fab274135734f31": (
            '[2,"call","10f9b07943ff6bbbb140273bd608ebc7","",true,false]'
        ),
        "key:784951336c2fe260d78a5fbf23765e92": (
            '[2,"reject","94c2ab7a4f60c448a61c9614737e9718","held",false,false]'
        ),
    }
    done = (
        '{"version":1,"call_id":"done","name":"book","content":"1A","first":true,"final":true,'
        '"reused_from":null,"parent":null,"status":"ok","output":"1A","parts":[]}'
    )
    for name, entry in records.items():
        text = f'{{"worker":"{worker}","version":1,"entry":{entry}}}'
        server.ask("ZADD", f"{prefix}:{{0}}:{name}", -(2**50), worker, 1, text)
    server.ask("SET", f"{prefix}:{{0}}:memo:7db1696dc541fa1bbfea98f0fd37ac25", done)
    note = {"version": 1, "status": "ok", "results": [done.replace("done", "held")]}
    server.ask("SET", f"{prefix}:{{0}}:{next(iter(records))}:{worker}:2", json.dumps(note))

    @tool(on_duplicate="reject", duplicate_key="args", remember=60)
    async def book(seat: str):
        return "ran again"

    async with (await start(book)).session("s", tenant="t") as session:
        repeat = await session.call("book", {"seat": "1A"})
        duplicate = await session.call("book", {"seat": "2B"})
        redelivery = await session.call("book", {"seat": "2B"}, call_id="held")
    assert (repeat.reused_from, repeat.output) == ("done", "1A")
    assert (duplicate.status, "held" in duplicate.content) == ("rejected", True)
    assert (redelivery.call_id, redelivery.content) == ("held", "1A")


async def test_plain_tools_never_touch_redis(start, server):
    rt = await start(tool(lambda: 1, name="plain"))
    before = scripts_run(server)
    assert (await rt.call("plain", call_id="c")).status == "ok"
    assert scripts_run(server) == before


@pytest.mark.parametrize("policy", ["allow", "reject", "replace", "confirm", "queue"])
@pytest.mark.parametrize("remember", [0, 60])
@pytest.mark.parametrize("within", ["session", "global"])
@pytest.mark.usefixtures("unsubscribed")
async def test_one_round_trip_admits_and_one_releases(start, server, policy, remember, within):
    probe = Probe(
        on_duplicate=policy, flags=CANCELLABLE, remember=remember, duplicate_within=within
    )
    rt = await start(probe.tool)
    probe.finish(0)
    for _ in range(3):  # Connect, and load the script.
        await rt.call("job", {"n": 0})
    before = scripts_run(server)
    handle = rt.submit("job", {"n": 1})
    await probe.started(1)
    probe.finish(1)
    await handle.reply()
    # On a cluster, a shared key is seldom in its conversation's shard.
    assert scripts_run(server) - before in ((2, 4) if CLUSTER and within == "global" else (2,))


@pytest.mark.usefixtures("unsubscribed")
async def test_a_turn_shares_its_round_trips(start, server):
    probe = Probe(on_duplicate="reject", duplicate_key="args")
    rt = await start(probe.tool)
    probe.finish(*range(100))
    before = scripts_run(server)
    await rt.call_all(ToolCall("job", {"n": n}) for n in range(100))
    assert len(probe.starts) == 100
    assert scripts_run(server) - before <= 5


@pytest.fixture
def traffic(monkeypatch):
    """The size of each request, and of its answer."""
    sizes, real_sync = [], Link.sync

    async def measured(link, keys, request):
        answer = await real_sync(link, keys, request)
        sizes.append((len(request), len(answer)))
        return answer

    monkeypatch.setattr(Link, "sync", measured)
    return sizes


async def test_calls_under_one_id_do_not_each_read_all_the_others(start, traffic):
    probe = Probe(flags=CANCELLABLE)
    rt = await start(probe.tool)
    handles = [rt.submit("job", {"n": n}, call_id="0") for n in range(100)]
    await probe.started(*range(100))
    traffic.clear()
    for n, handle in enumerate(handles):
        probe.finish(n)
        assert await statuses(handle) == ["ok"]
    assert max(map(max, traffic)) < 1000


async def test_large_results_are_spread_over_requests(start, traffic, monkeypatch):
    monkeypatch.setattr(_shard, "_MAX_BATCH_BYTES", 100_000)
    barrier = asyncio.Barrier(20)

    @tool(remember=60)
    async def scan(page: int):
        await barrier.wait()
        return "x" * 50_000

    calls = [ToolCall("scan", {"page": page}) for page in range(20)]
    await (await start(scan)).call_all(calls)
    assert max(request for request, _ in traffic) < 250_000
    assert all(reply.reused_from for reply in await (await start(scan)).call_all(calls))


def endless():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "make", [object, endless, lambda: float("nan"), lambda: "\ud800\0", lambda: 10**5000]
)
async def test_an_output_that_json_cannot_hold_is_remembered_by_its_content(start, make):
    odd = tool(lambda: make(), name="odd", on_duplicate="queue", remember=60)
    async with asyncio.timeout(20):
        first = await (await start(odd)).call("odd")
        again = await (await start(odd)).call("odd")
    assert (again.status, again.reused_from, again.content) == ("ok", first.call_id, first.content)


async def test_a_worker_keeps_nothing_once_its_calls_have_ended(runtime_options):
    probe = Probe(on_duplicate="queue", remember=60)
    options = runtime_options()
    probe.finish(0, 1, 2)
    async with Runtime([probe.tool], **options) as rt:
        await rt.call_all(ToolCall("job", {"n": n % 3}) for n in range(20))
        assert [shard.records for shard in options["coordinator"]._shards if shard.records] == []
        assert rt._engine.remote._newest == {}


async def test_prefixes_keep_deployments_apart_and_a_users_client_stays_open(server, prefix):
    probe = Probe(on_duplicate="reject")
    async with connect(server.url, decode_responses=True, protocol=2) as client:
        a, b, c = (
            Runtime([probe.tool], coordinator=RedisCoordinator(client, prefix=name, timeout=30))
            for name in (prefix, prefix, f"{prefix}:other")
        )
        async with a, b, c:
            first = a.submit("job", {"n": 1})
            await probe.started(1)
            probe.finish(2, 3)
            assert await statuses(b.submit("job", {"n": 2})) == ["rejected"]
            assert await statuses(c.submit("job", {"n": 3})) == ["ok"]
            probe.finish(1)
            assert await statuses(first) == ["ok"]
        assert await client.ping()


async def test_a_coordinator_serves_one_runtime_at_a_time(runtime_options):
    options = runtime_options()
    once = tool(lambda: 1, name="once", on_duplicate="reject")
    first, second = Runtime([once], **options), Runtime([once], **options)
    async with first:
        with pytest.raises(RuntimeError, match="its own"):
            await second.start()
        assert (await first.call("once")).status == "ok"
    async with second:
        assert (await second.call("once")).status == "ok"


@pytest.mark.skipif(CLUSTER, reason="a cluster's client is its user's to close")
def test_leaving_asyncio_run_without_closing_still_frees_the_key(server, prefix):
    probe = Probe(on_duplicate="reject", flags=CANCELLABLE)

    async def main():
        rt = Runtime([probe.tool], coordinator=RedisCoordinator(server.url, prefix=prefix))
        await rt.start()
        rt.submit("job", {"n": 1})
        await probe.started(1)

    asyncio.run(main())
    assert [key for key in server.dump(prefix) if ":key:" in key] == []


@pytest.mark.parametrize(
    ("target", "options", "error", "words"),
    [
        ("localhost:6379", {}, ValueError, "redis://"),
        (redis.Redis, {}, TypeError, "redis.asyncio"),
        ("redis://unused", {"prefix": "{app}"}, ValueError, "braces"),
        ("redis://unused", {"prefix": ""}, ValueError, "prefix"),
        ("redis://unused", {"lease": 0}, ValueError, "lease"),
        ("redis://unused", {"timeout": float("nan")}, ValueError, "timeout"),
        ("redis://unused", {"lease": "10"}, TypeError, "seconds"),
    ],
)
def test_a_wrong_option_is_refused_at_once(target, options, error, words):
    with pytest.raises(error, match=words):
        RedisCoordinator(target() if callable(target) else target, **options)
