"""JSON text in, validated arguments, the body, text out: one call at a time, and a whole turn."""

import asyncio
import sys
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.harness import CALL_IDS, Bench
from benchmarks.peers import FLOOR, LIVEKIT, TOOLRT, installed, peers_of
from benchmarks.results import Baseline, Row
from benchmarks.work import ARGUMENTS, Work

# The full targets count on eager tasks and the faster asyncio of 3.14.
_FULL_TARGETS = sys.version_info >= (3, 14)


async def measure(bench: Bench):
    if not _FULL_TARGETS:
        bench.note("Before Python 3.14, only the tool that awaits once has targets.")
    yield await _single(bench, "call, returns at once", _targets(40, 2), awaits=False)
    targets = _targets(25, 1.5) or {"scheduled": 15, "inline": 1}
    yield await _single(bench, "call, awaits once", targets)
    yield await _single(bench, "call, CANCELLABLE with replace", _targets(15, 1), policy="replace")
    for row in await _turns(bench, bench.size(10, 500, 2000)):
        yield row


def _targets(scheduled, inline):
    return {"scheduled": scheduled, "inline": inline} if _FULL_TARGETS else {}


async def _single(bench, name, targets, *, awaits=True, **options):
    work, cases = Work(awaits=awaits), {}
    async with AsyncExitStack() as stack:
        for engine in [TOOLRT, FLOOR, *installed(bench)]:
            # The others have no policies, and so run the plain tool.
            own = options if engine in (TOOLRT, LIVEKIT) else {}
            driver = await stack.enter_async_context(engine.open(work.body, **own))
            cases[engine] = work.one_by_one(driver.dispatch)
        times = await bench.race(cases)
    floor = Baseline(FLOOR.name, times[FLOOR])
    return Row(name, "µs", times[TOOLRT], peers_of(times, **targets), floor)


async def _turns(bench, width):
    calls = [(ARGUMENTS, call_id) for call_id in CALL_IDS[:width]]
    work, cases = Work(), {}

    def gather(dispatch):
        return asyncio.gather(*[dispatch(*call) for call in calls])

    async with AsyncExitStack() as stack:
        for engine in [TOOLRT, *installed(bench)]:
            driver = await stack.enter_async_context(engine.open(work.body))
            await bench.time(work.one_by_one(driver.dispatch)(20))
            if driver.batch is not None:
                cases[engine, "batch"] = work.in_turns(partial(driver.batch, calls), width)
            if engine is not TOOLRT:
                cases[engine, "gather"] = work.in_turns(partial(gather, driver.dispatch), width)
        await cases[TOOLRT, "batch"](1)
        times = await bench.race(cases, slow=True)

    def row(against, way, **targets):
        each = {engine: time / width for (engine, how), time in times.items() if how == way}
        name = f"call_all of {width:,}, against {against}"
        return Row(name, "µs a call", times[TOOLRT, "batch"] / width, peers_of(each, **targets))

    return row("gather", "gather", **_targets(20, 2)), row("their own batches", "batch")
