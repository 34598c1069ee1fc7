"""Many calls at once: dispatch beside them, replacing, cancelling, and sessions."""

import asyncio
import gc
from functools import partial

from benchmarks.harness import CALL_IDS, LINEAR, Bench, expect, medians
from benchmarks.peers import LIVEKIT, TOOLRT, installed, opened, peers_of
from benchmarks.results import Baseline, Row
from benchmarks.work import Holding, Work, numbered
from toolrt import Runtime, tool


async def measure(bench: Bench):
    engines = [TOOLRT, *installed(bench, [LIVEKIT])]
    some, many = bench.size((5, 20), (300, 10_000), (10_000, 100_000))
    yield await _keyed(bench, engines, some)
    yield await _keyed(bench, [TOOLRT], many, target=1.25)
    yield await _replace(bench, engines)
    for row in await _cancel(bench, engines, some, many):
        yield row
    yield await _empty_session(bench)


async def _keyed(bench, engines, count, target=None):
    work, options = Holding(), {"policy": "reject", "keyed": True}
    async with (
        opened(engines, work.body, **options) as busy,
        TOOLRT.open(work.body, **options) as idle,
    ):
        callers = [task for d in busy.values() for task in await work.hold(d.dispatch, count)]
        drivers = {**busy, "idle": idle}
        times = await bench.race({key: work.one_by_one(d.dispatch) for key, d in drivers.items()})
        await work.finish(callers)
    baseline = Baseline("an idle runtime", times["idle"], target)
    return Row(f"Keyed call, {count:,} in flight", "µs", times[TOOLRT], peers_of(times), baseline)


async def _replace(bench, engines):
    async def trial(engine):
        work, count = Holding(), bench.size(2, 50, 200)

        async def replace_each():
            for held, call_id in enumerate(CALL_IDS[:count], 2):
                callers.append(asyncio.create_task(driver.dispatch(arguments, call_id)))
                await work.until_held(held)

        async with engine.open(work.body, policy="replace") as driver:
            callers, arguments = await work.hold(driver.dispatch, 1), numbered(-1)
            seconds = await bench.time(replace_each())
            await _check_stopped(work, driver, callers[:-1], "replaced")
            await work.finish(callers[-1:])
        return seconds / count * 1e6

    times = await medians({e: partial(trial, e) for e in engines}, rounds=bench.size(1, 3, 21))
    name = "Replace a live body, until the new one starts"
    return Row(name, "µs", times[TOOLRT], peers_of(times, scheduled=8))


async def _cancel(bench, engines, some, many):
    async def at_once(driver, callers):
        await driver.cancel_all()
        for caller in callers:
            await caller

    async def by_id(driver, callers):
        for number in range(len(callers)):
            expect("cancel", await driver.cancel(f"held_{number}"), True)

    async def trial(engine, way, count):
        work = Holding()
        async with engine.open(work.body, cancellable=True) as driver:
            callers = await work.hold(driver.dispatch, count)
            gc.collect()
            seconds = await bench.time(way(driver, callers))
            await _check_stopped(work, driver, callers, "cancelled")
        return seconds / count * 1e6

    counts = {at_once: some, by_id: min(some, 1000)}
    keys = [(engine, way, count) for way, count in counts.items() for engine in engines]
    trials = {key: partial(trial, *key) for key in [*keys, (TOOLRT, at_once, many)]}
    times = await medians(trials, rounds=bench.size(1, 1, 3))

    def row(name, way, **targets):
        each = {engine: times[engine, way, counts[way]] for engine in engines}
        return Row(name, "µs a call", each[TOOLRT], peers_of(each, **targets))

    first = row(f"Cancel {some:,} at once", at_once, scheduled=1.25)
    baseline = Baseline(f"{some:,} at once", first.value, LINEAR)
    return [
        first,
        Row(f"Cancel {many:,} at once", "µs a call", times[TOOLRT, at_once, many], [], baseline),
        row(f"Cancel {counts[by_id]:,} by id, one by one", by_id),
    ]


async def _check_stopped(work, driver, callers, status):
    await asyncio.gather(*callers)
    expect("bodies cancelled", work.cancelled, len(callers))
    if driver.statuses is not None:
        expect("statuses", driver.statuses(), {status: len(callers)})


async def _empty_session(bench):
    work = Work()

    async def open_and_close(count):
        for session_id in CALL_IDS[:count]:
            async with runtime.session(session_id):
                pass

    async with Runtime([tool(work.body)]) as runtime:
        times = await bench.race({"call": work.calls(runtime), "session": open_and_close})
    baseline = Baseline("a call that awaits once", times["call"], target=2)
    return Row("Open and close an empty session", "µs", times["session"], baseline=baseline)
