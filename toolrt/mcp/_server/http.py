"""Streamable HTTP: an ASGI app, and a way to serve it."""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import anyio
import uvicorn
from mcp.server import Server
from starlette.responses import PlainTextResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from toolrt.mcp._server.access import Access, is_loopback
from toolrt.mcp._server.life import Life
from toolrt.mcp._server.unanswered import Unanswered

_NOT_RUNNING = "The MCP server is not running. A host that mounts it must enter its lifespan."
_NOT_LOCAL = "This MCP server has no authentication, so it answers only on a loopback address."


class App:
    """An ASGI app, from `Server.asgi`. A host that mounts it must also enter its `lifespan`."""

    def __init__(
        self,
        sdk: Server[Any],
        running: Callable[[], AbstractAsyncContextManager[Life]],
        access: Access,
        path: str,
        own_hosts: Sequence[str] = (),
    ) -> None:
        if not path.startswith("/"):
            raise ValueError(f"path must start with a slash, not {path!r}")
        self._sdk = sdk
        self._running = running
        self._access = access
        self._path = path
        self._options = access.sdk_options(own_hosts)
        self._inner: ASGIApp | None = None
        self._posts = Unanswered()

    @asynccontextmanager
    async def lifespan(self, host: object = None) -> AsyncIterator[None]:
        """Start, and drain on leaving. It fits the `lifespan=` of Starlette and FastAPI."""
        self._posts = Unanswered()
        inner = self._sdk.streamable_http_app(streamable_http_path=self._path, **self._options)
        async with self._running() as life, self._sdk.session_manager.run():
            self._inner = inner
            try:
                yield
            finally:
                with anyio.CancelScope(shield=True):  # Before the SDK ends its connections.
                    await life.drain()
                    await self._posts.wait()
                self._inner = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await Router(lifespan=self.lifespan).lifespan(scope, receive, send)
        app = self._inner or PlainTextResponse(_NOT_RUNNING, 503)
        # The host chose the address, and any client but a browser can send a local Host header.
        if self._access.is_open and is_loopback((scope.get("server") or [""])[0]) is False:
            app = PlainTextResponse(_NOT_LOCAL, 403)
        if scope.get("method") == "POST":
            self._posts.add(id(scope))
        try:
            await app(scope, receive, send)
        finally:
            self._posts.discard(id(scope))


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        return nullcontext()  # On a signal it would cut off the answers that a drain waits for.


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server(
        ("127.0.0.1" if host == "localhost" else host, port), family=family, backlog=2048
    )
    # asyncio sets this only on sockets of its own making; without it, answers wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve(app: App, listener: socket.socket, ready: Callable[[], object], life: Life) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
    web = _Uvicorn(config)
    async with anyio.create_task_group() as group:
        async with app.lifespan():
            group.start_soon(web.serve, [listener])
            ready()
            await life.stopping.wait()
        web.should_exit = True
