"""How long to wait before trying a server again."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

FIRST, LONGEST = 0.5, 30.0


class Backoff:
    """Pauses that double, with jitter, so that a server's clients do not all return at once."""

    def __init__(self) -> None:
        self.failures = 0

    def reset(self) -> None:
        self.failures = 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Reset if the block lasts. One that ends soon may be failing at each start."""
        start = anyio.current_time()
        yield
        if anyio.current_time() - start > LONGEST:
            self.reset()

    def next(self) -> float:
        self.failures += 1
        return min(FIRST * 2.0 ** min(self.failures - 1, 20), LONGEST) * random.uniform(1, 1.25)
