"""Typed events, and their delivery to each listener in order."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from toolrt import _log
from toolrt._call import NEW, RUNNING, Call
from toolrt._results.result import ToolResult
from toolrt._run.outcomes import about, naming

if TYPE_CHECKING:
    from toolrt._run.runner import Runner
    from toolrt._session.opener import Opener

# A listener this far behind hears only each call's newest progress.
MAX_PROGRESS_BACKLOG = 10_000
# For one this far behind, new calls are `overloaded` until it catches up.
MAX_BACKLOG = 100_000


@dataclass(slots=True)
class _CallEvent:
    call_id: str
    name: str
    session_id: str | None
    tenant: str | None


@dataclass(slots=True)
class CallStarted(_CallEvent):
    """The body is about to begin, with these validated arguments."""

    arguments: Any


@dataclass(slots=True)
class CallProgress(_CallEvent):
    """The body called `progress` or `update`."""

    message: str | None
    done: float | None
    total: float | None


@dataclass(slots=True)
class CallFinished(_CallEvent):
    """The call has its final result. Every call gives one, refused calls too."""

    result: ToolResult


Event: TypeAlias = CallStarted | CallProgress | CallFinished
Listener: TypeAlias = Callable[[Event], object]


@dataclass(slots=True)
class _Queued:
    event: Event
    call: Call  # Its session stays busy until the listener is done with the event.


class Subscription:
    __slots__ = ("backlog", "context", "listener", "progress", "serving")

    def __init__(self, listener: Listener, context: Context) -> None:
        self.listener = listener
        self.context = context  # The subscriber's, not that of whoever happens to cause an event.
        self.backlog: deque[_Queued] = deque()
        self.progress: dict[Call, _Queued] = {}  # Queued progress that newer may overwrite.
        self.serving = False  # The listener is handling the first of the backlog.


class Events:
    """A listener is called on the spot; a task is spawned only while an async one is behind."""

    def __init__(self, runner: Runner) -> None:
        self.listeners: list[Subscription] = []  # Those that hear every session.
        self.swamped: set[Subscription] = set()
        self._runner = runner
        self._stop_logging: Callable[[], None] = lambda: None

    def follow_log_level(self, payloads: bool) -> None:
        """Write the debug log if it is on now. It is a listener, so it costs nothing when off."""
        self._stop_logging()
        if _log.wants_debug():
            self._stop_logging = self.subscribe(self.listeners, partial(_log_event, payloads))

    def started(self, call: Call) -> None:
        self._emit(call, CallStarted(*_header(call), call.args))

    def progress(
        self, call: Call, message: str | None, done: float | None, total: float | None
    ) -> None:
        if call.state is RUNNING and not call.concluded:
            self._emit(call, CallProgress(*_header(call), message, done, total), call.listeners)

    def finished(self, call: Call, result: ToolResult) -> None:
        self._emit(call, CallFinished(*_header(call), result))

    def is_behind(self, opener: Opener) -> bool:
        """Whether a listener to this session is too far behind for it to take new calls."""
        return not self.swamped.isdisjoint(self.listeners + opener.listeners)

    def subscribe(self, listeners: list[Subscription], listener: Listener) -> Callable[[], None]:
        if not callable(listener):
            raise TypeError(f"A listener must be a function of one event, not {listener!r}")
        subscription = Subscription(listener, copy_context())
        subscription.context.run(self._runner.current.set, None)  # Its calls are never nested.
        listeners.append(subscription)

        def unsubscribe() -> None:
            if subscription in listeners:
                listeners.remove(subscription)

        return unsubscribe

    def _emit(self, call: Call, event: Event, own: list[Subscription] | None = None) -> None:
        audience = self.listeners + call.opener.listeners
        if own:
            audience += own
        # Queued for all before any is called, as a listener may itself cause the next event.
        for subscription in audience:
            queued = _Queued(event, call)
            if len(subscription.backlog) < MAX_PROGRESS_BACKLOG or self._fits(subscription, queued):
                subscription.backlog.append(queued)
                call.opener.busy += 1
        for subscription in audience:
            if not subscription.serving and (pending := self._deliver(subscription)):
                pump = partial(self._pump, subscription, pending)
                self._runner.serve("toolrt listener", pump, subscription.context)

    def _fits(self, subscription: Subscription, queued: _Queued) -> bool:
        """Whether an event is to join a backlog that is long already."""
        if isinstance(queued.event, CallProgress):
            older = subscription.progress.setdefault(queued.call, queued)
            older.event = queued.event
            return older is queued
        if len(subscription.backlog) >= MAX_BACKLOG:
            self.swamped.add(subscription)
            if queued.call.state is NEW:  # Refusals are not bounded by `max_in_flight`.
                _log.error("event dropped, as a listener is too far behind", **about(queued.call))
                return False
        return True

    def _deliver(self, subscription: Subscription) -> Awaitable[object] | None:
        """Work through the backlog, until the listener gives something to await."""
        subscription.serving = True
        while subscription.backlog:
            queued = subscription.backlog[0]
            if subscription.progress and subscription.progress.get(queued.call) is queued:
                del subscription.progress[queued.call]
            try:
                outcome = subscription.context.run(subscription.listener, queued.event)
                if outcome is not None and inspect.isawaitable(outcome):
                    return outcome
            except BaseException as error:
                _log.error("listener failed", error)
            self._done(subscription)
        subscription.serving = False
        return None

    async def _pump(self, subscription: Subscription, pending: Awaitable[object] | None) -> None:
        while pending is not None:
            try:
                with self._runner.hook():
                    await pending
            except BaseException as error:
                if self._runner.abandoned:
                    _log.error("listener abandoned", unheard=len(subscription.backlog))
                    subscription.progress.clear()
                    while len(subscription.backlog) > 1:
                        self._done(subscription)
                else:
                    _log.error("listener failed", error)
            self._done(subscription)
            pending = self._deliver(subscription)

    def _done(self, subscription: Subscription) -> None:
        queued = subscription.backlog.popleft()
        if self.swamped and len(subscription.backlog) < MAX_BACKLOG:
            self.swamped.discard(subscription)
        queued.call.opener.release()


def _log_event(payloads: bool, event: Event) -> None:
    fields = naming(event.name, event.call_id, event.tenant, event.session_id)
    if isinstance(event, CallStarted):
        if payloads:
            fields["arguments"] = repr(event.arguments)
        _log.debug("call started", **fields)
    elif isinstance(event, CallFinished):
        if payloads:
            fields["content"] = event.result.content
        _log.debug("call finished", **fields, status=event.result.status.value)


def _header(call: Call) -> tuple[str, str, str | None, str | None]:
    tenant, session_id = call.opener.conversation.key
    return call.id, call.name, session_id, tenant
