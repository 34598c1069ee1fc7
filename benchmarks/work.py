"""The tools that are timed, and the checked loops that call them."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from benchmarks.harness import CALL_IDS, Case, expect
from toolrt import Runtime, Session, Status

NAME = "forecast"
ARGUMENTS = '{"city":"Oslo","days":3,"metric":true}'
ANSWER = "sunny"

Body: TypeAlias = Callable[..., Awaitable[str]]
# From JSON arguments and a call id to the text for the model.
Dispatch: TypeAlias = Callable[[str, str], Awaitable[str]]


def numbered(number: int) -> str:
    """Give arguments that equal no other number's. The body sees the number as `days`."""
    return f'{{"city":"Oslo","days":{number},"metric":true}}'


def as_async(body: Callable[..., str]) -> Body:
    """Give a plain body as a coroutine function, so that an engine needs no thread for it."""

    async def forecast(city: str, days: int, metric: bool) -> str:
        """Forecast the weather."""
        return body(city, days, metric)

    return forecast


@asynccontextmanager
async def running(tools: Any, **options: Any) -> AsyncIterator[Runtime]:
    """Start a runtime that does not drain, so that a failed check is not hidden by held bodies."""
    runtime = Runtime(tools, **options)
    await runtime.start()
    try:
        yield runtime
    finally:
        await runtime.aclose(timeout=0)


class Work:
    """A tool body with three scalar parameters, which counts the runs that reach its end."""

    def __init__(self, *, awaits: bool = True) -> None:
        self.runs = 0

        async def forecast(city: str, days: int, metric: bool) -> str:
            """Forecast the weather."""
            if awaits:
                await asyncio.sleep(0)
            self.runs += 1
            return ANSWER

        self.body: Body = forecast

    async def execute(self, args: object = None, ctx: object = None) -> str:
        """Do as the body does, for a tool with other parameters."""
        await asyncio.sleep(0)
        self.runs += 1
        return ANSWER

    def count(self) -> None:
        """Count one more run, for a hook that must also be seen to work."""
        self.runs += 1

    def checked(self, case: Case, runs_each: int = 1) -> Case:
        """Make a case fail unless the body ran so many times for each repeat."""

        async def run(count: int) -> None:
            self.runs = 0
            await case(count)
            expect("bodies run", self.runs, count * runs_each)

        return run

    def one_by_one(self, dispatch: Dispatch, arguments: str = ARGUMENTS) -> Case:
        """Call any engine. Only a call that succeeded has the body's answer as its content."""

        async def run(count: int) -> None:
            for call_id in CALL_IDS[:count]:
                if (content := await dispatch(arguments, call_id)) != ANSWER:
                    expect("content", content, ANSWER)

        return self.checked(run)

    def in_turns(self, turn: Callable[[], Awaitable[list[str]]], width: int) -> Case:
        async def run(count: int) -> None:
            for _ in range(count):
                expect("contents", await turn(), [ANSWER] * width)

        return self.checked(run, width)

    def calls(
        self,
        session: Session,
        arguments: Any = ARGUMENTS,
        *,
        name: Any = NAME,
        status: Status = Status.OK,
        runs: int = 1,
    ) -> Case:
        """Call toolrt, and check each status."""

        async def run(count: int) -> None:
            for _ in range(count):
                if (result := await session.call(name, arguments)).status is not status:
                    expect(result.content, result.status, status)

        return self.checked(run, runs)


class OnThread(Work):
    """The same body as a plain `def`."""

    def __init__(self) -> None:
        self.runs = 0
        lock = threading.Lock()

        def forecast(city: str, days: int, metric: bool) -> str:
            """Forecast the weather."""
            with lock:
                self.runs += 1
            return ANSWER

        self.body = forecast


class Holding(Work):
    """A body that stays in flight until it is released, if `days` is negative."""

    def __init__(self) -> None:
        self.runs = self.held = self.cancelled = 0
        # A future each, because cancelling one of an `Event`'s waiters is linear in their number.
        self._gates: deque[asyncio.Future[None]] = deque()

        async def forecast(city: str, days: int, metric: bool) -> str:
            """Forecast the weather."""
            if days >= 0:
                return await self.execute()
            gate = asyncio.get_running_loop().create_future()
            self._gates.append(gate)
            self.held += 1
            try:
                await gate
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
            return ANSWER

        self.body = forecast

    async def hold(self, dispatch: Dispatch, count: int) -> list[asyncio.Task[str]]:
        """Start calls with ids `held_0` and up, each from its own task, and wait for the bodies."""
        wanted = self.held + count
        calls = (dispatch(numbered(-1 - i), f"held_{i}") for i in range(count))
        callers = list(map(asyncio.create_task, calls))
        await self.until_held(wanted)
        return callers

    async def until_held(self, count: int) -> None:
        """Wait until so many bodies have been held in all."""
        idle_turns = 0
        while (held := self.held) < count and idle_turns < 1000:
            await asyncio.sleep(0)
            idle_turns += self.held == held
        expect("bodies started", self.held, count)

    def release(self) -> None:
        while self._gates:
            if not (gate := self._gates.popleft()).done():
                gate.set_result(None)

    async def finish(self, callers: list[asyncio.Task[str]]) -> None:
        self.release()
        expect("contents", await asyncio.gather(*callers), [ANSWER] * len(callers))
