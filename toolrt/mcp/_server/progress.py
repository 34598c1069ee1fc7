"""Relays one call's progress to its client."""

import asyncio
import math
from collections import deque

from mcp.server.session import ServerSession

from toolrt import CallProgress, Event
from toolrt.mcp._server.wire import encodable

_BACKLOG = 100  # A body that reports faster than the client reads loses its oldest reports.
_NUDGE = 0.001


class ProgressRelay:
    """A listener. It has a task only while there is something to send."""

    def __init__(self, client: ServerSession, call_id: str) -> None:
        self._client = client
        self._call_id = call_id
        self._unsent: deque[CallProgress] = deque(maxlen=_BACKLOG)
        self._sender: asyncio.Task[None] | None = None
        self._done: float | None = None
        self._total: float | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, CallProgress) and event.call_id == self._call_id:
            self._unsent.append(event)
            if self._sender is None or self._sender.done():
                self._sender = asyncio.create_task(self._send())

    async def flush(self) -> None:
        """Wait for the reports, because none may follow the answer."""
        if self._sender is not None:
            await self._sender

    def abandon(self) -> None:
        if self._sender is not None:
            self._sender.cancel()

    async def _send(self) -> None:
        while self._unsent:
            event = self._unsent.popleft()
            done, self._total = _finite(event.done, 0), _finite(event.total, self._total)
            assert done is not None
            if self._done is not None and done <= self._done:  # MCP wants it always to rise.
                done = max(round(self._done + _NUDGE, 9), math.nextafter(self._done, math.inf))
            self._done = done
            message = None if event.message is None else encodable(str(event.message))
            await self._client.report_progress(done, self._total, message)


def _finite(number: float | None, otherwise: float | None) -> float | None:
    try:
        return float(number) if number is not None and math.isfinite(number) else otherwise
    except (TypeError, OverflowError):  # A bad report must not cost the call its answer.
        return otherwise
