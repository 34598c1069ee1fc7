"""Tells clients that the tools have changed, in the way of each era."""

import asyncio
from collections.abc import Callable

from mcp.server.context import CallNext, HandlerResult
from mcp.server.subscriptions import ServerEvent, ToolsListChanged

from toolrt import Runtime
from toolrt.mcp._server.identity import Context, connection_of, has_handshake


class Changes:
    """The bus behind `subscriptions/listen`, and a middleware for connections with a handshake."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._followed: set[str | None] = set()

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        return self._runtime.watch_tools(lambda: listener(ToolsListChanged()))

    async def publish(self, event: ServerEvent) -> None:
        raise TypeError("Only the runtime announces changes: use set_tools.")

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if ctx.method != "notifications/initialized" or not has_handshake(ctx):
            return await call_next(ctx)
        await call_next(ctx)
        if (connection := connection_of(ctx)) not in self._followed:
            await self._follow(ctx, connection)
        return None

    async def _follow(self, ctx: Context, connection: str | None) -> None:
        """Stay in the notification's task, which the SDK cancels when the connection ends."""
        changed = asyncio.Event()
        stop = self._runtime.watch_tools(changed.set)
        self._followed.add(connection)
        try:
            while await changed.wait():
                changed.clear()
                await ctx.session.send_tool_list_changed()
        finally:
            self._followed.remove(connection)
            stop()
