"""One try at one rate: Poisson arrivals that do not wait for replies."""

import asyncio
import gc
import itertools
import math
import random
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.harness import expect, load, percentile
from benchmarks.peers import Engine
from benchmarks.results import Point
from benchmarks.work import ANSWER, numbered

BODY_SECONDS = 0.05


@dataclass(frozen=True)
class Setup:
    engine: Engine
    policy: str = "allow"
    sessions: int = 100
    loop: str = "asyncio"
    collector: bool = True


def offer(
    setup: Setup, rate: float, seconds: float, clock: Callable[[], float], seed: int = 0
) -> Point:
    """Measure so many seconds of arrivals, on a new loop."""
    # Until the first bodies end the engine has only half its work, so those calls do not count.
    lead_in, counted = math.ceil(rate * BODY_SECONDS), math.ceil(rate * seconds)
    gaps = random.Random(seed).expovariate
    due = array("d", itertools.accumulate(gaps(rate) for _ in range(lead_in + counted)))
    if not setup.collector:
        gc.disable()
    try:
        with asyncio.Runner(loop_factory=load(setup.loop).new_event_loop) as runner:
            delays, cpu_share = runner.run(_drive(setup, due, clock))
    finally:
        gc.enable()
    ordered = sorted(delays[lead_in:])
    return Point(rate, *(percentile(ordered, p) * 1e3 for p in (0.5, 0.99, 0.999)), cpu_share)


async def _drive(setup, due, clock):
    """Give each call's seconds from due time to body start, and this process's share of the CPU.

    The collector's pauses grow with the objects that calls in flight hold, so this adds only a
    task to each, and prepares everything else beforehand.
    """
    count = len(due)
    arguments, ids = [numbered(n) for n in range(count)], [f"call_{n}" for n in range(count)]
    started, callers = array("d", [math.nan]) * count, [None] * count
    spawn = asyncio.get_running_loop().create_task

    async def forecast(city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        if days >= 0:
            started[days] = clock()
            await asyncio.sleep(BODY_SECONDS)
        return ANSWER

    async def caller(dispatch, number):
        expect("content", await dispatch(arguments[number], ids[number]), ANSWER)
        callers[number] = None  # One that failed stays, and raises below.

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
            callers[number] = spawn(caller(dispatch, number))
        cpu_share = (time.process_time() - cpu_before) / (clock() - begin)
        for task in filter(None, callers):
            await task
    expect("bodies that never ran", sum(map(math.isnan, started)), 0)
    return [start - begin - at for start, at in zip(started, due, strict=True)], cpu_share
