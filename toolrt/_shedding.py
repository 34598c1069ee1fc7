"""Makes room in a store that tenants share, at the cost of those that use most of it."""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")


def to_shed(items: Iterable[tuple[Hashable, int, T]], limit: int) -> list[T]:
    """Choose what to drop from `(tenant, size, item)`s: the largest tenant's first, and so on.

    It frees an eighth of the limit too, so that a full store is not searched at every write.
    """
    queues: dict[Hashable, deque[tuple[int, T]]] = {}
    for tenant, size, item in items:
        queues.setdefault(tenant, deque()).append((size, item))
    # Negated, so that the largest is on top. The index settles ties.
    heap = [(-sum(size for size, _ in q), index, q) for index, q in enumerate(queues.values())]
    heapq.heapify(heap)
    total = -sum(entry[0] for entry in heap)
    dropped = []
    goal = limit - limit // 8 if total > limit else limit
    while total > goal:
        negated, index, queue = heapq.heappop(heap)
        size, item = queue.popleft()
        dropped.append(item)
        total -= size
        if queue:
            heapq.heappush(heap, (negated + size, index, queue))
    return dropped
