"""Sizes, checks, and the interleaved timer that most rows use."""

import asyncio
import gc
import math
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Literal, TypeAlias, TypeVar

from benchmarks.results import Baseline, Row

T = TypeVar("T")
Effort: TypeAlias = Literal["smoke", "quick", "full"]
# Does its work that many times, and raises if any of it went wrong.
Case: TypeAlias = Callable[[int], Awaitable[object]]
# Sets itself up, and gives a figure for the part that it measures.
Trial: TypeAlias = Callable[[], Awaitable[float]]

# Work counts as linear, or a step as constant, if each unit costs at most this many times as
# much at a size ten or more times larger. Caches alone account for some growth.
LINEAR = 2

_MAX_BATCH = 20_000
CALL_IDS = [f"call_{i}" for i in range(_MAX_BATCH)]


class WrongResultError(Exception):
    """A case did not do the work that it was timed for."""


def expect(what: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongResultError(f"{what}: wanted {wanted!r:.300}, got {got!r:.300}")


@dataclass
class Bench:
    """One run's settings, and the notes of the section in progress."""

    effort: Effort = "full"
    with_peers: bool = True
    clock: Callable[[], float] = time.perf_counter
    notes: list[str] = field(default_factory=list)

    def size(self, smoke: T, quick: T, full: T) -> T:
        return {"smoke": smoke, "quick": quick, "full": full}[self.effort]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    async def time(self, work: Awaitable[object]) -> float:
        """Give the seconds that some work takes, with the callbacks that it left on the loop."""
        start = self.clock()
        await work
        await settle()
        return self.clock() - start

    async def race(self, cases: Mapping[T, Case], *, slow: bool = False) -> dict[T, float]:
        """Give each case's median microseconds, from short batches that take turns.

        Args:
            slow: One repeat may take many batches' time, so take fewer turns.
        """

        async def batch(case: Case, count: int) -> float:
            return await self.time(case(count)) / count * 1e6

        gc.collect()
        trials = {key: partial(batch, case, await self._fit(case)) for key, case in cases.items()}
        return await medians(trials, rounds=self.size(1, 3, 9) if slow else self.size(1, 5, 41))

    async def against_first(self, cases: Mapping[str, Case]) -> list[Row]:
        """Race some cases, and give the row of each with the first as its baseline."""
        times = iter((await self.race(cases)).items())
        baseline = Baseline(*next(times))
        return [Row(name, "µs", time, baseline=baseline) for name, time in times]

    async def _fit(self, case: Case) -> int:
        """Warm a case up, and find how many repeats fill a batch."""
        seconds = self.size(0, 0.003, 0.01)
        await self.time(case(1))
        count = 1
        while (took := await self.time(case(count))) < seconds / 4 and count * 4 <= _MAX_BATCH:
            count *= 4
        return max(1, min(_MAX_BATCH, round(count * seconds / took)))


async def medians(trials: Mapping[T, Trial], *, rounds: int) -> dict[T, float]:
    """Run trials in turn, so that a drift in the machine's speed reaches them all alike."""
    samples: dict[T, list[float]] = {key: [] for key in trials}
    for _ in range(rounds):
        for key, trial in trials.items():
            samples[key].append(await trial())
    return {key: statistics.median(figures) for key, figures in samples.items()}


async def settle() -> None:
    """Let the loop run what was deferred: done callbacks, and the ones that those schedule."""
    for _ in range(3):
        await asyncio.sleep(0)


def load(module: str) -> ModuleType:
    """Import a module, and keep the collector from walking what it loaded ever after.

    Otherwise every engine's full collections would pay for every other's imports.
    """
    if module not in sys.modules:
        import_module(module)
        gc.collect()
        gc.freeze()
    return sys.modules[module]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def percentile(ordered: Sequence[float], share: float) -> float:
    """Give the least figure that this share of them do not exceed."""
    return ordered[math.ceil(len(ordered) * share) - 1]
