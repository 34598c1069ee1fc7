"""Sizes, checks, and the interleaved timer that most rows use."""

import asyncio
import gc
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, TypeVar

T = TypeVar("T")
Effort: TypeAlias = Literal["smoke", "quick", "full"]
# Does its work that many times, and raises if any of it went wrong.
Case: TypeAlias = Callable[[int], Awaitable[object]]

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
            slow: One repeat takes a good part of a second, so take few.
        """
        rounds = self.size(1, 1, 5) if slow else self.size(1, 7, 41)
        freeze_heap()
        counts = {key: 1 if slow else await self._fit(case) for key, case in cases.items()}
        samples: dict[T, list[float]] = {key: [] for key in cases}
        for _ in range(rounds):
            for key, case in cases.items():
                if slow:
                    gc.collect()  # Or this case would pay for the last one's garbage.
                samples[key].append(await self.time(case(counts[key])) / counts[key])
        return {key: statistics.median(times) * 1e6 for key, times in samples.items()}

    async def _fit(self, case: Case) -> int:
        """Warm a case up, and find how many repeats fill a batch."""
        seconds = self.size(0, 0.004, 0.01)
        await self.time(case(1))
        count = 2
        while (took := await self.time(case(count))) < seconds / 4 and count * 4 <= _MAX_BATCH:
            count *= 4
        return max(1, min(_MAX_BATCH, round(count * seconds / took)))


async def settle() -> None:
    """Let the loop run what was deferred: done callbacks, and the ones that those schedule."""
    for _ in range(3):
        await asyncio.sleep(0)


def freeze_heap() -> None:
    """Keep the collector on, but away from the modules that the peers imported."""
    gc.collect()
    gc.freeze()


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[min(len(ordered) - 1, int(len(ordered) * share))]
