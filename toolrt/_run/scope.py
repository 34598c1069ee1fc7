"""An anyio cancel scope that delivers its cancel once.

A cancelled anyio scope cancels its task again at every `await`. That kills cleanup such as
`finally: await tx.rollback()`, and spins a core on a nested `asyncio.TaskGroup`. So the body runs
inside two scopes: the outer one is cancelled, and the inner one raises its shield at the very
moment when the outer one reaches the task. Any earlier loses the cancel, because the body may be
behind a shield of its own, or about to wake; polling for the moment spins.

anyio has no hook for that moment, but it delivers by calling `task.cancel`. From the request until
the delivery, that method is wrapped, on this one task.
"""

import asyncio
from typing import Any, Self

import anyio

_REASON = "toolrt is stopping this call"


class OneShotScope:
    """Enter it in the body's task; call the other methods from anywhere on the loop."""

    __slots__ = ("_armed", "_inner", "_outer", "_task")

    def __init__(self, scope_class: type[anyio.CancelScope], task: asyncio.Task[Any]) -> None:
        self._outer = scope_class()
        self._inner = scope_class()
        self._task = task
        self._armed = False  # A cancel has been asked for and not delivered; `cancel` is wrapped.

    def __enter__(self) -> Self:
        self._outer.__enter__()
        self._inner.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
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
        if isinstance(msg, str) and msg.endswith(_REASON):  # Else it is the body's own timeout.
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
