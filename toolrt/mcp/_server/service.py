"""Answers `tools/list` and `tools/call`.

Each request opens a session of its own. Those with one tenant and id are one conversation, so
policies hold between them, and nothing is kept for a client that has no request in flight.
"""

from contextlib import suppress
from contextvars import ContextVar

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server.context import HandlerResult
from mcp.shared.inbound import decode_header_value

from toolrt import (
    CallHandle,
    ClosedError,
    NotCancellableError,
    Runtime,
    Session,
    Status,
    ToolCall,
    ToolFlag,
    ToolResult,
    _log,
    portable_name,
)
from toolrt.mcp._server import approval, wire
from toolrt.mcp._server.identity import (
    Context,
    Identify,
    has_handshake,
    identity_of,
    new_session_id,
)
from toolrt.mcp._server.life import Life
from toolrt.mcp._server.progress import ProgressRelay

_IDLE_POLICY = (
    "a stateless request is a conversation of its own, so it has no duplicates: "
    "name the session with identify=, or widen duplicate_within"
)
_request: ContextVar[Context | None] = ContextVar("toolrt MCP request", default=None)


def request_context() -> Context | None:
    """In a body, give the SDK's context for the MCP request that made the call, if one did."""
    return _request.get()


class Service:
    def __init__(
        self,
        runtime: Runtime,
        identify: Identify | None,
        max_in_flight: int,
        replies: approval.Replies,
    ) -> None:
        self.life = Life(runtime)
        self._runtime = runtime
        self._identify = identify
        self._max_in_flight = max_in_flight
        self._replies = replies
        self._checked: set[str] = set()

    async def list_tools(self, ctx: Context, params: types.PaginatedRequestParams) -> HandlerResult:
        if params.cursor:
            raise MCPError(types.INVALID_PARAMS, "Invalid cursor: the list has only one page")
        if self.life.stopping.is_set():  # The toolsets may have gone, and the list would be short.
            raise MCPError(types.INTERNAL_ERROR, "The server is shutting down")
        offered = (await self._session(ctx)).tools
        headers = {} if ctx.request is None or has_handshake(ctx) else ctx.request.headers
        if headers.get("mcp-method") == "tools/call":  # The SDK asks, to check a call's headers.
            called = decode_header_value(headers.get("mcp-name"))
            offered = [tool for tool in offered if wire.name_of(tool) == called]
        tools = list(map(wire.declaration, offered))
        return {"resultType": "complete", "tools": tools, "ttlMs": 0, "cacheScope": "private"}

    async def call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> HandlerResult:
        # The JSON-RPC id is no call id: clients reuse it, and a repeat would be a redelivery.
        call_id, approved = self._replies.take(params)
        try:
            result = await self._run(ctx, params, call_id, approved)
            if result.status is Status.NEEDS_APPROVAL and call_id is None and approval.can_ask(ctx):
                if not has_handshake(ctx):
                    return approval.question(params, result.call_id)
                with anyio.CancelScope() as asking, self.life.on_stop(asking.cancel):
                    approved = await approval.ask(ctx, params)
                if approved is not None:
                    result = await self._run(ctx, params, result.call_id, approved)
        except ClosedError:
            text = "The tool did not run, because the server is shutting down."
            return wire.failure(text, Status.OVERLOADED.value)
        if result.status is Status.UNKNOWN_TOOL:
            raise MCPError(types.INVALID_PARAMS, wire.encodable(result.content))
        return wire.answer(result, ctx.protocol_version)

    async def _session(self, ctx: Context, calling: str | None = None) -> Session:
        who = await identity_of(ctx, self._identify)
        session = self._runtime.session(
            who.session or new_session_id(),
            tenant=who.tenant,
            userdata=self._runtime.userdata if who.userdata is None else who.userdata,
            background=False,
            max_in_flight=self._max_in_flight,
        )
        if who.session is None and calling is not None and calling not in self._checked:
            self._warn_of_idle_policy(session, calling)
        return session

    def _warn_of_idle_policy(self, session: Session, name: str) -> None:
        """Say once for each tool that its policy cannot see from one request to the next."""
        for tool in session.tools:
            if tool.name == name:
                self._checked.add(name)
                reach = tool.duplicate_within
                alone = reach == "session" or (reach == "tenant" and session.tenant is None)
                if alone and (tool.on_duplicate != "allow" or tool.remember):
                    _log.warning(_IDLE_POLICY, None, tool=name)

    async def _run(
        self,
        ctx: Context,
        params: types.CallToolRequestParams,
        call_id: str | None,
        approved: bool | None,
    ) -> ToolResult:
        life, session = self.life, await self._session(ctx, params.name)
        await life.open(session)
        outer = _request.set(ctx)
        handle = session.submit(ToolCall(params.name, params.arguments, call_id, approved=approved))
        _request.reset(outer)
        try:
            if ctx.meta is not None and ctx.meta.get("progress_token") is not None:
                reply = await _reply_with_progress(ctx, session, handle)
            else:
                reply = await handle.reply()
        except BaseException:
            life.spawn(_see_out(life, session, handle, _is_cancellable(session, params.name)))
            raise
        if reply.final:
            await life.close(session)
        else:
            life.spawn(_see_out(life, session, handle, cancel=False))
        return reply


async def _reply_with_progress(ctx: Context, session: Session, handle: CallHandle) -> ToolResult:
    relay = ProgressRelay(ctx.session, handle.call_id)
    unsubscribe = session.subscribe(relay)
    try:
        reply = await handle.reply()
        unsubscribe()
        await relay.flush()
        return reply
    finally:
        unsubscribe()
        relay.abandon()


def _is_cancellable(session: Session, name: str) -> bool:
    wanted = portable_name(name)
    return any(
        ToolFlag.CANCELLABLE in t.flags for t in session.tools if portable_name(t.name) == wanted
    )


async def _see_out(life: Life, session: Session, handle: CallHandle, cancel: bool) -> None:
    """End a call whose client has stopped waiting. Its session stays open for its nested calls."""
    try:
        if cancel:
            with suppress(NotCancellableError):  # It has committed.
                await session.cancel(handle.call_id)
        await handle.reply()  # Taken, like the result, so that neither piles up.
        result = await handle.result()
    finally:
        await life.close(session)
    log = _log.info if result.status is Status.CANCELLED else _log.warning
    about = {"tool": result.name, "call_id": result.call_id, "status": result.status.value}
    log("result not delivered", None, **about, session_id=session.id, tenant=session.tenant)
