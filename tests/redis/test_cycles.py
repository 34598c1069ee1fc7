"""Nested calls that wait for their own ancestors by way of other workers."""

import asyncio
import json

import pytest

from tests.probe import CANCELLABLE, Probe, statuses
from toolrt import RunContext, ToolCall, tool
from toolrt.redis import RedisCoordinator, _cycles

KEYED = {"duplicate_key": lambda args: args["key"], "duplicate_within": "global"}


@pytest.fixture
def settings():
    return {"lease": 3, "timeout": 30}  # The search goes at the pace of the lease.


async def assert_broken(handles):
    """Each body gives its nested call's content: a refusal, or what ran because of one."""
    async with asyncio.timeout(15):
        contents = {(await handle.reply()).content for handle in handles}
    refusals = {content.partition(" ")[2] for content in contents - {"innermost"}}
    assert refusals == {"did not run, because it would wait for the call that made it."}


async def until_a_holder_waits_for(count, server, prefix):
    def counts():
        stored = server.dump(prefix).items()
        return [len(json.loads(text)["waits"]) for key, (_, text) in stored if ":waits:" in key]

    async with asyncio.timeout(15):
        while count not in counts():
            await asyncio.sleep(0.02)


def nesting(barrier):
    """A tool that holds its key, waits for the others to hold theirs, and asks for another."""

    @tool(on_duplicate="queue", duplicate_key=lambda args: args["key"], duplicate_within="global")
    async def hold(key: str, ctx: RunContext, then: str = ""):
        if not then:
            return "innermost"
        await barrier.wait()
        return (await ctx.session.call("hold", {"key": then})).content

    return hold


@pytest.mark.parametrize(("keys", "count"), [(2, 2), (3, 2), (3, 3)])
async def test_a_cycle_of_nested_calls_is_broken(workers, entries, keys, count):
    runtimes = await workers(nesting(asyncio.Barrier(keys)), count=count)
    handles = [
        runtimes[n % count].submit("hold", {"key": str(n), "then": str((n + 1) % keys)})
        for n in range(keys)
    ]
    await assert_broken(handles)
    await entries("key", 0)


async def test_a_search_that_runs_out_of_time_has_seen_the_oldest_call(
    workers, entries, monkeypatch
):
    monkeypatch.setattr(_cycles, "_MAX_SEARCH", 0)
    barrier, newer = asyncio.Barrier(3), Probe(on_duplicate="queue")
    a, b = await workers(nesting(barrier), newer.tool)
    cycle = [rt.submit("hold", {"key": k, "then": t}) for rt, k, t in ((a, *"xy"), (b, *"yx"))]
    for n in range(2):
        a.submit("job", {"n": n})
    await entries("key", 4)
    await barrier.wait()
    await assert_broken(cycle)


async def test_a_chain_of_nested_calls_is_not_taken_for_a_cycle(workers, server, prefix):
    barrier = asyncio.Barrier(3)
    hold = nesting(barrier)
    last = Probe(
        "hold", on_duplicate="queue", duplicate_key=hold.duplicate_key, duplicate_within="global"
    )
    a, b = await workers(hold)
    (c,) = await workers(last.tool, count=1)
    end = c.submit("hold", {"n": 1, "key": "z"})
    await last.started(1)
    handles = [rt.submit("hold", {"key": k, "then": t}) for rt, k, t in ((a, *"xy"), (b, *"yz"))]
    await barrier.wait()
    handles.append(b.submit("hold", {"key": "x"}))
    await until_a_holder_waits_for(2, server, prefix)
    assert all(life > 0 for life, _ in server.dump(prefix).values())
    last.finish(1)
    assert [(await handle.reply()).content for handle in handles] == ["innermost"] * 3
    assert await statuses(end) == ["ok"]


def scripted(name, barrier, **options):
    """A tool that meets the others at the barrier, and then makes the turn that it is given."""

    async def body(key: str, ctx: RunContext, then: list[tuple[str, dict, str]] = ()):
        if not then:
            return "innermost"
        await barrier.wait()
        replies = await ctx.session.call_all(ToolCall(*call) for call in then)
        return max(replies, key=lambda reply: reply.is_error).content

    return tool(body, name=name, **options)


def turn(key, *calls):
    return {"key": key, "then": [[name, {"key": other}, ""] for name, other in calls]}


@pytest.mark.parametrize("coordinated", [False, True])
async def test_a_cycle_through_a_tools_limit(workers, coordinated):
    barrier = asyncio.Barrier(3)
    hold = scripted("hold", barrier, on_duplicate="queue", **KEYED)
    scarce = scripted("scarce", barrier, max_concurrency=1, flags=CANCELLABLE * coordinated)
    a, b = await workers(hold, scarce)
    await assert_broken(
        [
            a.submit("scarce", turn("", ("hold", "y"))),
            a.submit("hold", turn("x", ("scarce", ""))),
            b.submit("hold", turn("y", ("hold", "x"))),
        ]
    )


async def test_a_cycle_through_the_runtimes_limit(start, entries):
    """The holder of x has its key, but no slot to run in."""
    barrier = asyncio.Barrier(3)
    hold = scripted("hold", barrier, on_duplicate="queue", **KEYED)
    a, b = await start(hold, max_concurrency=1), await start(hold)
    handles = [a.submit("hold", turn("w", ("hold", "y"))), a.submit("hold", {"key": "x"})]
    await entries("key", 2)
    handles.append(b.submit("hold", turn("y", ("hold", "x"))))
    await barrier.wait()
    await assert_broken(handles)


async def test_a_cycle_through_a_sequential_call(workers, entries):
    """The holder of x has its key, but waits for the sequential call ahead of it in its turn."""
    barrier = asyncio.Barrier(3)
    hold = scripted("hold", barrier, on_duplicate="queue", sequential=True, **KEYED)
    later = scripted("later", barrier, flags=CANCELLABLE)
    a, b = await workers(hold, later)
    outer = b.submit("hold", {"key": "y", "then": [["later", {"key": ""}, "x"]]})
    await entries("key", 1)
    calls = [ToolCall("hold", turn("w", ("hold", "y"))), ToolCall("later", {"key": ""}, "x")]
    replies = asyncio.create_task(a.call_all(calls))
    await entries("id", 3)
    await barrier.wait()
    async with asyncio.timeout(15):
        contents = [reply.content for reply in (*await replies, await outer.reply())]
    assert any("would wait for the call that made it" in content for content in contents)


@pytest.mark.parametrize("direct", [True, False])
async def test_a_cycle_of_redeliveries(workers, direct):
    barrier = asyncio.Barrier(2)

    @tool(flags=CANCELLABLE)
    async def echo(ctx: RunContext):
        await barrier.wait()
        other = "ba"["ab".index(ctx.call_id)]
        if ctx.call_id == "b" or direct:
            return (await ctx.session.call("echo", call_id=other)).content
        return (await ctx.session.call("between")).content

    @tool
    async def between(ctx: RunContext):
        return (await ctx.session.call("echo", call_id="b")).content

    a, b = await workers(echo, between)
    await assert_broken([a.submit("echo", call_id="a"), b.submit("echo", call_id="b")])


async def test_a_cycle_through_the_cleanup_of_a_replaced_call(workers):
    begun = asyncio.Event()

    @tool(on_duplicate="replace", flags=CANCELLABLE)
    async def route(ctx: RunContext, first: bool = False):
        if first:
            begun.set()
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                return (await ctx.session.call("hold", {"key": "x"})).content
        return "innermost"

    hold = scripted("hold", asyncio.Barrier(1), on_duplicate="queue", **KEYED)
    a, b = await workers(route, hold, cancel_grace=60)
    old = a.submit("route", {"first": True})
    await begun.wait()
    await assert_broken([old, b.submit("hold", {"key": "x", "then": [["route", {}, ""]]})])


async def test_a_call_that_only_queues_beside_a_cycle_is_left_to_run(workers, entries):
    barrier = asyncio.Barrier(3)
    hold = scripted("hold", barrier, on_duplicate="queue", **KEYED)
    a, b = await workers(hold, scripted("beside", asyncio.Barrier(1)))
    cycle = [a.submit("hold", turn("x", ("hold", "y"))), b.submit("hold", turn("y", ("hold", "x")))]
    await entries("key", 2)
    bystanders = [a.submit("beside", turn("", ("hold", "y"))), a.submit("hold", {"key": "y"})]
    await entries("key", 4)
    await barrier.wait()
    await assert_broken(cycle)
    assert [(await handle.reply()).content for handle in bystanders] == ["innermost"] * 2


async def test_a_wait_that_has_ended_is_taken_back(workers, entries, server, prefix):
    y = Probe("y", on_duplicate="queue")
    gave_up = asyncio.Event()

    @tool(on_duplicate="queue")
    async def hold(ctx: RunContext, first: bool = False):
        if first:
            ctx.session.submit("y", {"n": 2}, call_id="nested")
            await gave_up.wait()

    a, b = await workers(hold, y.tool)
    b.submit("y", {"n": 1})
    await y.started(1)
    handles = [a.submit("hold", {"first": True})]
    await entries("key", 3)
    handles.append(b.submit("hold"))

    await until_a_holder_waits_for(1, server, prefix)
    await a.cancel("nested")
    await until_a_holder_waits_for(0, server, prefix)
    gave_up.set()
    y.finish(1)
    assert await statuses(*handles) == ["ok", "ok"]


async def test_a_cycle_through_a_redelivery_within_one_worker(workers):
    barrier = asyncio.Barrier(3)
    hold = scripted("hold", barrier, on_duplicate="queue", **KEYED)
    a, b = await workers(hold, scripted("plain", barrier))
    inner = turn("", ("hold", "y"))
    await assert_broken(
        [
            a.submit("plain", inner, call_id="c"),
            a.submit("hold", {"key": "x", "then": [["plain", inner, "c"]]}),
            b.submit("hold", turn("y", ("hold", "x"))),
        ]
    )


async def test_a_claim_knows_the_claims_that_made_it(workers, monkeypatch):
    lines, real_claim = {}, RedisCoordinator.claim

    def claim(coordinator, claim):
        lines[claim.call_id] = {ancestor.call_id for ancestor in claim.ancestors()}
        return real_claim(coordinator, claim)

    monkeypatch.setattr(RedisCoordinator, "claim", claim)
    barrier = asyncio.Barrier(1)
    tools = scripted("held", barrier, flags=CANCELLABLE), scripted("plain", barrier)
    (a,) = await workers(*tools, count=1)
    between = {"key": "", "then": [["held", {"key": ""}, "inner"]]}
    await a.call("held", {"key": "", "then": [["plain", between, ""]]}, call_id="outer")
    assert lines == {"outer": set(), "inner": {"outer"}}
