"""Relays one call's progress to its client."""

import asyncio
import math
from collections import deque

from mcp.server.session import ServerSession

from toolrt import CallHandle, CallProgress, ToolResult
from toolrt.mcp._server.wire import encodable

_BACKLOG = 100  # A body that reports faster than the client reads loses its oldest reports.
_NUDGE = 0.001


async def reply_with_progress(handle: CallHandle, client: ServerSession) -> ToolResult:
    """Wait for the reply, and for the reports too, because none may follow the answer."""
    relay = _Relay(client)
    stop_watching = handle.watch_progress(relay.report)
    try:
        reply = await handle.reply()
        stop_watching()
        if relay.sender is not None:
            await relay.sender
        return reply
    finally:
        stop_watching()
        if relay.sender is not None:
            relay.sender.cancel()


class _Relay:
    def __init__(self, client: ServerSession) -> None:
        self.sender: asyncio.Task[None] | None = None  # Runs only while something is unsent.
        self._client = client
        self._unsent: deque[CallProgress] = deque(maxlen=_BACKLOG)
        self._done: float | None = None  # As last sent.
        self._total: float | None = None

    def report(self, event: CallProgress) -> None:
        self._unsent.append(event)
        if self.sender is None or self.sender.done():
            self.sender = asyncio.create_task(self._send())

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
