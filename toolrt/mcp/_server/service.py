"""Answers `tools/list` and `tools/call`.

Each request opens a session of its own. Those with one tenant and id are one conversation, so
policies hold between them, and nothing is kept for a client that has no request in flight.
"""

from collections.abc import Collection
from contextvars import ContextVar

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server.context import HandlerResult
from mcp.shared.inbound import decode_header_value

from toolrt import (
    CallHandle,
    ClosedError,
    Runtime,
    Session,
    Status,
    ToolCall,
    ToolResult,
    _log,
    portable_name,
)
from toolrt.mcp._server import approval, wire
from toolrt.mcp._server.identity import (
    SESSION_HEADER,
    Context,
    Identify,
    Identity,
    has_handshake,
    identity_of,
    needs_session,
    new_session_id,
)
from toolrt.mcp._server.life import Life
from toolrt.mcp._server.progress import reply_with_progress

_NO_SESSION = (
    "{name} did not run. It has to recognise repeated calls, and this request does not say which "
    "conversation it is part of. The client must connect with a handshake (MCP 2025-11-25), or "
    f"send a {SESSION_HEADER} header with a random id for each conversation."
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
        self.life = Life(runtime)  # The server gives it a new one for each run.
        self._runtime = runtime
        self._identify = identify
        self._max_in_flight = max_in_flight
        self._replies = replies

    async def needs_handshake(self, ctx: Context) -> bool:
        """Whether this client has no session, and is offered a tool that needs one."""
        return bool(self._withheld(await identity_of(ctx, self._identify)))

    async def list_tools(self, ctx: Context, params: types.PaginatedRequestParams) -> HandlerResult:
        if params.cursor:
            raise MCPError(types.INVALID_PARAMS, "Invalid cursor: the list has only one page")
        if self.life.stopping.is_set():  # The toolsets may have gone, and the list would be short.
            raise MCPError(types.INTERNAL_ERROR, "The server is shutting down")
        offered = self._session(await identity_of(ctx, self._identify)).tools
        headers = {} if ctx.request is None or has_handshake(ctx) else ctx.request.headers
        if headers.get("mcp-method") == "tools/call":  # The SDK asks, to check a call's headers.
            called = decode_header_value(headers.get("mcp-name"))
            offered = [tool for tool in offered if wire.name_of(tool) == called]
        tools = [wire.declaration(tool, ctx.protocol_version) for tool in offered]
        return {"resultType": "complete", "tools": tools, "ttlMs": 0, "cacheScope": "private"}

    async def call_tool(self, ctx: Context, params: types.CallToolRequestParams) -> HandlerResult:
        who = await identity_of(ctx, self._identify)
        if (withheld := self._withheld(who)) and portable_name(params.name) in withheld:
            return wire.failure(_NO_SESSION.format(name=params.name), Status.REJECTED.value)
        # The JSON-RPC id is no call id: clients reuse it, and a repeat would be a redelivery.
        call_id, approved = self._replies.take(params, who.tenant)
        try:
            result = await self._run(ctx, self._session(who, withheld), params, call_id, approved)
            if result.status is Status.NEEDS_APPROVAL and call_id is None and approval.can_ask(ctx):
                if not has_handshake(ctx):
                    return approval.question(params, result.call_id, who.tenant)
                with anyio.CancelScope() as asking, self.life.on_stop(asking.cancel):
                    approved = await approval.ask(ctx, params)
                if approved is not None:
                    session = self._session(who, withheld)
                    result = await self._run(ctx, session, params, result.call_id, approved)
        except ClosedError:
            text = "The tool did not run, because the server is shutting down."
            return wire.failure(text, Status.OVERLOADED.value)
        if result.status is Status.UNKNOWN_TOOL:
            raise MCPError(types.INVALID_PARAMS, wire.encodable(result.content))
        return wire.answer(result, ctx.protocol_version)

    def _session(self, who: Identity, withheld: Collection[str] = ()) -> Session:
        session = self._runtime.session(
            who.session or new_session_id(),
            tenant=who.tenant,
            userdata=self._runtime.userdata if who.userdata is None else who.userdata,
            background=False,
            max_in_flight=self._max_in_flight,
        )
        if withheld:  # Or a body could reach them with a nested call.
            session.set_tools([t for t in session.tools if portable_name(t.name) not in withheld])
        return session

    def _withheld(self, who: Identity) -> set[str]:
        """The portable names of the tools that must not run, as their policies would not hold."""
        offered = self._session(who).tools if who.session is None else ()
        return {portable_name(tool.name) for tool in offered if needs_session(tool, who.tenant)}

    async def _run(
        self,
        ctx: Context,
        session: Session,
        params: types.CallToolRequestParams,
        call_id: str | None,
        approved: bool | None,
    ) -> ToolResult:
        life = self.life
        await life.open(session)
        outer = _request.set(ctx)
        handle = session.submit(ToolCall(params.name, params.arguments, call_id, approved=approved))
        _request.reset(outer)
        try:
            if ctx.meta is not None and ctx.meta.get("progress_token") is not None:
                reply = await reply_with_progress(handle, ctx.session)
            else:
                reply = await handle.reply()
        except BaseException:
            handle.interrupt()
            life.spawn(_see_out(life, session, handle))
            raise
        if reply.final:
            await life.close(session)
        else:
            life.spawn(_see_out(life, session, handle))
        return reply


async def _see_out(life: Life, session: Session, handle: CallHandle) -> None:
    """End a call whose client has stopped waiting. Its session stays open for its nested calls."""
    try:
        await handle.reply()  # Taken, like the result, so that neither piles up.
        result = await handle.result()
    finally:
        await life.close(session)
    log = _log.info if result.status is Status.CANCELLED else _log.warning
    about = {"tool": result.name, "call_id": result.call_id, "status": result.status.value}
    log("result not delivered", None, **about, session_id=session.id, tenant=session.tenant)
