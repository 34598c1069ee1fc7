"""Stores on this machine, and what a kill does to each system that records calls in one.

Run as a program, this is the worker that is killed, or the one that takes its place.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import expect
from benchmarks.peers import RECORDERS, TOOLRT_RECORDER, Engine
from benchmarks.work import ANSWER, numbered
from tests.stores.servers import PostgresServer, RedisServer

SERVERS = {"postgres": PostgresServer, "redis": RedisServer}
_ARGUMENTS = numbered(-1)  # No timed call has these.
_LEASE = 1.0  # Seconds after which a killed worker's call is no longer taken to be running.


@contextmanager
def address_of(kind: str) -> Iterator[str]:
    """Give the path of a new SQLite file, or the URL of a new server on loopback."""
    if kind == "sqlite":
        with TemporaryDirectory() as folder:
            yield os.path.join(folder, "calls.db")
    else:
        with SERVERS[kind]() as server:
            yield server.url


def kill_and_retry(engine: Engine, kind: str, address: str) -> tuple[int, str]:
    """Kill a worker in a call's effect, and send the call to a new one.

    Gives how often it took effect, and the answer to the retry.
    """
    with TemporaryDirectory() as folder:
        ledger = Path(folder, "ledger")
        command = [sys.executable, "-m", __name__, engine.name, kind, address, ledger]
        for ending in -signal.SIGKILL, 0:
            done = subprocess.run(command, capture_output=True, text=True, timeout=120)
            expect(f"{engine.name}'s exit, after {done.stderr[-1000:]!r}", done.returncode, ending)
        return len(ledger.read_text().splitlines()), done.stdout.strip()


async def _work(name: str, kind: str, address: str, ledger: Path) -> None:
    is_retry = ledger.exists()

    def forecast(city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        with ledger.open("a") as file:
            print(city, file=file)
        if not is_retry:
            os.kill(os.getpid(), signal.SIGKILL)
        return ANSWER

    [engine] = {each for each in [TOOLRT_RECORDER, *RECORDERS[kind]] if each.name == name}
    await asyncio.sleep(_LEASE * is_retry)
    async with engine.open(forecast, kind, address, lease=_LEASE) as recorder:
        if recorder.dispatch is not None:
            print(await recorder.dispatch(_ARGUMENTS, "killed"))
        else:
            print(recorder.blocking(_ARGUMENTS, "killed"))


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:4], Path(sys.argv[4])))
