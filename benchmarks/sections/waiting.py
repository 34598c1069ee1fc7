"""Admitting, cancelling and finishing one call, with a short and a long queue before it."""

import asyncio
import itertools
import random
from collections import deque
from contextlib import asynccontextmanager
from functools import partial

from benchmarks.harness import LINEAR, Bench, expect, medians
from benchmarks.results import Baseline, Row
from benchmarks.work import ANSWER, NAME, numbered, running
from toolrt import Resource, Status, tool

_CITY = Resource("city", within="global").by(lambda args: args["city"])


class _Queue:
    """One body running, and the rest waiting behind it. Each call's `days` is its number."""

    def __init__(self):
        self.free = deque()  # The sessions that the next calls are made in.
        self.calls = {}  # The session and the handle of each, by number.
        self._numbers = itertools.count()
        self._started = asyncio.Queue()
        self._running = None  # Its number, and the future that lets it end.

    async def forecast(self, city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        self._started.put_nowait((days, gate := asyncio.get_running_loop().create_future()))
        return await gate

    async def admit(self, count):
        for number in itertools.islice(self._numbers, count):
            session = self.free.popleft()
            self.calls[number] = session, session.submit(NAME, numbered(number))
        self._running = self._running or await self._started.get()

    async def cancel(self, numbers):
        for number in numbers:
            session, handle = self.calls[number]
            await session.cancel(handle.call_id)
            await self._remove(number, Status.CANCELLED)

    async def finish(self, count):
        for _ in range(count):
            number, gate = self._running
            gate.set_result(ANSWER)
            await self._remove(number, Status.OK)
            self._running = await self._started.get() if self.calls else None

    def waiting(self):
        return [number for number in self.calls if number != self._running[0]]

    async def _remove(self, number, status):
        session, handle = self.calls.pop(number)
        expect("status", (await handle.result()).status, status)
        self.free.append(session)


@asynccontextmanager
async def _queue(length, spare, options, tenants):
    """With `tenants`, each call in flight has a tenant of its own."""
    queue, places = _Queue(), 1 + length + spare
    async with running([tool(queue.forecast, **options)]) as runtime:
        queue.free.extend([] if tenants else [runtime] * places)
        for number in range(places if tenants else 0):
            queue.free.append(session := runtime.session("chat", tenant=str(number)))
            await session.start()
        await queue.admit(1 + length)
        yield queue
        expect("calls waiting", runtime.stats()[NAME].waiting, length)
        await queue.cancel(queue.waiting())
        await queue.finish(1)


async def measure(bench: Bench):
    calls, tenants = bench.size((20, 20), (10_000, 1000), (100_000, 10_000))
    for what, long, *setting in [
        ("waiting on a limit", calls, {"max_concurrency": 1}, False),
        ("waiting on a resource", calls, {"writes": _CITY}, False),
        ("tenants waiting their turn", tenants, {"max_concurrency": 1}, True),
    ]:
        for row in await _compare(bench, what, long, setting):
            yield row


async def _compare(bench, what, long, setting):
    batch, short = bench.size((2, 3), (100, 100), (100, 100))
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

    async with _queue(short, 2 * batch, *setting) as few, _queue(long, 2 * batch, *setting) as many:
        trials = {(step, q): partial(trial, step, q) for q in (few, many) for step in steps}
        times = await medians(trials, rounds=bench.size(1, 5, 41))
    baselines = {step: Baseline(f"{short:,} waiting", times[step, few], LINEAR) for step in steps}
    return [
        Row(f"{step} one, {long:,} {what}", "µs", times[step, many], baseline=baseline)
        for step, baseline in baselines.items()
    ]
