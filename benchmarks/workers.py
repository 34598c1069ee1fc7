"""Many workers on one Redis, beside a bare redis-py `Lock`: python -m benchmarks.workers [--quick]

Each call is uncontended, to a `reject` tool that returns at once. The peer acquires a lock on the
same key, runs the same body and releases the lock, which is the least that excluding a duplicate
can cost. Ours also validates, registers the call's id, and answers.
"""

import asyncio
import multiprocessing
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from redis.asyncio import Redis

from benchmarks import report
from benchmarks.harness import Bench, expect
from benchmarks.results import Peer, Row, Section
from benchmarks.sections import TITLES
from tests.stores.servers import REDIS, RedisServer
from toolrt import Runtime, tool
from toolrt.redis import RedisCoordinator

PEER = "redis-py Lock"
CLIENTS = 32  # Calls in flight on each worker, for throughput.
_MOST_TRIPS = 3  # Two to admit, and one to release.

Side = Callable[[int], Awaitable[float]]  # Makes one client's call, and gives its body's start.
_barrier: Any = None


@tool(on_duplicate="reject")
async def book() -> float:
    return time.perf_counter()


def measure(bench: Bench) -> Iterator[Row]:
    if REDIS is None:
        bench.note("Skipped: redis-server is not on the PATH.")
        return
    rounds, seconds = bench.size((1, 0.02), (1, 0.2), (5, 1.0))
    sides = ["toolrt", PEER] if bench.with_peers else ["toolrt"]
    context = multiprocessing.get_context("spawn")
    with RedisServer() as server:
        for count in 1, 2, 4:
            with ProcessPoolExecutor(count, context, _share, (context.Barrier(count),)) as pool:
                for clients in 1, CLIENTS:
                    runs: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
                    for side in sides * rounds:
                        runs[side].append(_run(server, pool, count, side, clients, seconds))
                    for figure, name, unit in _shown(count, clients):
                        ours, *theirs = (
                            statistics.median(run[figure] for run in runs[side]) for side in sides
                        )
                        limit = _MOST_TRIPS if (figure, clients) == ("trips", 1) else None
                        yield Row(name, unit, ours, [Peer(PEER, x) for x in theirs], limit=limit)


def _shown(count: int, clients: int) -> list[tuple[str, str, str]]:
    workers = f"{count} worker{'s' * (count > 1)}"
    load = "one at a time" if clients == 1 else f"{clients} in flight"
    if clients == 1:
        shown = [
            ("admission", f"Admission, median, {workers}", "µs"),
            ("whole", f"Admission and release, median, {workers}", "µs"),
        ]
    else:
        shown = [("rate", f"Throughput, {workers} with {load}", "calls/s")]
    if count == 1:
        shown += [
            ("trips", f"Round trips a call, {load}", "round trips"),
            ("commands", f"Redis commands a call, {load}", "commands"),
            ("cpu", f"Redis CPU a call, {load}", "µs"),
        ]
    return shown


def _run(
    server: RedisServer,
    pool: ProcessPoolExecutor,
    count: int,
    side: str,
    clients: int,
    seconds: float,
) -> dict[str, float]:
    before = _used(server)
    jobs = [pool.submit(_work, server.url, side, n, clients, seconds) for n in range(count)]
    each = [job.result() for job in jobs]
    calls = sum(worker["calls"] for worker in each)
    return {
        "admission": statistics.median(worker["admission"] for worker in each),
        "whole": statistics.median(worker["whole"] for worker in each),
        "rate": sum(worker["rate"] for worker in each),
        **{key: (total - before[key]) / calls for key, total in _used(server).items()},
    }


def _used(server: RedisServer) -> dict[str, float]:
    """What the server has done so far, by its own count. Commands include those in scripts."""
    nodes = server.ask("INFO", "everything")

    def calls(node: dict[str, Any], *commands: str) -> int:
        return sum(node.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in commands)

    return {
        # A round trip is one write of replies, however many commands it answers.
        "trips": sum(node["total_writes_processed"] for node in nodes),
        "commands": sum(
            node["total_commands_processed"] - calls(node, "eval", "evalsha") for node in nodes
        ),
        "cpu": sum(node["used_cpu_sys"] + node["used_cpu_user"] for node in nodes) * 1e6,
    }


def _share(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _work(url: str, side: str, worker: int, clients: int, seconds: float) -> dict[str, float]:
    async def main() -> dict[str, float]:
        async with Redis.from_url(url) as client:
            if side == PEER:

                async def locked(number: int) -> float:
                    async with client.lock(f"lock:{worker}:{number}", timeout=10):
                        return await book()

                return await _drive(locked, clients, seconds)

            async with Runtime([book], coordinator=RedisCoordinator(url)) as rt:
                sessions = [rt.session(f"{worker}:{number}") for number in range(clients)]
                for session in sessions:
                    await session.start()

                async def coordinated(number: int) -> float:
                    result = await sessions[number].call("book", "{}")
                    expect(result.content, result.status, "ok")
                    return float(result.output)

                return await _drive(coordinated, clients, seconds)

    return asyncio.run(main())


async def _drive(call: Side, clients: int, seconds: float) -> dict[str, float]:
    admissions: list[float] = []
    wholes: list[float] = []

    async def client(number: int) -> None:
        while (begun := time.perf_counter()) < start + seconds:
            admissions.append(await call(number) - begun)
            wholes.append(time.perf_counter() - begun)

    await asyncio.gather(*map(call, range(clients)))  # Connect, and load the scripts.
    _barrier.wait()
    start = time.perf_counter()
    await asyncio.gather(*map(client, range(clients)))
    return {
        "calls": len(wholes) + clients,
        "rate": len(wholes) / (time.perf_counter() - start),
        "admission": statistics.median(admissions) * 1e6,
        "whole": statistics.median(wholes) * 1e6,
    }


if __name__ == "__main__":
    bench = Bench("quick" if "--quick" in sys.argv[1:] else "full")
    rows = list(measure(bench))
    print(report.section(Section("workers", TITLES["workers"], rows, notes=bench.notes)))
