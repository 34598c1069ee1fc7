"""The spread of single calls on an idle loop."""

import time

from benchmarks.harness import CALL_IDS, Bench, expect, percentile, settle
from benchmarks.peers import TOOLRT, installed, opened, peers_of
from benchmarks.results import Row
from benchmarks.work import ANSWER, ARGUMENTS, Work


async def measure(bench: Bench):
    work = Work()
    rounds, batch = bench.size((1, 3), (3, 50), (50, 100))
    started = 0.0

    async def forecast(city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        nonlocal started
        started = time.perf_counter()
        return await work.execute()

    async def sample(dispatch, call_id):
        await settle()
        sent = time.perf_counter()
        content = await dispatch(ARGUMENTS, call_id)
        replied = time.perf_counter()
        expect("content", content, ANSWER)
        return {"until the body starts": started - sent, "until the reply": replied - sent}

    async with opened([TOOLRT, *installed(bench)], forecast) as drivers:
        samples = {engine: [] for engine in drivers}
        for _ in range(rounds):
            for engine, driver in drivers.items():
                await bench.time(work.one_by_one(driver.dispatch)(5))  # Warms the caches again.
                samples[engine] += [await sample(driver.dispatch, i) for i in CALL_IDS[:batch]]
                expect("bodies run", work.runs, 5 + batch)
    for span in samples[TOOLRT][0]:
        ordered = {e: sorted(one[span] * 1e6 for one in some) for e, some in samples.items()}
        for label, share in ("p50", 0.5), ("p99", 0.99):
            figures = {engine: percentile(times, share) for engine, times in ordered.items()}
            yield Row(f"{label} {span}", "µs", figures[TOOLRT], peers_of(figures))
