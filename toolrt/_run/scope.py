"""An anyio cancel scope that delivers its cancel once.

A cancelled anyio scope cancels its task again at every `await`. That kills cleanup such as
`finally: await tx.rollback()`, and spins a core on a nested `asyncio.TaskGroup`. So the body runs
inside two scopes: the outer one is cancelled, and the inner one raises its shield at the very
moment when the outer one reaches the task. Any earlier loses the cancel, because the body may be
behind a shield of its own, or about to wake; polling for the moment spins.

anyio has no hook for that moment, but it delivers by calling `task.cancel`. From the request until
the delivery, that method is wrapped, on this one task. That rests on anyio's private ways, so they
are tried out before the first body relies on them.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Self

import anyio

_REASON = "toolrt is stopping this call"


class OneShotScope:
    """Enter it in the body's task; call the other methods from anywhere on the loop."""

    __slots__ = ("_armed", "_inner", "_outer", "_task")

    def __init__(self, scope_class: type[anyio.CancelScope], task: asyncio.Task[Any]) -> None:
        self._outer = scope_class().__enter__()
        self._inner = scope_class().__enter__()
        self._task = task
        self._armed = False  # A cancel has been asked for and not delivered; `cancel` is wrapped.

    @classmethod
    def enter(cls, task: asyncio.Task[Any]) -> Self:
        """Raises `RuntimeError` if this version of anyio would not deliver a cancel once."""
        return cls(_tried_scope_class(), task)

    def exit(self) -> None:
        if self._armed:
            self.absorb()
        # The scopes are shown no exception, so they swallow none: the runner judges it. A scope
        # that the body left open makes these raise, which must not cost the call its result.
        try:
            self._inner.__exit__(None, None, None)
            self._outer.__exit__(None, None, None)
        except RuntimeError:
            pass

    def cancel(self) -> None:
        """Cancel the body once, as soon as no shield of its own is in the way."""
        if not self._armed:
            self._armed = True
            self._task.cancel = self._deliver  # type: ignore[method-assign]
            self._inner.shield = False
            self._outer.cancel(_REASON)

    def absorb(self) -> None:
        """Count the pending cancel, if there is one, as delivered."""
        if self._armed:
            self._armed = False
            self._inner.shield = True
            del self._task.cancel

    def _deliver(self, msg: Any = None) -> bool:
        task = self._task
        if isinstance(msg, str) and _REASON in msg:  # Else it is the body's own timeout.
            self.absorb()
            if _let_through(self._inner, task):
                return False
        return type(task).cancel(task, msg)


def _let_through(scope: anyio.CancelScope, task: asyncio.Task[Any]) -> bool:
    """Whether the body is already unwinding on our account.

    When a scope of the body's own was cancelled too, it sees ours on the way out and lets its
    `CancelledError` through. That was the one delivery, and another would hit the cleanup. The
    only trace is a private counter that it hands to its parent, so this consumes the counter.
    """
    if getattr(scope, "_host_task", None) is not task:
        return False
    if getattr(scope, "_pending_uncancellations", 0):
        scope._pending_uncancellations = 0  # type: ignore[attr-defined]
        return True
    return any(_let_through(child, task) for child in getattr(scope, "_child_scopes", ()))


@cache
def _tried_scope_class() -> type[anyio.CancelScope]:
    """Give anyio's class for asyncio, which `anyio.CancelScope()` would look up every time."""
    with ThreadPoolExecutor(1) as thread:  # On a loop of its own, so that no call sees a delay.
        if not thread.submit(lambda: asyncio.run(_delivers_once())).result():
            raise RuntimeError(
                "With this version of anyio, a cancel would kill a tool's cleanup. "
                "Upgrade toolrt, or install an older anyio."
            )
    return type(anyio.CancelScope())


async def _delivers_once() -> bool:
    """Cancel a body alone, and then together with a scope of its own. Does its cleanup survive?"""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    for cancels_its_own in False, True:
        scope = OneShotScope(type(anyio.CancelScope()), task)
        steps = []
        try:
            try:
                with anyio.CancelScope() as own:
                    if cancels_its_own:
                        loop.call_soon(own.cancel)
                    loop.call_soon(scope.cancel)
                    await asyncio.sleep(1)
                await asyncio.sleep(1)
            except asyncio.CancelledError:
                steps.append("cancelled")
            for _ in range(3):
                await asyncio.sleep(0)
            steps.append("cleaned up")
        except asyncio.CancelledError:
            pass
        finally:
            scope.exit()
        if steps != ["cancelled", "cleaned up"]:
            return False
    return True
