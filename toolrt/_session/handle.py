"""The host's views of a call in flight."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

from toolrt._call import READY, WAITING, Call
from toolrt._delivery.events import CallProgress, Listener
from toolrt._results.result import ToolResult
from toolrt._run.waiting import queue_behind


class CallHandle:
    """A submitted call. Giving up a wait on it leaves the call alone.

    What `reply` or `result` has returned is not given again by `take_updates`.
    """

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    def __repr__(self) -> str:
        return f"<CallHandle {self._call.name!r} {self._call.id!r}>"

    @property
    def call_id(self) -> str:
        return self._call.id

    async def reply(self) -> ToolResult:
        """Wait for the call's first result, which may be `running`."""
        call = self._call
        mailbox = call.opener.conversation.mailbox
        call.claims += 1
        try:
            await queue_behind(call)
            if call.reply is None:
                await call.next_result(asyncio.get_running_loop())
        except BaseException:
            mailbox.hand_back(call)
            raise
        return mailbox.take_reply(call)

    async def result(self) -> ToolResult:
        """Wait for the call's final result."""
        call = self._call
        mailbox = call.opener.conversation.mailbox
        call.watchers += 1
        try:
            await queue_behind(call)
            final = await call.until_concluded()
            mailbox.take_latest(call)
            return final
        finally:
            call.watchers -= 1
            mailbox.post(call)

    async def __aiter__(self) -> AsyncIterator[ToolResult]:
        """Give the reply, then each latest update up to the final result, as their only reader."""
        call = self._call
        mailbox = call.opener.conversation.mailbox
        call.claims += 1  # While there is a claim, nothing is posted.
        try:
            result = await self.reply()
            yield result
            while not result.final:
                if call.latest is result:
                    await call.next_result(asyncio.get_running_loop())
                assert call.latest is not None
                result = call.latest
                mailbox.take_latest(call)
                yield result
        finally:
            mailbox.hand_back(call)

    def watch_progress(self, listener: Callable[[CallProgress], object]) -> Callable[[], None]:
        """Hear this one call's progress. Gives the way to stop.

        If the listener is async, the close of the session that first made the call waits for it.
        """
        call = self._call
        if call.listeners is None:
            call.listeners = []
        return call.opener.engine.events.subscribe(call.listeners, cast(Listener, listener))

    def put_back(self) -> None:
        """Send a reply that was taken, but that the history has lost, to `take_updates()`."""
        self._call.reply_told = False
        self._call.opener.conversation.mailbox.post(self._call)

    def interrupt(self) -> None:
        """Cancel this one call if it is CANCELLABLE, without waiting for its end."""
        if self._call.cancellable:
            self._call.opener.engine.cancel([self._call])


@dataclass(frozen=True, slots=True)
class CallSnapshot:
    """A call in flight, as it was when `in_flight` was called.

    Attributes:
        arguments: The validated arguments, as `execute` gets them.
        state: `waiting` until the body has begun; `background` once it has replied.
        cancellable: `cancel` would stop it.
        parent: The id of the call in this conversation whose body made it.
    """

    call_id: str
    name: str
    arguments: Any
    state: Literal["waiting", "running", "background", "cancelling"]
    cancellable: bool
    parent: str | None


def snapshot(call: Call) -> CallSnapshot:
    state: Literal["waiting", "running", "background", "cancelling"]
    if call.stop is not None:
        state = "cancelling"
    elif call.reply is not None:
        state = "background"
    else:
        state = "waiting" if call.state in (WAITING, READY) else "running"
    cancellable = call.cancellable or state == "waiting"
    return CallSnapshot(call.id, call.name, call.args, state, cancellable, call.parent_id)
