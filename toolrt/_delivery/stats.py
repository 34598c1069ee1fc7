"""Counts of calls, for each tool."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from toolrt._call import READY, WAITING, Call
from toolrt._results.result import Status, ToolResult

MAX_NAMES = 10_000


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
        try:
            self._finished[result.name][result.status] += 1
        except KeyError:
            # Models invent names without end, and so may hosts; those share the name "".
            has_room = result.name in self._finished or len(self._finished) < MAX_NAMES
            name = result.name if has_room and result.status is not Status.UNKNOWN_TOOL else ""
            counts = self._finished.setdefault(name, {})
            counts[result.status] = counts.get(result.status, 0) + 1

    def report(self, names: Iterable[str], calls: list[Call]) -> dict[str, ToolStats]:
        in_flight = Counter(call.name for call in calls)
        waiting = Counter(call.name for call in calls if call.state in (WAITING, READY))
        return {
            name: ToolStats(in_flight[name], waiting[name], Counter(self._finished.get(name)))
            for name in (*names, *self._finished, *in_flight)
        }
