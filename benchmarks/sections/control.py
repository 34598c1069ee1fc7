"""What each policy and control feature adds to a call that awaits once."""

import asyncio
from contextlib import AsyncExitStack

from benchmarks.harness import Bench, expect, load
from benchmarks.peers import has
from benchmarks.work import ARGUMENTS, NAME, Work
from toolrt import (
    CallFinished,
    Resource,
    RunContext,
    Runtime,
    Status,
    ToolCall,
    ToolFlag,
    Toolset,
    control_tools,
    tool,
)

_CITY = Resource("city", within="global").by(lambda args: args["city"])
_TOOL_OPTIONS = {
    "CANCELLABLE": {"flags": ToolFlag.CANCELLABLE},
    "on_duplicate: reject": {"on_duplicate": "reject"},
    "on_duplicate: replace": {"on_duplicate": "replace", "flags": ToolFlag.CANCELLABLE},
    "on_duplicate: confirm": {"on_duplicate": "confirm"},
    "on_duplicate: queue": {"on_duplicate": "queue"},
    "duplicate_key: args": {"on_duplicate": "reject", "duplicate_key": "args"},
    "duplicate_key: function": {"on_duplicate": "reject", "duplicate_key": lambda a: a["city"]},
    "duplicate_within: global": {"on_duplicate": "reject", "duplicate_within": "global"},
    "remember, a miss": {"remember": 1e-9},
    "timeout": {"timeout": 60},
    "timeout, CANCELLABLE": {"timeout": 60, "flags": ToolFlag.CANCELLABLE},
    "max_concurrency of a tool": {"max_concurrency": 10},
    "max_concurrency_per_tenant of a tool": {"max_concurrency_per_tenant": 10},
    "max_wait": {"max_wait": 60},
    "reads a resource": {"reads": _CITY},
    "writes a resource": {"writes": _CITY},
    "needs_approval: function": {"needs_approval": lambda args: args["days"] > 7},
    "enabled": {"enabled": lambda userdata: True},
}


async def measure(bench: Bench):
    work = Work()
    async with AsyncExitStack() as stack:

        async def start(definition=None, **options):
            runtime = Runtime(definition or tool(work.body), **options)
            return await stack.enter_async_context(runtime)

        cases = {"a plain call": work.calls(await start())}
        for name, options in _TOOL_OPTIONS.items():
            cases[name] = work.calls(await start(tool(work.body, **options)))
        for features in _admission, _hooks, _from_the_body:
            cases |= await features(work, start)
        if has(bench, "opentelemetry-sdk", peer=False):
            tracing = load("benchmarks.peers.opentelemetry")
            runtime = await start(instruments=[tracing.instrument(work.count)])
            cases["OpenTelemetry, with its SDK"] = work.calls(runtime, runs=2)
        for row in await bench.against_first(cases):
            yield row


async def _admission(work, start):
    remembering = await start(tool(work.body, remember=3600))
    await remembering.call(NAME, ARGUMENTS)
    guarded = await start(tool(work.body, needs_approval=True))
    in_order = await start(tool(work.body, sequential=True))

    async def turn():
        return [result.content for result in await in_order.call_all([ToolCall(NAME, ARGUMENTS)])]

    return {
        "remember, a hit": work.calls(remembering, runs=0),
        "needs_approval, asking": work.calls(guarded, status=Status.NEEDS_APPROVAL, runs=0),
        "needs_approval, approved": work.calls(
            guarded, None, name=ToolCall(NAME, ARGUMENTS, approved=True)
        ),
        "max_concurrency of the runtime": work.calls(await start(max_concurrency=10)),
        "max_concurrency_per_tenant of the runtime": work.calls(
            await start(max_concurrency_per_tenant=10)
        ),
        "sequential, in a turn of one": work.in_turns(turn, 1),
        "Toolset": work.calls(await start(Toolset([tool(work.body)]))),
        "max_content_chars, cutting": work.calls(await start(max_content_chars=3)),
        "list_running_calls": work.calls(
            await start(control_tools), None, name="list_running_calls", runs=0
        ),
    }


async def _hooks(work, start):
    async def middleware(ctx, args, run):
        work.count()
        return await run(args)

    def listener(event):
        work.runs += isinstance(event, CallFinished)

    async def async_listener(event):
        listener(event)

    heard, heard_later = await start(), await start()
    heard.subscribe(listener)
    heard_later.subscribe(async_listener)

    async def until_heard(count):
        for _ in range(count):
            expect("status", (await heard_later.call(NAME, ARGUMENTS)).status, Status.OK)
        async with asyncio.timeout(60):
            while work.runs < 2 * count:
                await asyncio.sleep(0)

    return {
        "middleware": work.calls(await start(middleware=[middleware]), runs=2),
        "subscribe": work.calls(heard, runs=2),
        "subscribe, async": work.checked(until_heard, 2),
    }


async def _from_the_body(work, start):
    async def progress(city: str, days: int, metric: bool, ctx: RunContext) -> str:
        ctx.progress("Looking", done=1, total=2)
        return await work.execute()

    async def update(city: str, days: int, metric: bool, ctx: RunContext) -> str:
        await ctx.update("Looking")
        return await work.execute()

    async def outlast(city: str, days: int, metric: bool, ctx: RunContext) -> str:
        await ctx.update("Looking")
        await closed.get()
        return await work.execute()

    async def nested(city: str, days: int, metric: bool, ctx: RunContext) -> str:
        return (await ctx.session.call(NAME, ARGUMENTS)).content

    closed = asyncio.Queue()  # An item for each session that has left its call running.
    runtime = await start([tool(body) for body in (work.body, update, outlast, nested)])
    watched = await start(tool(progress))
    watched.subscribe(lambda event: None)
    updates = runtime.updates()

    async def background(count):
        for _ in range(count):
            expect("status", (await runtime.call("update", ARGUMENTS)).status, Status.RUNNING)
            expect("updates", [result.status for result in await anext(updates)], [Status.OK])

    async def detached(count):
        for _ in range(count):
            async with runtime.session("chat", detach=True) as first:
                expect("status", (await first.call("outlast", ARGUMENTS)).status, Status.RUNNING)
            closed.put_nowait(None)
            async with runtime.session("chat") as later:
                taken = await anext(later.updates())
            expect("updates", [result.status for result in taken], [Status.OK])

    return {
        "ctx.progress, with a listener": work.calls(watched, name="progress"),
        "ctx.update, and the result from updates()": work.checked(background),
        "A detached call, and its result from a later session": work.checked(detached),
        "A nested call, with its parent": work.calls(runtime, name="nested"),
    }
