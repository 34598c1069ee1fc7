"""Small ways to wait."""

import asyncio
import types
from collections.abc import Generator
from typing import Any

import anyio

from toolrt._call import Call

_SHORT_BODY_STEPS = (1, 2)


@types.coroutine
def tick() -> Generator[None, None, None]:
    """Go to the back of the loop's queue, as `asyncio.sleep(0)` does with one frame more."""
    yield


@types.coroutine
def queue_behind(call: Call) -> Generator[None, None, None]:
    """Tick, twice at most, while a call has no reply and its task is in the loop's queue.

    A short body ends in those steps, and this sees it a turn of the loop before a future would.
    """
    for _ in _SHORT_BODY_STEPS:
        # `_fut_waiter` is private, so it serves only as a hint.
        if call.reply is not None or getattr(call.task, "_fut_waiter", "unknown") is not None:
            return
        yield


async def wait_out(*futures: asyncio.Future[Any], timeout: float | None = None) -> None:
    """Wait for the first of the futures. A cancel is held back, and raised afterwards."""
    cancelled = None
    if not any(future.done() for future in futures):
        # Without the shield, a cancelled anyio scope around the caller would make this spin.
        with anyio.CancelScope(shield=True):
            while True:
                try:
                    await asyncio.wait(futures, timeout=timeout, return_when="FIRST_COMPLETED")
                    break
                except asyncio.CancelledError as error:
                    cancelled = error
    if cancelled is not None:
        raise cancelled


def resolve(future: asyncio.Future[None] | None) -> None:
    if future is not None and not future.done():
        future.set_result(None)
