"""Calls a body that needs more than an `await`: one on a thread, or inside middleware."""

from __future__ import annotations

import math
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import anyio

from toolrt._call import Call
from toolrt._errors import Cancelled
from toolrt._results.lazy import drain, is_lazy, settle
from toolrt._run.context import RunContext

Middleware: TypeAlias = Callable[
    [RunContext[Any], Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]
]


def through(middleware: Sequence[Middleware], call: Call, ctx: RunContext[Any]) -> Awaitable[Any]:
    """Run the body inside the middleware, of which the first is outermost."""

    async def innermost(args: Any) -> Any:
        if call.returned:  # A second run, such as a retry, can be cancelled like the first.
            call.returned = False
            if call.stop is not None:
                raise Cancelled
        plan = call.tool._plan
        output = await (plan.invoke(args, ctx) if plan.is_async else on_thread(call, args, ctx))
        if is_lazy(output):
            output = await settle(output)
        # The work is done. A cancel that hit the middleware now would report it as not done.
        call.returned = True
        if call.scope is not None:
            call.scope.absorb()
        return output

    run: Callable[[Any], Awaitable[Any]] = innermost
    for layer in reversed(middleware):
        run = partial(_enter, layer, ctx, run)
    return run(call.args)


def _enter(
    layer: Middleware, ctx: RunContext[Any], run: Callable[[Any], Awaitable[Any]], args: Any
) -> Awaitable[Any]:
    return layer(ctx, args, run)


async def on_thread(call: Call, args: Any, ctx: RunContext[Any] | None) -> Any:
    """Run a plain function on a worker thread, and wait for it whatever happens."""
    outcome: list[tuple[Any, BaseException | None]] = []

    def work() -> None:
        try:
            output = drain(call.tool._plan.invoke(args, ctx), lambda: call.stop is not None)
            # Noted here, as a forced close may give up on the call before its task wakes.
            call.returned = not is_lazy(output)
            outcome.append((output, None))
        except BaseException as error:
            outcome.append((None, error))

    call.on_thread = True
    try:
        # The scheduler has applied toolrt's own limit; anyio's shared one belongs to the host.
        await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(math.inf))
    except CancelledError:
        if not outcome:  # Else anyio has waited for the thread, and what it did is the truth.
            raise
    finally:
        call.on_thread = False
    output, error = outcome.pop()
    if error is not None:
        if isinstance(error, CancelledError) and call.scope is not None:
            call.scope.absorb()
        raise error
    return output
