"""Wraps sessions, to record what a host or a body asks for and what it gets."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from toolrt import (
    CallFinished,
    CallHandle,
    CallStarted,
    ClosedError,
    Event,
    NotCancellableError,
    RunContext,
    Session,
    ToolCall,
    ToolResult,
    portable_name,
)
from toolrt.testing._records import (
    NEVER,
    CallRecord,
    Delivery,
    Log,
    Opening,
    Receipt,
    Request,
    Sent,
)
from toolrt.testing._scenario import AnyTool
from toolrt.testing._watch_bodies import note_arguments, running

_sending: ContextVar[tuple[list[Delivery], WatchedSession]] = ContextVar("sending")


class WatchedSession:
    """Passes for the `Session` that it wraps."""

    def __init__(self, session: Session[Any], opening: Opening, log: Log) -> None:
        self.opening = opening
        self._session = session
        self._log = log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    async def call(
        self, name: str | ToolCall, arguments: Any = None, *, call_id: str | None = None
    ) -> ToolResult:
        request = name if isinstance(name, ToolCall) else ToolCall(name, arguments, call_id)
        with self._deliver([request], "call") as (delivery,):
            return self._answer(delivery, await self._session.call(request))

    async def call_all(self, calls: Iterable[ToolCall]) -> list[ToolResult]:
        requests = list(calls)
        with self._deliver(requests, "call_all") as deliveries:
            replies = await self._session.call_all(requests)
            return [self._answer(*pair) for pair in zip(deliveries, replies, strict=True)]

    def submit(
        self,
        name: str | ToolCall,
        arguments: Any = None,
        *,
        call_id: str | None = None,
        **more: Any,
    ) -> WatchedHandle:
        request = name if isinstance(name, ToolCall) else ToolCall(name, arguments, call_id)
        with self._deliver([request], "submit"):
            return WatchedHandle(self._session.submit(request, **more), self)

    async def cancel(self, call_id: str) -> bool:
        request = ask(self._log, "cancel", self.opening, call_id)
        try:
            request.outcome = stopped = await self._session.cancel(call_id)
        except NotCancellableError as error:
            request.outcome, request.done = error, self._log.now()
            raise
        request.done = self._log.now()
        return stopped

    def interrupt(self, background: bool = False) -> None:
        ask(self._log, "interrupt", self.opening, background)
        self._session.interrupt(background)

    async def aclose(self, timeout: float | None = None) -> None:
        request = ask(self._log, "close", self.opening, timeout)
        self.opening.closing = min(self.opening.closing, request.at)
        await self._session.aclose(timeout)
        request.done = self._log.now()

    def take_updates(self, *args: Any, **kwargs: Any) -> list[ToolResult]:
        request = ask(self._log, "take", self.opening, args or kwargs)
        updates = [self.receive(r, "updates") for r in self._session.take_updates(*args, **kwargs)]
        request.done = self._log.now()
        return updates

    async def updates(self) -> AsyncIterator[list[ToolResult]]:
        async for batch in self._session.updates():
            yield [self.receive(result, "updates") for result in batch]

    def receive(self, result: ToolResult, via: str) -> ToolResult:
        self._log.receipts.append(Receipt(result, self.opening, self._log.now(), via))
        return result

    def _answer(self, delivery: Delivery, reply: ToolResult) -> ToolResult:
        delivery.answer, delivery.answered = reply, self._log.now()
        return self.receive(reply, delivery.via)

    @contextmanager
    def _deliver(self, requests: list[ToolCall], via: str) -> Iterator[list[Delivery]]:
        log, now = self._log, self._log.now()
        deliveries = [Delivery(r, Sent(r.arguments), self.opening, now, via) for r in requests]
        log.deliveries += deliveries
        is_open, caller = self.opening.closing is NEVER, _caller()
        if caller is not None:
            caller.calling += 1
        outer = _sending.get(None)  # A listener may send a call in the middle of a turn.
        _sending.set((deliveries.copy(), self))
        try:
            yield deliveries
        except asyncio.CancelledError:
            gave_up = log.now()
            for delivery in deliveries:
                delivery.gave_up = gave_up
            raise
        except ClosedError:
            log.deliveries = [each for each in log.deliveries if each.at != now]
            if is_open:
                log.faults.append((1, "An open session refused a call as closed."))
            raise
        finally:
            if caller is not None:
                caller.calling -= 1
            if outer is not None:
                _sending.set(outer)
        if not is_open and caller is None:  # A body may need calls in order to finish.
            log.faults.append((7, "A closing session took a call."))


class WatchedHandle:
    def __init__(self, handle: CallHandle, session: WatchedSession) -> None:
        self.call_id = handle.call_id
        self._handle = handle
        self._session = session

    async def reply(self) -> ToolResult:
        return await self._receive(self._handle.reply(), "reply")

    async def result(self) -> ToolResult:
        return await self._receive(self._handle.result(), "result")

    async def _receive(self, result: Awaitable[ToolResult], via: str) -> ToolResult:
        return self._session.receive(await result, via)


def ask(log: Log, kind: str, opening: Opening, detail: Any) -> Request:
    log.requests.append(
        request := Request(kind, opening.worker, opening, log.now(), detail, _caller())
    )
    return request


class Arrivals:
    """The instrument that ties each new call to its delivery, and the listener beside it."""

    def __init__(self, log: Log, tools: Iterable[AnyTool], on_finish: Callable[[], object]) -> None:
        self._log = log
        self._tools = {tool.name: tool for tool in tools}
        self._on_finish = on_finish
        self._going: dict[CallRecord, WatchedSession] = {}

    def __call__(
        self, ctx: RunContext[Any], tool: AnyTool | None, text: str | None
    ) -> Callable[[ToolResult], None]:
        log = self._log
        if not (sending := _sending.get(None)) or not sending[0]:
            log.faults.append((9, f"Nobody asked for {ctx.call_id!r} ({ctx.name!r})."))
            return lambda result: None
        unmatched, session = sending
        delivery = unmatched[0]
        if len(unmatched) > 1:
            fitting = [each for each in unmatched if _fits(each, ctx, text)]
            # Of two alike, the runtime has passed over a redelivery, but not a cut-off call.
            delivery = fitting[0] if len(fitting) == 1 else min(fitting, key=self._is_redelivery)
        del unmatched[: unmatched.index(delivery) + 1]
        own = tool and self._tools.get(tool.name, tool)
        opening = session.opening
        record = CallRecord(ctx.call_id, ctx.name, own, delivery, opening, log.now(), _caller())
        delivery.call = record
        log.calls.append(record)
        running.set((record, session))
        self._going[record] = session

        def finish(result: ToolResult) -> None:
            record.finals.append(result)
            record.finished = min(record.finished, log.now())
            self._going.pop(record, None)
            self._on_finish()
            if log.on_await is not None:
                log.on_await()

        return finish

    def hear(self, event: Event) -> None:
        if isinstance(event, CallFinished):
            self._log.announced.append(event.result)
        elif isinstance(event, CallStarted) and (record := self._starting(event)) is not None:
            record.started = self._log.now()
            note_arguments(record, event.arguments)

    def _starting(self, event: CallStarted) -> CallRecord | None:
        fitting = [
            call
            for call in self._going
            if call.id == event.call_id
            and call.started is NEVER
            and call.opening.conversation[:2] == (event.tenant, event.session_id)
        ]
        if len(fitting) > 1:  # Only their arguments tell apart the calls under one id.
            fitting = [call for call in fitting if self._has(call, event.arguments)] or fitting
        return fitting[0] if fitting else None

    def _has(self, call: CallRecord, arguments: Any) -> bool:
        going = [c for c in self._going if c.opening.conversation == call.opening.conversation]
        shown = zip(going, self._going[call].in_flight(), strict=False)
        return any(other is call and view.arguments is arguments for other, view in shown)

    def _is_redelivery(self, delivery: Delivery) -> bool:
        repeats = any(redelivers(delivery, call) for call in self._going)
        return repeats and not delivery.request.incomplete


def redelivers(delivery: Delivery, call: CallRecord) -> bool | None:
    """Whether the two have one conversation, id, name and arguments. None if one could argue."""
    return (
        delivery.request.call_id == call.id
        and delivery.opening.conversation == call.opening.conversation
        and portable_name(delivery.request.name) == portable_name(call.name)
        and delivery.sent.same(call.delivery.sent)
    )


def _fits(delivery: Delivery, ctx: RunContext[Any], text: str | None) -> bool:
    return (
        (delivery.request.call_id or ctx.call_id) == ctx.call_id
        and portable_name(delivery.request.name) == portable_name(ctx.name)
        and (text is None or delivery.sent.same(Sent(text)) is not False)
    )


def _caller() -> CallRecord | None:
    current = running.get()
    return current[0] if current and current[0].ended is NEVER else None
