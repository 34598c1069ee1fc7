"""Wraps tools and middleware, to record what the bodies do."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from types import coroutine
from typing import Any

from toolrt import Middleware, RunContext, control_tools
from toolrt.testing._records import NEVER, UNSEEN, CallRecord, Log, Request, Run
from toolrt.testing._scenario import AnyTool
from toolrt.testing._threads import watching_sleeps

(_CANCEL_CALL,) = (tool.execute for tool in control_tools if tool.name == "cancel_call")

# The call whose body this is, and the watched session that made it.
running: ContextVar[tuple[CallRecord, Any] | None] = ContextVar("running", default=None)


class WatchedContext:
    """Passes for the `RunContext` that it wraps."""

    __class__ = RunContext  # type: ignore[assignment]

    def __init__(self, ctx: RunContext[Any], log: Log) -> None:
        current = running.get()
        assert current is not None, "a body runs in its submitter's context"
        self._ctx = ctx
        self._log = log
        self._record, self.session = current

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def commit(self) -> None:
        before = self._log.now()
        self._ctx.commit()
        if self._record.committed is NEVER:
            self._record.committing, self._record.committed = before, self._log.now()

    async def update(self, value: Any) -> None:
        record = self._record
        if record.opening.options.get("background", True) and not self._ctx.cancel_requested:
            record.backgrounded = min(record.backgrounded, self._log.now())
        await self._ctx.update(value)


def watch_tool(tool: AnyTool, log: Log, outermost: bool) -> AnyTool:
    execute = tool.execute

    def begin(args: Any, ctx: Any) -> tuple[Run, Any]:
        watched = WatchedContext(ctx, log)
        run = _begin(args, watched)
        watched._record.runs.append(run)
        if outermost:
            watched._record.spans.append(run)
        if execute is _CANCEL_CALL:  # It goes past the session.
            record = watched._record
            log.requests.append(
                Request("cancel", record.worker, record.opening, log.now(), args["call_id"], record)
            )
        return run, watched

    async def on_loop(args: Any, ctx: Any) -> Any:
        run, watched = begin(args, ctx)
        return await _follow(run, watched, partial(execute, args, watched), True)

    def on_thread(args: Any, ctx: Any) -> Any:
        run, watched = begin(args, ctx)
        run.on_thread = True
        try:
            time.sleep(0)  # Threads that are sent off together overlap, however quick they are.
            with watching_sleeps(partial(_noting_sleep, watched)):
                output = execute(args, watched)
        except BaseException as error:
            _end(run, watched, None, error)
            raise
        if inspect.isawaitable(output):
            return _follow(run, watched, lambda: output, True)
        return _end(run, watched, output, None)

    def needs_approval(args: Any) -> bool:
        # The one hook that sees the validated arguments of a call that may never start.
        if log.calls and log.calls[-1].arrived.order == log.order:
            note_arguments(log.calls[-1], args)
        needed = tool.needs_approval
        return needed(args) if callable(needed) else needed

    is_async = any(map(inspect.iscoroutinefunction, (execute, type(execute).__call__)))
    body = on_loop if is_async else on_thread
    return tool.replace(execute=body, needs_approval=needs_approval, run_in=None, max_memory=None)


def watch_middleware(layer: Middleware, log: Log, outermost: bool) -> Middleware:
    def enter(ctx: Any, args: Any, run: Callable[[Any], Awaitable[Any]]) -> Awaitable[Any]:
        watched: Any = WatchedContext(ctx, log)
        if not outermost:
            return layer(watched, args, run)
        watched._record.spans.append(span := _begin(args, watched))
        return _follow(span, watched, partial(layer, watched, args, run), False)

    return enter


def note_arguments(record: CallRecord, args: Any) -> None:
    if record.arguments is UNSEEN:
        with suppress(TypeError):  # A validator may make something that cannot be copied.
            record.arguments = deepcopy(args)


def _begin(args: Any, ctx: WatchedContext) -> Run:
    real = ctx._ctx
    place = real.session_id, real.tenant
    run = Run(real.name, real.call_id, *place, args, ctx._log.now())
    run.idempotency_key, run.userdata = real.idempotency_key, real.userdata
    return run


def _end(run: Run, ctx: WatchedContext, output: Any, error: BaseException | None) -> Any:
    if run.ended is NEVER:  # Else it was killed, and is being unwound long afterwards.
        run.ended, run.cancel_requested = ctx._log.now(), ctx._ctx.cancel_requested
        run.output, run.exception = output, error
        if ctx._log.on_await is not None:
            ctx._log.on_await()
    return output


async def _follow(
    run: Run, ctx: WatchedContext, body: Callable[[], Awaitable[Any]], is_tool: bool
) -> Any:
    task = asyncio.current_task()
    assert task is not None
    try:
        return _end(run, ctx, await _noting_awaits(run, ctx, _awaiting(body()), is_tool), None)
    except GeneratorExit:  # It never ended, and is being collected.
        raise
    except BaseException as error:
        run.interrupted = isinstance(error, asyncio.CancelledError) and task.cancelling() > 0
        _end(run, ctx, None, error)
        raise


async def _awaiting(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


@coroutine
def _noting_awaits(
    run: Run, ctx: WatchedContext, body: Any, is_tool: bool
) -> Generator[Any, None, Any]:
    """Await the body, and see each cancel on its way in, where the body cannot swallow it."""
    resume = partial(body.send, None)
    while True:
        try:
            awaited = resume()
        except StopIteration as stop:
            return stop.value
        try:
            if is_tool:
                _count_await(ctx)
            yield awaited
            while is_tool and (seconds := _take_delay(ctx)):
                yield from asyncio.sleep(seconds).__await__()
        except GeneratorExit:
            body.close()
            raise
        except BaseException as error:
            # The body's own timeouts cancel it too, but do not sign.
            if isinstance(error, asyncio.CancelledError) and "toolrt is stopping" in str(error):
                run.cancels.append(ctx._log.now().time)
            _take_delay(ctx)
            resume = partial(body.throw, error)
        else:
            resume = partial(body.send, None)


def _noting_sleep(ctx: WatchedContext, sleep: Callable[[float], None], seconds: float) -> None:
    _count_await(ctx)
    sleep(seconds)
    while seconds := _take_delay(ctx):
        sleep(seconds)


def _count_await(ctx: WatchedContext) -> None:
    ctx._record.awaits += 1
    if ctx._log.on_await is not None:
        ctx._log.on_await()


def _take_delay(ctx: WatchedContext) -> float:
    seconds, ctx._record.delay = ctx._record.delay, 0
    return 0 if ctx._record.calling else seconds  # A nested call is for the runtime to answer.
