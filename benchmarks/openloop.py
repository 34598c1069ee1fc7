"""Poisson arrivals that do not wait for replies, and a search for the rate an engine can bear."""

import asyncio
import gc
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.harness import expect, load, percentile
from benchmarks.peers import Engine
from benchmarks.results import Point
from benchmarks.work import ANSWER, numbered

BODY_SECONDS = 0.05
P99_LIMIT_MS = 5
_LOWEST_RATE = 50


@dataclass(frozen=True)
class Setup:
    engine: Engine
    policy: str = "allow"
    sessions: int = 100
    loop: str = "asyncio"


@dataclass(frozen=True)
class Search:
    """Rates rise from `first` by `factor` until one fails, then the gap is halved a few times."""

    seconds: float
    first: float
    factor: float
    halvings: int
    last: float = math.inf


def bears(point: Point) -> bool:
    return point.p99 < P99_LIMIT_MS


def sweep(setup: Setup, search: Search, clock: Callable[[], float]) -> Iterator[Point]:
    """Give one point at a time, so that several sweeps can take turns."""
    rate, good, bad, halvings = search.first, None, None, search.halvings
    while _LOWEST_RATE <= rate <= search.last:
        point = offer(setup, rate, search.seconds, clock)
        if not bears(point):  # One stall of the machine should not end a sweep.
            point = min(point, offer(setup, rate, search.seconds, clock), key=lambda p: p.p99)
        yield point
        good, bad = (rate, bad) if bears(point) else (good, rate)
        if bad is None:
            rate *= search.factor
        elif good is None:
            rate /= search.factor
        elif halvings:
            rate, halvings = math.sqrt(good * bad), halvings - 1
        else:
            return


def offer(setup: Setup, rate: float, seconds: float, clock: Callable[[], float]) -> Point:
    with asyncio.Runner(loop_factory=load(setup.loop).new_event_loop) as runner:
        return runner.run(_offer(setup, rate, math.ceil(rate * seconds), clock))


async def _offer(setup: Setup, rate: float, count: int, clock: Callable[[], float]) -> Point:
    arrivals = random.Random(0)
    due = list(itertools.accumulate(arrivals.expovariate(rate) for _ in range(count)))
    started = [math.nan] * count
    contents, callers = [], set()

    async def forecast(city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        if days >= 0:
            started[days] = clock()
            await asyncio.sleep(BODY_SECONDS)
        return ANSWER

    async def caller(dispatch, number):
        contents.append(await dispatch(numbered(number), f"call_{number}"))

    # Each call has its own key, so that a policy does its checks and every body still runs.
    options = {} if setup.policy == "allow" else {"policy": setup.policy, "keyed": True}
    async with setup.engine.open(forecast, **options) as driver:
        sessions = [driver.dispatch]
        if driver.new_session is not None:
            sessions = [await driver.new_session() for _ in range(setup.sessions)]
        for warm_up in range(-10, 0):
            await driver.dispatch(numbered(warm_up), f"call_{warm_up}")
        gc.collect()
        cpu_before, begin = time.process_time(), clock()
        for number, dispatch in zip(range(count), itertools.cycle(sessions)):
            # It spins, because a loop's timers are only good to a millisecond.
            while clock() - begin < due[number]:
                await asyncio.sleep(0)
            task = asyncio.create_task(caller(dispatch, number))
            callers.add(task)
            task.add_done_callback(callers.discard)
        cpu_share = (time.process_time() - cpu_before) / (clock() - begin)
        await asyncio.sleep(BODY_SECONDS)
        await asyncio.gather(*callers)
    expect("contents", contents, [ANSWER] * count)
    expect("bodies that never ran", sum(map(math.isnan, started)), 0)
    delays = sorted((start - begin - at) * 1e3 for start, at in zip(started, due, strict=True))
    return Point(rate, *(percentile(delays, share) for share in (0.5, 0.99, 0.999)), cpu_share)
