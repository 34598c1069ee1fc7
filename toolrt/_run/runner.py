"""The only place that starts or cancels a body.

Tasks live in an `asyncio.TaskGroup`, which costs far less per task than anyio's. No exception may
reach that group, or it would cancel every other call.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

import anyio

from toolrt import _log
from toolrt._call import ENDED, READY, RUNNING, Call
from toolrt._results.lazy import is_lazy, settle
from toolrt._results.result import Status
from toolrt._run.body import Middleware, on_thread, through
from toolrt._run.context import RunContext
from toolrt._run.outcomes import about
from toolrt._run.scope import OneShotScope
from toolrt._run.waiting import tick

if TYPE_CHECKING:
    from toolrt._engine import Engine


class Runner:
    """Runs bodies, and the runtime's own services, in one task group."""

    # Set by `bind`, each time that the runtime starts.
    loop: asyncio.AbstractEventLoop
    abandoned: bool  # A forced close has given up on the services that are left.
    _spawn: Callable[..., asyncio.Task[None]]
    _context: Context
    _can_be_eager: bool

    def __init__(
        self, engine: Engine, middleware: Sequence[Middleware], timeout: float | None, grace: float
    ) -> None:
        self.grace = grace
        self.services: set[asyncio.Task[None]] = set()
        # Each runtime has its own, so a call into another runtime is not a nested call.
        self.current: ContextVar[Call | None] = ContextVar("toolrt call", default=None)
        self._hook: ContextVar[list[bool] | None] = ContextVar("toolrt hook", default=None)
        self._engine = engine
        self._middleware = tuple(middleware)
        self._timeout = timeout
        self._scope_class: type[anyio.CancelScope] | None = None

    def bind(self, group: asyncio.TaskGroup, context: Context) -> None:
        self.loop = asyncio.get_running_loop()
        self.abandoned = False
        self._spawn = group.create_task
        self._context = context
        self._can_be_eager = sys.version_info >= (3, 14) and _takes_eager_start(self.loop)

    def on_loop(self) -> bool:
        return asyncio._get_running_loop() is self.loop

    def caller(self) -> Call | None:
        """The call whose running body, or a task of that body's, is executing now."""
        call = self.current.get()
        return call if call is not None and call.state is RUNNING else None

    @contextmanager
    def hook(self) -> Iterator[None]:
        """Mark user code that a close waits for: a listener, or a toolset's set-up or teardown."""
        active = [True]  # Emptied afterwards, for the sake of tasks that inherit it and live on.
        self._hook.set(active)
        try:
            yield
        finally:
            active.clear()

    def in_hook(self) -> bool:
        return bool(self._hook.get())

    def serve(
        self,
        name: str,
        service: Callable[[], Coroutine[Any, Any, None]],
        context: Context | None = None,
    ) -> None:
        """Run a job of the runtime's own, such as a listener or a drain, in the group."""

        begun = False

        async def guarded() -> None:
            nonlocal begun
            begun = True
            try:
                await service()
            except Exception as error:
                _log.error("service failed", error, service=name)

        def ended(task: asyncio.Task[None]) -> None:
            self.services.discard(task)
            if not begun and not self.abandoned:  # Cancelled from outside, before its first step.
                self.serve(name, service, context)

        own = (self._context if context is None else context).copy()
        task = self._spawn(guarded(), name=name, context=own)
        self.services.add(task)
        task.add_done_callback(ended)

    def other_services(self) -> set[asyncio.Task[None]]:
        return self.services - {asyncio.current_task()}

    def abandon(self) -> None:
        self.abandoned = True
        for task in self.other_services():
            _log.error("service abandoned", service=task.get_name())
            task.cancel()

    def start(self, call: Call, may_be_eager: bool) -> None:
        """Spawn a READY call. An eager body begins, and may end, before this returns.

        Only `Session.call` allows that, and not for a nested call, whose stack would grow, or under
        a duplicate policy, which must see the same order of events on every Python.
        """
        if self.loop.get_task_factory() is not None:  # It may be eager, so the body waits a tick.
            call.task = self._spawn(self._run(call, True), context=call.context)
        elif may_be_eager and self._can_be_eager:
            task = self._spawn(self._run(call, False), context=call.context, eager_start=True)
            if call.state is not ENDED:
                call.task = task
        else:
            call.task = self._spawn(self._run(call, False), context=call.context)

    def stop(self, call: Call) -> None:
        """Cancel a RUNNING body now, and once more after each `cancel_grace`."""
        if call.state is not RUNNING:
            return
        if call.scope is not None:
            if call.forced or not call.returned:
                call.scope.cancel()
        elif call.task is not None and not call.on_thread:
            call.task.cancel()  # A forced close, on a tool that has paid for no scope.
        self.loop.call_soon(self._allow_grace, call)  # Most end before this, and need no timer.

    async def _run(self, call: Call, hold_back: bool) -> None:
        engine = self._engine
        try:
            if hold_back:
                await tick()
            if call.state is not READY:  # Withdrawn since it was spawned.
                return
            call.state = RUNNING
            self.current.set(call)
            tool = call.tool
            plan = tool._plan
            if (timeout := tool.timeout or self._timeout) is not None and timeout < math.inf:
                self._after(call, timeout, self._expire)
            if plan.cancellable:
                call.scope = self._new_scope(call).__enter__()
            try:
                if engine.events.listeners or call.opener.listeners:
                    engine.events.started(call)
                if self._middleware:
                    output = await through(self._middleware, call, RunContext(call))
                else:
                    ctx = RunContext(call) if plan.wants_context else None
                    if plan.is_async:
                        output = await plan.invoke(call.args, ctx)
                    else:
                        output = await on_thread(call, call.args, ctx)
                if type(output) is not str and is_lazy(output):
                    output = await settle(output)
            finally:
                if call.scope is not None:
                    call.scope.__exit__()
        except BaseException as error:
            if call.state is ENDED or self.loop.is_closed():
                return
            result = engine.outcomes.raised(call, error)
        else:
            result = engine.outcomes.returned(call, output)
        call.task = call.scope = None
        if call.timers is not None:
            for timer in call.timers.values():
                timer.cancel()
            call.timers = None
        engine.end(call, result)

    def _new_scope(self, call: Call) -> OneShotScope:
        if self._scope_class is None:  # `anyio.CancelScope()` looks up the backend every time.
            self._scope_class = type(anyio.CancelScope())
        call.task = call.task or asyncio.current_task(self.loop)  # Unset yet, if eager.
        assert call.task is not None
        return OneShotScope(self._scope_class, call.task)

    def _after(self, call: Call, delay: float, action: Callable[[Call], None]) -> None:
        if call.timers is None:
            call.timers = {}
        elif (earlier := call.timers.get(action.__name__)) is not None:
            earlier.cancel()
        call.timers[action.__name__] = self.loop.call_later(delay, action, call)

    def _allow_grace(self, call: Call) -> None:
        if call.state is RUNNING:
            self._after(call, self.grace, self._insist)

    def _insist(self, call: Call) -> None:
        _log.warning("call is still running after it was cancelled", **about(call))
        self.stop(call)

    def _expire(self, call: Call) -> None:
        stopping = self._engine.scheduler.stop(call, Status.TIMED_OUT)
        self._engine.carry_out()
        if stopping and not call.on_thread:
            self._after(call, self.grace, self._overdue)
        else:
            self._overdue(call)

    def _overdue(self, call: Call) -> None:
        if not call.concluded:
            result = self._engine.outcomes.say(call, Status.TIMED_OUT, "overdue")
            result.final = False
            self._engine.answer(call, result)
            self._engine.carry_out()


def _takes_eager_start(loop: asyncio.AbstractEventLoop) -> bool:
    parameters = inspect.signature(loop.create_task).parameters
    return "eager_start" in parameters or "kwargs" in parameters
