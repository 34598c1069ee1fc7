"""Tools that leave the loop: a plain `def` on a thread, and one in a warm worker process."""

import asyncio
import os
from functools import partial

import anyio

from benchmarks.harness import CALL_IDS, Bench, expect
from benchmarks.peers import LIVEKIT, PEERS, TOOLRT, installed, opened, peers_of
from benchmarks.results import Peer, Row
from benchmarks.work import ANSWER, ARGUMENTS, NAME, OnThread, running
from toolrt import tool

_PEERS = [peer for peer in PEERS if peer is not LIVEKIT]  # It takes only async tools.


async def measure(bench: Bench):
    work, width = OnThread(), bench.size(10, 200, 200)

    def at_once(dispatch):
        return asyncio.gather(*[dispatch(ARGUMENTS, call_id) for call_id in CALL_IDS[:width]])

    async with opened([TOOLRT, *installed(bench, _PEERS)], work.body) as drivers:
        times = await bench.race({e: work.one_by_one(d.dispatch) for e, d in drivers.items()})
        yield Row("plain def, one at a time", "µs", times[TOOLRT], _peers(times, 1.3))
        turns = {e: work.in_turns(partial(at_once, d.dispatch), width) for e, d in drivers.items()}
        times = {e: time / width for e, time in (await bench.race(turns, slow=True)).items()}
        yield Row(f"plain def, {width} at once", "µs a call", times[TOOLRT], _peers(times, 2))
    if os.name == "posix":
        yield await _process(bench)
    else:
        bench.note("Skipped: process tools need POSIX.")


def _peers(times, target):
    return peers_of(times, scheduled=target, inline=target)


def forecast(city: str, days: int, metric: bool) -> str:
    """Forecast the weather."""
    return ANSWER


async def _process(bench):
    async def ours(count):
        for _ in range(count):
            expect("content", (await runtime.call(NAME, ARGUMENTS)).content, ANSWER)

    async def theirs(count):
        for _ in range(count):
            expect("content", await anyio.to_process.run_sync(forecast, "Oslo", 3, True), ANSWER)

    async with running([tool(forecast, run_in="process")]) as runtime:
        times = await bench.race({"ours": ours, "theirs": theirs})
    peer = Peer("anyio.to_process.run_sync", times["theirs"], target=1)
    return Row("process tool, warm", "µs", times["ours"], [peer])
