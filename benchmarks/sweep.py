"""The search for the highest rate that an engine bears.

Near that rate, whether a try passes depends on when the garbage collector happens to run, so a
bisection ends wherever its first unlucky try sends it. This walks instead, a rung up after each
pass and a rung down after each failure, and so hovers at the rate that half of the tries bear.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import astuple

from benchmarks.results import Point

P99_LIMIT_MS = 5
_DOUBLING = 8  # Rungs, so each is 9% above the last.
_LOWEST_RATE = 50


class Sweep:
    """The tries of one curve.

    Args:
        offer: Makes a try, given its rate and a seed for the arrivals.
        first: The rate to start from.
        walk: How many tries the highest rate is averaged over.
    """

    def __init__(self, offer: Callable[[float, int], Point], first: float, walk: int) -> None:
        self._offer, self._first, self._walk = offer, first, walk
        self.tries: list[Point] = []
        self.highest: float | None = None  # Set at the end, unless no rate was borne.

    def run(self) -> Iterator[None]:
        """Pause after each try, so that several sweeps can take turns."""
        rung = 0
        rising = yield from self._bears(rung, chances=2)  # One stall must not end the climb.
        stride = _DOUBLING if rising else -_DOUBLING
        while (yield from self._bears(rung := rung + stride, chances=2)) == rising:
            if self._rate(rung) < _LOWEST_RATE:
                return
        rung -= stride // 2
        rung += 2 if (yield from self._bears(rung)) else -2
        edges = []
        for _ in range(self._walk):
            step = 1 if (yield from self._bears(rung)) else -1
            edges.append(rung + step / 2)
            rung += step
        self.highest = self._rate(statistics.mean(edges))

    def points(self) -> list[Point]:
        """Give one point for each rate, with the medians of its tries."""
        by_rate = defaultdict(list)
        for point in sorted(self.tries, key=lambda point: point.rate):
            by_rate[point.rate].append(point)
        return [median(tries) for tries in by_rate.values()]

    def _bears(self, rung: int, chances: int = 1) -> Generator[None, None, bool]:
        for _ in range(chances):
            self.tries.append(point := self._offer(self._rate(rung), len(self.tries)))
            yield
            if point.p99 < P99_LIMIT_MS:
                return True
        return False

    def _rate(self, rung: float) -> float:
        return self._first * 2 ** (rung / _DOUBLING)


def median(tries: list[Point]) -> Point:
    return Point(*map(statistics.median_low, zip(*map(astuple, tries), strict=True)))
