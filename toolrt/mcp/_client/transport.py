"""Opens the SDK's transport to a server, and notices when it ends."""

import json
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeAlias

import httpx2
import mcp_types as types
from anyio.abc import ObjectReceiveStream
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import MCPServer, Server
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

Target: TypeAlias = (
    str | Sequence[str | os.PathLike[str]] | StdioServerParameters | Server[Any] | MCPServer[Any]
)

_MAX_EVENT_BYTES = 64 << 20  # The SDK's 1 MiB would lose the result of a call that has run.


class Address:
    """Where a server is. `label` names it in logs, without any secret in its URL or arguments."""

    def __init__(
        self, target: Target, headers: Mapping[str, str] | None, auth: httpx2.Auth | None
    ) -> None:
        self.last_status: int | None = None  # The SDK's errors leave it out.
        self._headers, self._auth = headers, auth
        self._target: str | StdioServerParameters | Server[Any] | MCPServer[Any]
        if isinstance(target, str):
            if not target.lower().startswith(("http://", "https://")):
                raise ValueError("Give an http(s) URL, or a command as a list: ['npx', 'server']")
            self._target, self.label = target, httpx2.URL(target).netloc.decode()
            return
        if headers is not None or auth is not None:
            raise ValueError("headers= and auth= are for a server that has a URL.")
        if isinstance(target, Sequence) and target:
            command, *args = (os.fspath(word) for word in target)
            target = StdioServerParameters(command=command, args=args)
        if isinstance(target, StdioServerParameters):
            self._target, self.label = target, target.command
        elif isinstance(target, Server | MCPServer):
            self._target, self.label = target, target.name
        else:
            raise TypeError(f"server must be a URL, a command or an SDK server, not {target!r}")

    def for_client(self, ended: Callable[[], None]) -> Any:
        """Give what the SDK's `Client` connects to. `ended` is called when the server has gone."""
        if isinstance(self._target, str | StdioServerParameters):
            return self._open(self._target, ended)
        return self._target

    async def _note_status(self, response: httpx2.Response) -> None:
        self.last_status = response.status_code

    @asynccontextmanager
    async def _open(
        self, target: str | StdioServerParameters, ended: Callable[[], None]
    ) -> AsyncIterator[tuple[Any, Any]]:
        async with AsyncExitStack() as stack:
            if isinstance(target, str):
                self.last_status = None
                http = httpx2.AsyncClient(
                    headers=self._headers,
                    auth=self._auth,
                    event_hooks={"response": [self._note_status]},
                    timeout=httpx2.Timeout(30, read=300),
                    # Each call holds a connection, and a cancel must not queue behind them.
                    limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                )
                transport = streamable_http_client(
                    target,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=_MAX_EVENT_BYTES,
                    keep_open_on_network_error=True,  # One request's failure is not another's.
                )
            else:
                transport = stdio_client(target)
            read, write = await stack.enter_async_context(transport)
            yield _Watched(read, ended), write


class _Watched(ObjectReceiveStream[Any]):
    """The SDK closes the stream that it reads as soon as that ends, and tells nobody else."""

    def __init__(self, stream: Any, ended: Callable[[], None]) -> None:
        self._stream = stream
        self._ended = ended

    async def receive(self) -> Any:
        item = await self._stream.receive()
        return (_as_failed_answer(item) or item) if isinstance(item, ValidationError) else item

    async def aclose(self) -> None:
        self._ended()
        await self._stream.aclose()


def _as_failed_answer(error: ValidationError) -> SessionMessage | None:
    """Fail the request that an unreadable line answers. The SDK would leave it waiting for ever."""
    for fault in error.errors():
        sent = fault["input"]
        if fault["type"] == "json_invalid":  # Perhaps only nested too deeply for pydantic.
            with suppress(ValueError, RecursionError):
                sent = json.loads(sent)
        match sent:
            case {"jsonrpc": _, "id": request_id} if (
                type(request_id) is int and "method" not in sent
            ):
                data = types.ErrorData(code=types.CONNECTION_CLOSED, message="Unreadable answer")
                return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=request_id, error=data))
    return None
