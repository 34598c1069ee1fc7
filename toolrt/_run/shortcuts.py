"""Two ways to answer a short call a turn of the loop sooner. Neither changes any result."""

import asyncio
import inspect
import sys
import types
from collections.abc import Generator

from toolrt._call import Call

# Tests set these to False and () to switch the shortcuts off.
EAGER = sys.version_info >= (3, 14)
SHORT_BODY_STEPS: tuple[int, ...] = (1, 2)


def can_start_eagerly(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether a task on this loop can take its first step inside `create_task`."""
    if not EAGER:
        return False
    parameters = inspect.signature(loop.create_task).parameters
    return "eager_start" in parameters or "kwargs" in parameters


@types.coroutine
def tick() -> Generator[None, None, None]:
    """Go to the back of the loop's queue, as `asyncio.sleep(0)` does with one frame more."""
    yield


@types.coroutine
def queue_behind(call: Call) -> Generator[None, None, None]:
    """Tick, twice at most, while a call has no reply and its task is in the loop's queue.

    A short body ends in those steps, and this sees it a turn of the loop before a future would.
    """
    for _ in SHORT_BODY_STEPS:
        # `_fut_waiter` is private, so it is only a hint: without it, the caller waits as usual.
        if call.reply is not None or getattr(call.task, "_fut_waiter", "unknown") is not None:
            return
        yield
