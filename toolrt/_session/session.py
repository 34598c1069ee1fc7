"""One conversation's way in to the runtime. A call starts here."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, Self, TypeAlias

from typing_extensions import TypeVar

from toolrt._admission.admit import admit
from toolrt._admission.approval import would_need_approval
from toolrt._call import Call
from toolrt._catalog.catalog import Ready
from toolrt._catalog.toolset import Toolset
from toolrt._define.options import ToolFlag
from toolrt._define.tool import Tool
from toolrt._delivery.events import Listener
from toolrt._request import Arguments, ToolCall
from toolrt._results.result import ToolResult
from toolrt._run.waiting import queue_behind, tick
from toolrt._schedule.turn import Turn
from toolrt._session.cancelling import cancel_by_id, give_up
from toolrt._session.closing import await_close, begin_close, check_timeout
from toolrt._session.handle import CallHandle, CallSnapshot, snapshot
from toolrt._session.opener import Opener

UserData = TypeVar("UserData", default=Any)
Tools: TypeAlias = (
    Iterable[Tool[Any, UserData, Any] | Toolset] | Mapping[str, Tool[Any, UserData, Any]] | Toolset
)

# A refusal or an eager body needs no suspension, so a loop of them would starve other tasks.
_MAX_UNSUSPENDED = 16


class Session(Generic[UserData]):
    """One conversation. Get it from `Runtime.session`, and use it on the runtime's event loop."""

    def __init__(self, opener: Opener) -> None:
        opener.session = self
        self._opener = opener
        self._engine = opener.engine
        self._unsuspended = 0

    @property
    def id(self) -> str | None:
        return self._opener.conversation.key[1]

    @property
    def tenant(self) -> str | None:
        return self._opener.conversation.key[0]

    @property
    def userdata(self) -> UserData:
        return self._opener.userdata  # type: ignore[no-any-return]

    async def call(
        self, name: str | ToolCall, arguments: Arguments = None, *, call_id: str | None = None
    ) -> ToolResult:
        """Run one call and give its reply. Nothing that the model or the body does raises here.

        If the awaiting task is cancelled, a CANCELLABLE call is cancelled and any other finishes;
        either way the reply goes to `take_updates()`.
        """
        call = admit(self._opener, name, arguments, call_id, turn=None, may_be_eager=True)
        try:
            if self._engine.scheduler.orders:
                self._engine.carry_out()
            if call.reply is None:
                await queue_behind(call)
                if call.reply is None:
                    await call.next_result(self._engine.runner.loop)
            elif self._unsuspended < _MAX_UNSUSPENDED:
                self._unsuspended += 1
            else:
                self._unsuspended = 0
                await tick()
        except BaseException:
            give_up(self._opener, [call])
            raise
        return self._opener.conversation.mailbox.take_reply(call)

    async def call_all(self, calls: Iterable[ToolCall]) -> list[ToolResult]:
        """Run one model turn, and give the replies in its order.

        Every call is admitted before any body starts. Being cancelled works as for `call`.
        """
        opener = self._opener
        requests = list(calls)
        for request in requests:
            if not isinstance(request, ToolCall):
                raise TypeError(f"call_all takes ToolCall objects, not {type(request).__name__}")
        opener.check_accepting()
        turn = Turn() if opener.catalog.has_sequential else None
        admitted: list[Call] = []
        try:
            for request in requests:
                admitted.append(admit(opener, request, None, None, turn, may_be_eager=False))
            self._engine.carry_out()
            pending = [call for call in admitted if call.reply is None]
            # The last tends to end last, so waiting for it first saves wake-ups.
            await (queue_behind(pending[-1]) if pending else tick())
            for call in reversed(pending):
                if call.reply is None:
                    await call.next_result(self._engine.runner.loop)
        except BaseException:
            give_up(opener, admitted)
            raise
        return list(map(opener.conversation.mailbox.take_reply, admitted))

    def submit(
        self,
        name: str | ToolCall,
        arguments: Arguments = None,
        *,
        call_id: str | None = None,
        turn: Turn | None = None,
    ) -> CallHandle:
        """Admit a call, and give its handle before its body starts.

        Calls submitted with one `Turn()` keep to `sequential` and are each other's duplicates,
        as if they were one `call_all`, even if one ends before the next arrives.
        """
        call = admit(self._opener, name, arguments, call_id, turn, may_be_eager=False)
        self._opener.conversation.mailbox.hand_back(call)
        self._engine.carry_out()
        return CallHandle(call)

    def needs_approval(self, name: str, arguments: Arguments = None) -> bool:
        """Whether such a call would end as `needs_approval`. It runs and emits nothing."""
        return would_need_approval(self._opener, name, arguments)

    async def cancel(self, call_id: str) -> bool:
        """Stop every call in flight under this id, and wait for them to end.

        Gives True if that stopped one, and False if none was in flight or they finished by
        themselves. It does not wait for the body that called it.

        Raises:
            NotCancellableError: One has started and is not CANCELLABLE, or has committed. Any
                others under the id are still stopped.
            CancelUnknownError: With a coordinator, no worker acknowledged the cancel.
        """
        return await cancel_by_id(self._opener, call_id)

    def interrupt(self, background: bool = False) -> None:
        """The user barged in: cancel the CANCELLABLE calls, the background ones only if asked."""
        calls = self._opener.conversation.calls
        if calls and not self._engine.runner.on_loop():
            raise RuntimeError("Interrupt on the runtime's event loop: use call_soon_threadsafe.")
        self._engine.cancel(
            c for c in calls if c.cancellable and (background or not c.in_background())
        )

    def in_flight(self, name: str | None = None) -> list[CallSnapshot]:
        """List the conversation's calls in flight, or one tool's, oldest first."""
        if name is not None and (tool := self._opener.catalog.by_name.get(name)) is not None:
            name = tool.name
        calls = list(self._opener.conversation.calls)
        return [snapshot(call) for call in calls if name is None or call.name == name]

    def take_updates(self, where: Callable[[ToolResult], bool] | None = None) -> list[ToolResult]:
        """Take the results that nobody has received, oldest first. Works after closing too.

        Results that fail `where` are left for later.
        """
        return self._opener.conversation.mailbox.take_all(where)

    def put_back(self, updates: Iterable[ToolResult]) -> None:
        """Return what `take_updates()` gave, but the history has lost. It goes first, in order."""
        results = list(updates)
        if not all(isinstance(result, ToolResult) for result in results):
            raise TypeError("put_back takes a list of ToolResult objects.")
        self._opener.conversation.mailbox.put_back(results)

    async def updates(self) -> AsyncIterator[list[ToolResult]]:
        """Give each batch of `take_updates()` as it comes, until the session has closed."""
        while True:
            if batch := self.take_updates():
                yield batch
                await tick()  # Or a reader that puts each batch back would stop the loop.
            elif self._opener in self._engine.openers:
                await self._opener.conversation.mailbox.wait()
            else:
                return

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Hear the events of this session's own calls, in order. Gives the way to unsubscribe.

        The listener may be async, and then a close waits for it. One that raises is logged.
        """
        return self._engine.events.subscribe(self._opener.listeners, listener)

    @property
    def tools(self) -> list[Tool[Any, UserData, Any]]:
        """The tools that this session offers now."""
        return list(filter(self._opener.offers, self._opener.catalog.tools))

    def tools_without(self, flag: ToolFlag) -> list[Tool[Any, UserData, Any]]:
        """The tools on offer that lack a flag, such as `IGNORE_ON_ENTER`."""
        return [tool for tool in self.tools if not tool.flags & flag]

    def set_tools(self, tools: Tools[UserData]) -> Awaitable[None]:
        """Change the tools at once. Calls in flight finish under their old definition.

        A new toolset's tools appear when it is set up; await the return value to wait for that.
        """
        if self._opener.owns_catalog:
            self._opener.catalog.replace(tools)
        else:
            self._opener.use_own_tools(tools)
        return Ready(self._opener.catalog)

    def watch_tools(self, watcher: Callable[[], object]) -> Callable[[], None]:
        """Call a plain function whenever the tools may have changed. Gives the way to stop."""
        return self._opener.watch_tools(watcher)

    async def start(self) -> None:
        """Open the session, and set up its own toolsets. `async with` does this."""
        opener = self._opener
        opener.open()
        if opener.owns_catalog:
            try:
                await opener.catalog.ready()
                opener.check_accepting()
            except BaseException:
                await self.aclose()
                raise

    async def aclose(self, timeout: float | None = None) -> None:
        """Refuse new calls, cancel the CANCELLABLE ones, and wait for the rest.

        Past `timeout` the rest are cancelled too, with an unknown outcome, and after
        `cancel_grace` they are abandoned. If the caller is cancelled, it still waits.
        """
        check_timeout(timeout)
        begin_close([self._opener], timeout)
        if (drain := self._opener.drain) is not None:
            await await_close(self._engine, drain.done, self._opener.calls)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
