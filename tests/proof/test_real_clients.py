"""Real clients, cancelled at each successive tick of the loop, against servers on loopback."""

import asyncio
import itertools
import os
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import httpx
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.probe import CANCELLABLE, settle
from toolrt import tool


def forever():
    return asyncio.Event().wait()


@asynccontextmanager
async def http_server():
    """Answers /ok in full, and /hang with half a body."""
    handlers = set()

    async def handle(reader, writer):
        handlers.add(asyncio.current_task())
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while True:
                    request = await reader.readuntil(b"\r\n\r\n")
                    body = b"o" if b"/hang" in request else b"ok"
                    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n" + body)
        finally:
            writer.close()

    server = await asyncio.start_server(handle, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for handler in handlers:
            handler.cancel()
        await asyncio.wait(handlers)
        await settle()


# Each subject gives `work(blocked)`, which calls `blocked` just before it waits for ever, and
# `check()`, which fails if a cancelled run has left anything behind. A pool has one connection,
# so a leak would make the check hang.


@asynccontextmanager
async def httpx_request(tmp_path):
    limits = httpx.Limits(max_connections=1)
    async with (
        http_server() as url,
        httpx.AsyncClient(base_url=url, limits=limits, trust_env=False, timeout=60) as client,
    ):

        async def work(blocked):
            async with client.stream("GET", "/hang") as response:
                blocked()
                await response.aread()

        async def check():
            assert (await client.get("/ok", headers={"Connection": "close"})).text == "ok"

        yield work, check


@asynccontextmanager
async def aiohttp_request(tmp_path):
    connector = aiohttp.TCPConnector(limit=1, force_close=True)
    async with http_server() as url, aiohttp.ClientSession(url, connector=connector) as client:

        async def work(blocked):
            async with client.get("/hang") as response:
                blocked()
                await response.read()

        async def check():
            async with client.get("/ok") as response:
                assert await response.text() == "ok"

        yield work, check


@asynccontextmanager
async def sqlalchemy_transaction(tmp_path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/db", pool_size=1, max_overflow=0)
    async with engine.begin() as connection:
        await connection.execute(text("create table seats (n)"))

    async def work(blocked):
        async with engine.begin() as connection:
            await connection.execute(text("insert into seats values (1)"))
            blocked()
            await forever()

    async def check():
        assert engine.pool.checkedout() == 0
        async with engine.begin() as connection:
            assert (await connection.execute(text("delete from seats"))).rowcount == 0

    yield work, check
    await engine.dispose()


@asynccontextmanager
async def subprocess(tmp_path):
    pids = []

    async def work(blocked):
        process = await asyncio.create_subprocess_exec("sleep", "600")
        pids.append(process.pid)
        try:
            blocked()
            await process.wait()
        finally:
            process.kill()
            await process.wait()

    async def check():
        while pids:
            with pytest.raises(ProcessLookupError):
                os.kill(pids.pop(), 0)

    yield work, check


def structured(run):
    """A subject made of tasks, each of which must be cleaned up."""

    @asynccontextmanager
    async def subject(tmp_path):
        alive = set()

        async def child(blocked, shield):
            alive.add(task := asyncio.current_task())
            try:
                await asyncio.sleep(0)
                blocked()
                await forever()
            finally:
                # Inside an anyio task group, anyio's own rule holds: cleanup needs a shield.
                with anyio.CancelScope(shield=shield):
                    await settle()
                alive.remove(task)

        async def check():
            assert not alive

        yield (lambda blocked: run(child, blocked)), check

    subject.__name__ = run.__name__
    return subject


@structured
async def asyncio_group(child, blocked):
    async with asyncio.TaskGroup() as group:
        group.create_task(child(blocked, False))
        group.create_task(child(blocked, False))


@structured
async def anyio_group(child, blocked):
    async with anyio.create_task_group() as group:
        group.start_soon(child, blocked, True)
        group.start_soon(child, blocked, True)
        await asyncio.sleep(0)


@structured
async def asyncio_timeouts(child, blocked):
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            await forever()
    async with asyncio.timeout(600):
        await child(blocked, False)


@structured
async def anyio_timeouts(child, blocked):
    with anyio.move_on_after(0):
        await forever()
    async with anyio.create_task_group() as race:
        race.start_soon(forever)
        await asyncio.sleep(0)
        race.cancel_scope.cancel()
    with anyio.fail_after(600):
        await child(blocked, False)


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX processes")
@pytest.mark.parametrize(
    "subject",
    [
        httpx_request,
        aiohttp_request,
        sqlalchemy_transaction,
        subprocess,
        asyncio_group,
        anyio_group,
        asyncio_timeouts,
        anyio_timeouts,
    ],
)
async def test_no_cancel_is_lost_and_cleanup_runs_at_every_tick(start, subject, tmp_path):
    entered, blocked, cleaning, gate = (asyncio.Event() for _ in range(4))
    async with subject(tmp_path) as (work, check):

        @tool(flags=CANCELLABLE)
        async def body():
            entered.set()
            try:
                await work(blocked.set)
            finally:
                cleaning.set()
                await gate.wait()
                entered.clear()

        # No second cancel comes to the rescue of a lost one.
        rt = await start(body, cancel_grace=10_000)
        beyond = 0
        for ticks in itertools.count():
            for event in (blocked, cleaning, gate):
                event.clear()
            handle = rt.submit("body")
            await entered.wait()
            for _ in range(ticks):
                await asyncio.sleep(0)
            if ticks > 300:  # A thread or a process is being slow, and every tick is alike.
                await blocked.wait()
            beyond += blocked.is_set()
            rt.interrupt()
            await cleaning.wait()
            gate.set()
            assert (await handle.result()).status == "cancelled"
            assert not entered.is_set(), f"the cleanup was cut short at tick {ticks}"
            await check()
            if beyond == 5:
                break
