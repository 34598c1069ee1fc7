"""Counts of calls, for each tool."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from toolrt._call import READY, WAITING, Call
from toolrt._results.result import Status, ToolResult

MAX_NAMES = 10_000
_UNKNOWN_TOOL = Status.UNKNOWN_TOOL


@dataclass(frozen=True, slots=True)
class ToolStats:
    """One tool's counts, over all sessions.

    Attributes:
        in_flight: Calls admitted and not ended, the waiting ones included.
        waiting: Those whose body has not begun.
        by_status: Final results so far. A status that has not occurred reads as 0.
    """

    in_flight: int
    waiting: int
    by_status: Counter[Status]


class Tally:
    def __init__(self) -> None:
        self._finished: dict[str, dict[Status, int]] = {}

    def count(self, result: ToolResult) -> None:
        # Models invent names without end, and so may hosts; those share the name "".
        name = "" if result.status is _UNKNOWN_TOOL else result.name
        counts = self._finished.get(name)
        if counts is None:
            name = name if len(self._finished) < MAX_NAMES else ""
            counts = self._finished.setdefault(name, dict.fromkeys(Status, 0))
        counts[result.status] += 1

    def report(self, names: Iterable[str], calls: list[Call]) -> dict[str, ToolStats]:
        in_flight = Counter(call.name for call in calls)
        waiting = Counter(call.name for call in calls if call.state in (WAITING, READY))
        return {
            name: ToolStats(in_flight[name], waiting[name], +Counter(self._finished.get(name)))
            for name in (*names, *self._finished, *in_flight)
        }
