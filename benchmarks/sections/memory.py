"""Bytes allocated for each call in flight, less what the body's own frames hold."""

import gc
import tracemalloc
from contextlib import contextmanager

from benchmarks.harness import Bench, expect
from benchmarks.peers import TOOLRT, installed, peers_of
from benchmarks.results import Row
from benchmarks.work import NAME, Holding, numbered, running
from toolrt import ToolFlag, tool


async def measure(bench: Bench):
    count = bench.size(10, 1000, 5000)
    own = await _bodies_alone(count)
    for name, flags, limit in (
        ("default", ToolFlag.NONE, 3),
        ("CANCELLABLE", ToolFlag.CANCELLABLE, 4),
    ):
        each = await _submitted(count, flags)
        yield Row(f"Submitted call, {name}", "KB", each - own, limit=limit)
    count = bench.size(10, 50, 1000)
    sizes = {e: await _awaited(count, e) - own for e in [TOOLRT, *installed(bench)]}
    yield Row("Awaited call, with its caller's task", "KB", sizes[TOOLRT], peers_of(sizes))


@contextmanager
def _tracing(count):
    """Give a function for the kilobytes still held for each call since the block began."""

    def kilobytes():
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / count / 1000

    gc.collect()
    tracemalloc.start()
    try:
        yield kilobytes
    finally:
        tracemalloc.stop()


async def _bodies_alone(count):
    work = Holding()
    with _tracing(count) as kilobytes:
        bodies = [work.body("Oslo", -1, True) for _ in range(count)]
        for body in bodies:
            body.send(None)
        each = kilobytes()
    for body in bodies:
        body.close()
    return each


async def _submitted(count, flags):
    work = Holding()
    async with running([tool(work.body, flags=flags)]) as runtime:
        await runtime.call(NAME, numbered(0))
        with _tracing(count) as kilobytes:
            handles = [runtime.submit(NAME, numbered(-1 - i)) for i in range(count)]
            await work.until_held(count)
            each = kilobytes()
        work.release()
        expect("statuses", {(await handle.result()).status for handle in handles}, {"ok"})
    return each


async def _awaited(count, engine):
    work = Holding()
    async with engine.open(work.body) as driver:
        await work.one_by_one(driver.dispatch)(3)
        with _tracing(count) as kilobytes:
            callers = await work.hold(driver.dispatch, count)
            each = kilobytes()
        await work.finish(callers)
    return each
