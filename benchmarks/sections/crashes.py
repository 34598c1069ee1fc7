"""One trivial call, new each time, that is on record before its body and before its reply."""

import asyncio
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

from benchmarks.harness import Bench, expect, load, medians, progress
from benchmarks.peers import RECORDERS, TOOLRT_RECORDER, has, installed
from benchmarks.results import Baseline, Peer, Row
from benchmarks.work import ANSWER, OnThread, numbered

_STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "redis": "Redis"}
_WIDTH = 100
_FEW_THREADS = 8  # Threads that share the GIL may get more done than one for each call.
# The targets. For a lone call on Redis it is where toolrt 0.2.0 stood.
_ALONE = {"DBOS": 3, "Powertools": 0.74}
_TOGETHER = {"DBOS": 20, "Powertools": 3}
_LARGE = 1.5  # How many times as much a call may cost in a large store.


async def measure(bench: Bench):
    if os.name != "posix":
        bench.note("Skipped: killing a worker needs POSIX.")
        return
    if not all(has(bench, name, peer=False) for name in ("asyncpg", "redis")):
        return
    stores = load("benchmarks.stores")
    bench.note("Unless a row says plain, toolrt's tool has `queue` and `remember`.")
    bench.note("Each peer is shown at the best of its async and its threaded forms.")
    for kind, title in _STORES.items():
        if kind in stores.SERVERS and stores.SERVERS[kind].program is None:
            bench.note(f"Skipped: {title} is not installed.")
            continue
        peers = installed(bench, RECORDERS[kind])
        with stores.address_of(kind) as address:
            for row in await _speed(bench, kind, address, peers):
                yield row
            kill_and_retry = partial(stores.kill_and_retry, kind=kind, address=address)
            yield _after_a_kill(bench, kill_and_retry, title, peers)
    bench.note("SQLite and PostgreSQL sync each commit, in TMPDIR. Redis writes nothing to disk.")


class _Client:
    """Makes checked calls to one system, and counts them."""

    def __init__(self, work, recorder):
        self.recorder = recorder
        self.made = 0
        self._work = work
        self._numbers = itertools.count()

    def forms(self, width):
        """Give each way to keep so many calls in flight."""
        if self.recorder.dispatch is not None:
            yield partial(self._on_tasks, width)
        if self.recorder.blocking is not None:
            for count in {width, min(width, _FEW_THREADS)}:
                yield partial(self._on_threads, count)

    async def trial(self, form, width, seconds):
        """Give the median seconds of a lone call, or else the seconds for each call made."""
        self._work.runs, start = 0, time.perf_counter()
        times = [each for some in await form(start + seconds) for each in some]
        elapsed = time.perf_counter() - start
        expect("bodies run", self._work.runs, len(times))
        self.made += len(times)
        return statistics.median(times) if width == 1 else elapsed / len(times)

    def _calls(self, end, times):
        """Give new calls until the end, and at least one. Notes how long each took."""
        while (begun := time.perf_counter()) < end or not times:
            number = next(self._numbers)
            yield numbered(number), f"call_{number}"
            times.append(time.perf_counter() - begun)

    async def _on_tasks(self, count, end):
        async def run(times):
            for call in self._calls(end, times):
                expect("content", await self.recorder.dispatch(*call), ANSWER)
            return times

        return await asyncio.gather(*(run([]) for _ in range(count)))

    async def _on_threads(self, count, end):
        def run(times):
            for call in self._calls(end, times):
                expect("content", self.recorder.blocking(*call), ANSWER)
            return times

        with ThreadPoolExecutor(count) as pool:
            return await asyncio.gather(
                *(asyncio.wrap_future(pool.submit(run, [])) for _ in range(count))
            )


async def _speed(bench, kind, address, peers):
    ours, title, work = load("benchmarks.peers.toolrt_store"), _STORES[kind], OnThread()
    finished, width = bench.size((20, 3), (20_000, _WIDTH), (1_000_000, _WIDTH))
    rounds, seconds = bench.size((1, 0), (1, 0.1), (5, 0.4))
    async with AsyncExitStack() as stack:

        async def start(engine, **options):
            opening = engine.open(work.body, kind, address, **options)
            return _Client(work, await stack.enter_async_context(opening))

        clients = {
            "ours": await start(TOOLRT_RECORDER, name="empty"),
            "plain": await start(TOOLRT_RECORDER, name="plain", options={}),
            "sessions": await start(TOOLRT_RECORDER, name="sessions", shared=False),
            "large": (large := await start(TOOLRT_RECORDER, name="large")),
            **{peer: await start(peer) for peer in peers},
        }
        place = await stack.enter_async_context(aclosing(ours.place_of(kind, address, "large")))
        progress(f"  Filling {title} with {finished:,} calls")
        await large.trial(next(large.forms(1)), 1, 0)
        await ours.fill(place, finished)

        alone = await _race(clients, 1, rounds, seconds / 3)
        together = await _race(clients, width, rounds, seconds)
        expired = await ours.add_expired(place, count := bench.size(5, 2500, 10_000))
        for client in clients.values():
            expect("results in the store", await client.recorder.recorded(), client.made)
    # A short lease, because a worker sweeps as often as it looks at its lease.
    async with aclosing(place), TOOLRT_RECORDER.open(work.body, kind, address, 0.5, "large"):
        with suppress(TimeoutError):
            await place.until(expired, lambda rows: not rows)
        left = len(await place.texts(expired))

    def rows(name, unit, figures, targets):
        theirs = [Peer(peer.name, figures[peer], target=targets.get(peer.name)) for peer in peers]
        empty = Baseline("an empty store", figures["ours"], _LARGE)
        yield Row(name, unit, figures["ours"], theirs)
        yield Row(f"{name}, plain tool", unit, figures["plain"])
        yield Row(f"{name}, a session each", unit, figures["sessions"])
        yield Row(f"{name}, {finished:,} finished", unit, figures["large"], baseline=empty)

    milliseconds = {key: each * 1e3 for key, each in alone.items()}
    rates = {key: 1 / each for key, each in together.items()}
    return [
        *rows(f"{title}, p50 alone", "ms", milliseconds, _ALONE),
        *rows(f"{title}, {width} at once", "calls/s", rates, _TOGETHER),
        Row(f"{title}, left of {count:,} expired", "rows", left, limit=0),
    ]


async def _race(clients, width, rounds, seconds):
    """Give each client's figure in its best form."""
    trials = {
        (key, form): partial(client.trial, form, width)
        for key, client in clients.items()
        for form in client.forms(width)
    }
    for trial in trials.values():
        await trial(seconds / 5)
    times = await medians(
        {k: partial(trial, seconds) for k, trial in trials.items()}, rounds=rounds
    )
    return {key: min(time for (of, _), time in times.items() if of is key) for key in clients}


def _after_a_kill(bench, kill_and_retry, title, peers):
    effects, answer = kill_and_retry(TOOLRT_RECORDER)
    expect(f"whether {answer!r} says so", "unknown" in answer, effects == 1)
    bench.note(
        "After `kill -9` in its effect, a call is sent to a new worker once a lease is over."
    )
    theirs = [Peer(peer.name, kill_and_retry(peer)[0]) for peer in peers if bench.effort != "quick"]
    return Row(f"{title}, killed and retried", "effects", effects, theirs, limit=1)
