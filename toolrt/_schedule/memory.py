"""The results that answer repeats, for tools with `remember`."""

from collections import OrderedDict
from collections.abc import Callable

from toolrt._call import Key
from toolrt._results.result import ToolResult


class Memory:
    """Results by key, oldest first, capped in number and in size."""

    def __init__(self, clock: Callable[[], float], max_results: int, max_size: int) -> None:
        self._clock = clock
        self._max_results = max_results
        self._max_size = max_size
        # Each with its expiry and its size.
        self._entries: OrderedDict[Key, tuple[float, ToolResult, int]] = OrderedDict()
        self._size = 0

    def recall(self, key: Key) -> ToolResult | None:
        entry = self._entries.get(key)
        return entry[1] if entry is not None and self._clock() < entry[0] else None

    def store(self, key: Key, result: ToolResult, seconds: float, size: int) -> None:
        now = self._clock()
        size += sum(len(part.data) for part in result.parts)
        self._forget(key)
        self._entries[key] = now + seconds, result, size
        self._size += size
        # The newest always stays, so that even a huge result answers its immediate repeat.
        while len(self._entries) > 1:
            oldest, (expiry, _, _) = next(iter(self._entries.items()))
            fits = len(self._entries) <= self._max_results and self._size <= self._max_size
            if fits and now < expiry:
                break
            self._forget(oldest)

    def _forget(self, key: Key) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._size -= entry[2]
