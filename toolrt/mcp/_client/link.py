"""One connection to a server, held by a task of its own so that its failure cancels no call."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import Any

import anyio
import mcp_types as types
from mcp import Client
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from toolrt import _log
from toolrt.mcp._client.transport import Address

_MAX_PAGES = 1000
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class Link:
    """Connecting, then in use, then retired: it takes no new call, and closes after its last."""

    def __init__(
        self,
        address: Address,
        options: Mapping[str, Any],
        timeout: float,
        listed: Callable[[list[types.Tool]], None],
        context: Context,
    ) -> None:
        self.retired = False
        self._address = address
        self._options = options
        self._timeout = timeout
        self._listed = listed
        self._client: Client | None = None
        self._failure = f"no answer within {timeout:g} seconds"
        self._settled = asyncio.Event()  # It has connected, or never will.
        self._stale = asyncio.Event()  # The tools may have changed.
        # Its calls, and its connecting, which has to reach its own error. A retired link waits.
        self._users = 1
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._hold(), name="toolrt MCP link", context=context)

    async def connected(self) -> Client:
        """Wait for the connection. Raises `ConnectionError` if it could not be made."""
        await self._settled.wait()
        if self._client is None:
            label = self._address.label
            raise ConnectionError(f"Cannot connect to the MCP server {label}: {self._failure}")
        return self._client

    async def call_tool(
        self, name: str, arguments: dict[str, Any], progress: ProgressFnT, meta: Any
    ) -> types.CallToolResult:
        self._users += 1
        try:
            client = await self.connected()
            return await client.call_tool(name, arguments, progress_callback=progress, meta=meta)
        except (ConnectionClosedError, SessionNotFoundError):
            self.retired = True
            raise
        finally:
            self._release()

    def retire(self) -> None:
        self.retired = True
        if not self._users:
            self.close()

    def close(self) -> None:
        self.retired = True
        self._scope.cancel()

    def _release(self) -> None:
        self._users -= 1
        if self.retired:
            self.retire()

    async def _hold(self) -> None:
        options = {"cache": None, "validate_tool_results": False, **self._options}
        options["message_handler"] = self._hear
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + self._timeout
                async with Client(self._address.for_client(self.retire), **options) as client:
                    self._listed(await _list_tools(client))
                    self._scope.deadline = math.inf
                    self._client = client
                    self._settled.set()
                    self._release()
                    await self._follow(client)
        except Exception as error:
            self._failure = _describe(error)
            if (status := self._address.last_status or 0) >= 300:
                self._failure += f" (HTTP {status})"
            if self._client is not None:
                self._note(_log.warning, "MCP connection failed", error)
        finally:
            self.retired = True
            self._settled.set()

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()
        if (theirs := self._options.get("message_handler")) is not None:
            await theirs(message)

    async def _follow(self, client: Client) -> None:
        async with anyio.create_task_group() as group:
            tools = client.server_capabilities.tools
            if client.protocol_version in MODERN_PROTOCOL_VERSIONS and tools and tools.list_changed:
                group.start_soon(self._listen, client)
            pause = _FIRST_PAUSE
            while await self._stale.wait():
                self._stale.clear()
                try:
                    with anyio.fail_after(self._timeout):
                        tools_now = await _list_tools(client)
                except Exception as error:
                    self._note(_log.warning, "MCP tools could not be listed", error)
                    self._stale.set()
                    pause = await _back_off(pause)
                    continue
                pause = _FIRST_PAUSE
                if not self.retired:  # Else its successor knows better.
                    self._listed(tools_now)

    async def _listen(self, client: Client) -> None:
        """Keep a subscription open: without a handshake, changes are told only to those."""
        pause = _FIRST_PAUSE
        while not self.retired:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._stale.set()  # A change may have come before the subscription.
                    async for _ in changes:
                        pause = _FIRST_PAUSE
                        self._stale.set()
            except Exception as error:
                self._note(_log.info, "MCP subscription lost", error)
            pause = await _back_off(pause)

    def _note(self, log: Callable[..., None], event: str, error: Exception) -> None:
        log(event, None, server=self._address.label, reason=_describe(error))


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools has more than {_MAX_PAGES} pages")


async def _back_off(pause: float) -> float:
    await anyio.sleep(pause)
    return min(2 * pause, _LONGEST_PAUSE)


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return _log.printable(str(error)) or type(error).__name__
