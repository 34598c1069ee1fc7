"""A store in memory, for simulations. It uses only the loop's clock, and nothing in it is random.

store = MemoryStore()
first, second = MemoryCoordinator(store), MemoryCoordinator(store)
...
first.cut_off()     # As if killed. Its runtime can then be closed, and writes nothing.
first.reconnect()   # Or else it was only out of reach.
"""

import asyncio
import itertools
from collections.abc import Callable
from contextvars import Context, copy_context

from toolrt._durable.coordinator import StoreCoordinator
from toolrt._durable.store import FENCES, PAGE, PAGE_BYTES, SWEEP, Answer, Batch, FullError, Store

EPOCH = 1_800_000_000.0  # What the store's clock says when the loop's says 0.


class MemoryStore:
    """What several workers on one loop share.

    Attributes:
        latency: Seconds for a request to arrive, and as many for its answer.
        rows: The version, value and expiry under each key.
        is_full: Set it to have all but essential writes refused.
    """

    def __init__(self, latency: float = 0.0) -> None:
        self.latency = latency
        self.rows: dict[str, tuple[str, str, float | None]] = {}
        self.is_full = False
        # Each hears in its own context, by which a simulation knows whose code is running.
        self.listeners: dict[Callable[[str | None], None], Context] = {}
        self.names = itertools.count(1)
        self._fence = 0

    def commit(self, batch: Batch) -> Answer:
        loop, rows = asyncio.get_running_loop(), self.rows
        if self.is_full and not batch.essential:
            raise FullError("The store is full.")
        answer, failed = Answer(EPOCH + loop.time(), {}, []), set()
        for group, key, expected in batch.checks:
            version, value, _ = rows.get(key, ("", "", None))
            if version != expected:
                answer.changed[key] = version, value
                failed.add(group)
        for group, key, text, expiry in batch.writes:
            if group in failed or 0 in failed:
                continue
            if text is None:
                rows.pop(key, None)
            else:
                rows[key] = batch.version, text, expiry
        for message in batch.wakes:
            for hear, context in self.listeners.items():
                loop.call_later(self.latency, self._pass_on, hear, message, context=context)
        for low, high in batch.scans:
            page, size = [], 0
            for key in sorted(key for key in rows if low < key < high)[:PAGE]:
                if size < PAGE_BYTES:
                    page.append((key, rows[key][1]))
                    size += len(rows[key][1])
            answer.scanned.append(page)
        if batch.sweep:
            due = sorted((row[2], key) for key, row in rows.items() if row[2] is not None)
            for expiry, key in due[:SWEEP]:
                if expiry <= answer.now:
                    del rows[key]
            answer.next_expiry = next((expiry for expiry, key in due if key in rows), None)
        if batch.fenced:
            answer.fence = self._fence = self._fence + FENCES
        return answer

    def _pass_on(self, hear: Callable[[str | None], None], message: str) -> None:
        if hear in self.listeners:
            hear(message)


class MemoryCoordinator(StoreCoordinator):
    """One worker on a `MemoryStore`."""

    def __init__(self, store: MemoryStore, *, lease: float = 10.0, timeout: float = 1.5) -> None:
        self._connection = _Connection(store)
        super().__init__(self._connection, lease, timeout)

    def cut_off(self) -> None:
        """From now on, no request of this worker arrives, and no answer or wake-up reaches it."""
        self._connection.is_cut.set()

    def reconnect(self) -> None:
        self._connection.is_cut.clear()


class _Connection(Store):
    kind = "The store"

    def __init__(self, store: MemoryStore) -> None:
        self.is_cut = asyncio.Event()
        self._store = store

    def new_name(self) -> str:
        return f"{next(self._store.names):016x}"

    async def open(self, timeout: float) -> None:
        self._check()

    async def commit(self, batch: Batch) -> Answer:
        await asyncio.sleep(self._store.latency)
        self._check()
        answer = self._store.commit(batch)
        await asyncio.sleep(self._store.latency)
        self._check()
        return answer

    async def listen(self, hear: Callable[[str | None], None], busy: Callable[[], bool]) -> None:
        self._check()
        self._store.listeners[hear] = copy_context()
        try:
            hear(None)
            await self.is_cut.wait()
        finally:
            del self._store.listeners[hear]
        raise ConnectionError("It was cut off.")

    async def close(self) -> None:
        pass

    def _check(self) -> None:
        if self.is_cut.is_set():
            raise ConnectionError("It is cut off.")
