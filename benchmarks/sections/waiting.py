"""Admitting, cancelling and finishing one call, with a short and a long queue on a limit."""

import itertools
import random
from collections import OrderedDict
from contextlib import asynccontextmanager
from functools import partial

from benchmarks.harness import LINEAR, Bench, expect, medians
from benchmarks.results import Baseline, Row
from benchmarks.work import NAME, Holding, numbered, running
from toolrt import Status, tool

_HELD = numbered(-1)


class _Queue:
    """One body running, and the rest waiting behind it."""

    def __init__(self, work, runtime):
        self.work = work
        self.runtime = runtime
        self.handles = OrderedDict()
        self._ids = map(str, itertools.count())

    async def admit(self, count):
        for call_id in itertools.islice(self._ids, count):
            self.handles[call_id] = self.runtime.submit(NAME, _HELD, call_id=call_id)

    async def cancel(self, call_ids):
        for call_id in call_ids:
            await self.runtime.cancel(call_id)
            expect("status", (await self.handles.pop(call_id).result()).status, Status.CANCELLED)

    async def finish(self, count):
        for _ in range(count):
            held = self.work.held
            self.work.release()
            expect("status", (await self.handles.popitem(last=False)[1].result()).status, Status.OK)
            await self.work.until_held(held + 1)

    def waiting(self):
        return list(self.handles)[1:]


@asynccontextmanager
async def _queue(length):
    work = Holding()
    async with running([tool(work.body, max_concurrency=1)]) as runtime:
        queue = _Queue(work, runtime)
        await queue.admit(length + 1)
        await work.until_held(1)
        yield queue
        expect("calls waiting", runtime.stats()[NAME].waiting, length)
        await queue.cancel(queue.waiting())
        work.release()
        await queue.handles.popitem()[1].result()


async def measure(bench: Bench):
    batch, short, long = bench.size((2, 3, 20), (100, 100, 10_000), (100, 100, 100_000))
    pick = random.Random(0).sample
    # A round admits as many calls as it removes, so the queues keep their length.
    steps = {
        "Admit": (2 * batch, lambda queue: queue.admit(2 * batch)),
        "Cancel": (batch, lambda queue: queue.cancel(pick(queue.waiting(), batch))),
        "Finish": (batch, lambda queue: queue.finish(batch)),
    }

    async def trial(step, queue):
        count, prepare = steps[step]
        return await bench.time(prepare(queue)) / count * 1e6

    async with _queue(short) as few, _queue(long) as many:
        trials = {(step, q): partial(trial, step, q) for q in (few, many) for step in steps}
        times = await medians(trials, rounds=bench.size(1, 5, 41))
    for step in steps:
        baseline = Baseline(f"{short:,} waiting", times[step, few], LINEAR)
        yield Row(f"{step} one, {long:,} waiting", "µs", times[step, many], baseline=baseline)
