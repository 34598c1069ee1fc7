"""JSON text in, validated arguments, the body, text out: one call at a time, and a whole turn."""

import asyncio
import gc
import sys
from functools import partial

from benchmarks.harness import CALL_IDS, Bench, medians
from benchmarks.peers import FLOOR, TOOLRT, installed, opened, peers_of
from benchmarks.results import Baseline, Row
from benchmarks.work import ARGUMENTS, Work

# The full targets count on eager tasks and the faster asyncio of 3.14.
_FULL_TARGETS = sys.version_info >= (3, 14)


async def measure(bench: Bench):
    if not _FULL_TARGETS:
        bench.note("Before Python 3.14, only the tool that awaits once has targets.")
    yield await _single(bench, "call, returns at once", _targets(50, 2), awaits=False)
    targets = _targets(30, 1.5) or {"scheduled": 15, "inline": 1}
    yield await _single(bench, "call, awaits once", targets)
    targets = _targets(16, 0.75)
    yield await _single(bench, "call, CANCELLABLE with replace", targets, policy="replace")
    for row in await _turns(bench, bench.size(10, 500, 2000)):
        yield row


def _targets(scheduled, inline):
    return {"scheduled": scheduled, "inline": inline} if _FULL_TARGETS else {}


async def _single(bench, name, targets, *, awaits=True, **options):
    work = Work(awaits=awaits)
    async with opened([TOOLRT, FLOOR, *installed(bench)], work.body, **options) as drivers:
        times = await bench.race({e: work.one_by_one(d.dispatch) for e, d in drivers.items()})
    floor = Baseline(FLOOR.name, times[FLOOR])
    return Row(name, "µs", times[TOOLRT], peers_of(times, **targets), floor)


async def _turns(bench, width):
    calls = [(ARGUMENTS, call_id) for call_id in CALL_IDS[:width]]
    work, cases = Work(), {}

    def gather(dispatch):
        return asyncio.gather(*[dispatch(*call) for call in calls])

    async def trial(case):
        gc.collect()  # Or this turn would pay for the last one's garbage.
        return await bench.time(case(1)) / width * 1e6

    async with opened([TOOLRT, *installed(bench)], work.body) as drivers:
        for engine, driver in drivers.items():
            await bench.time(work.one_by_one(driver.dispatch)(20))
            if driver.batch is not None:
                cases[engine, "batch"] = work.in_turns(partial(driver.batch, calls), width)
            if engine is not TOOLRT:
                cases[engine, "gather"] = work.in_turns(partial(gather, driver.dispatch), width)
        trials = {key: partial(trial, case) for key, case in cases.items()}
        await trials[TOOLRT, "batch"]()
        times = await medians(trials, rounds=bench.size(1, 1, 5))

    def row(against, way, **targets):
        each = {engine: time for (engine, how), time in times.items() if how == way}
        name = f"call_all of {width:,}, against {against}"
        return Row(name, "µs a call", times[TOOLRT, "batch"], peers_of(each, **targets))

    return row("gather", "gather", **_targets(28, 2)), row("their own batches", "batch")
