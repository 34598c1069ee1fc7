"""The tool that is timed, and the checked loops that call it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from benchmarks.harness import CALL_IDS, Case, expect

NAME = "forecast"
ARGUMENTS = '{"city":"Oslo","days":3,"metric":true}'
ANSWER = "sunny"

Body: TypeAlias = Callable[..., Awaitable[str]]
# From JSON arguments and a call id to the text for the model.
Dispatch: TypeAlias = Callable[[str, str], Awaitable[str]]


def numbered(number: int) -> str:
    """Give arguments that equal no other number's. The body sees the number as `days`."""
    return f'{{"city":"Oslo","days":{number},"metric":true}}'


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

    def checked(self, case: Case, runs_each: int = 1) -> Case:
        """Make a case fail unless the body ran so many times for each repeat."""

        async def run(count: int) -> None:
            self.runs = 0
            await case(count)
            expect("bodies run", self.runs, count * runs_each)

        return run

    def one_by_one(self, dispatch: Dispatch, arguments: str = ARGUMENTS) -> Case:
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
