"""Lets a transport wait for its last answers to leave."""

import asyncio
from collections.abc import Hashable

import anyio

# How long a client that is slow to read may hold up an exit, once the calls have ended.
FLUSH_SECONDS = 5.0


class Unanswered:
    def __init__(self) -> None:
        self._requests: set[Hashable] = set()
        self._none = asyncio.Event()
        self._none.set()

    def add(self, request: Hashable) -> None:
        self._requests.add(request)
        self._none.clear()

    def discard(self, request: Hashable) -> None:
        self._requests.discard(request)
        if not self._requests:
            self._none.set()

    async def wait(self, timeout: float = FLUSH_SECONDS) -> None:
        with anyio.move_on_after(timeout):
            await self._none.wait()
