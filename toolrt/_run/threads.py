"""Runs plain functions on long-lived threads.

`anyio.to_thread.run_sync` costs several times as much, and nothing can end its wait for a thread
that is stuck. These threads pose as anyio's, so that `anyio.from_thread` works in a body.
"""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import Context, copy_context
from functools import cache, partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING, Any

import anyio
from anyio._backends._asyncio import _task_states
from anyio._core._eventloop import set_current_async_library, threadlocals

from toolrt._errors import OutcomeUnknown
from toolrt._results.lazy import drain
from toolrt._run import stacks

if TYPE_CHECKING:
    from toolrt._define.tool import Tool

_NO_SHIELD = nullcontext()
# After a body that took less than this, the loop stands still for as long to wait for the next.
# Going to sleep and being woken through its socket would cost more. 0 switches that off.
QUICK_SECONDS = 0.0001


class _Job:
    __slots__ = ("ctx", "outcome", "thread", "waiter")

    def __init__(self, ctx: Any, waiter: asyncio.Future[None]) -> None:
        self.ctx = ctx
        self.waiter = waiter
        # Written on the thread.
        self.thread = 0
        self.outcome: tuple[Any, BaseException | None] | None = None


class _Feed:
    """Hands work to idle threads, and wakes them one by one.

    A thread that takes work wakes the next if more is left. So work that blocks holds up no other,
    while one thread gets through a burst of short work without a switch for each.
    """

    def __init__(self) -> None:
        self.pending: deque[Callable[[], None]] = deque()
        self._alarms: SimpleQueue[bool] = SimpleQueue()  # False retires the thread that gets it.
        self._is_ringing = False  # Some thread is about to look at `pending`.

    def add(self, work: Callable[[], None]) -> None:
        self.pending.append(work)
        self._ring()

    def retire(self, threads: int) -> None:
        for _ in range(threads):
            self._alarms.put(False)

    def serve(self) -> None:
        while self._alarms.get():
            self._is_ringing = False  # First, so that work that is added meanwhile is never missed.
            while self.pending:
                self._do_one()

    def _do_one(self) -> None:
        try:
            work = self.pending.popleft()
        except IndexError:  # Another thread was quicker.
            return
        if self.pending:
            self._ring()
        work()

    def _ring(self) -> None:
        if not self._is_ringing:
            self._is_ringing = True
            self._alarms.put(True)


class Threads:
    """As many threads as there are bodies to run. The scheduler has applied the limits.

    Make one on the loop each time the runtime starts, and `await run(...)` in each call's task.
    End with `aclose()`, after `abandon()` if the close is forced.

    Args:
        idle: A thread that has not been needed for this many seconds retires.
    """

    def __init__(self, idle: float = 10) -> None:
        self._loop = asyncio.get_running_loop()
        self._token = anyio.lowlevel.current_token()
        self._scope_class = type(anyio.CancelScope())  # The constructor looks it up every time.
        self._idle = idle
        # The virtual loop of `toolrt.testing` has threads of its own, which take turns with it.
        self._send: Callable[..., None] = getattr(self._loop, "run_on_thread", self._enqueue)

        # Only the loop writes these, so they need no lock.
        self._jobs: set[_Job] = set()
        self._feed = _Feed()
        self._threads = 0
        self._peak = 0  # The most jobs at once since the timer was set.
        self._timer: asyncio.TimerHandle | None = None

        # Threads add to this, and wake the loop once for all that end before it looks.
        self._ended: SimpleQueue[_Job] = SimpleQueue()
        self._waking = False
        self._was_quick = False

    async def run(self, tool: Tool, args: Any, ctx: Any) -> Any:
        """Run the body, and give what it returned or raise what it raised.

        Once the body has been sent off, no cancel ends the wait. A native one is swallowed. That
        of an anyio scope stays pending, and the body can see it through `anyio.from_thread`.
        Iterators in the output are drained on the thread, until `ctx.cancel_requested`, so pass a
        `ctx` even if the body takes none. The caller is to `settle` whatever must be awaited.

        Raises:
            OutcomeUnknown: `abandon` was called before the body had ended.
        """
        job = _Job(ctx, self._loop.create_future())
        scope = _current_scope()
        if scope is not None:
            await self._token.backend_class.checkpoint_if_cancelled()
        # A cancelled scope would wake the task at every turn of the loop. Most tasks are in none.
        with _NO_SHIELD if scope is None else self._scope_class(shield=True):
            self._jobs.add(job)
            try:
                self._send(partial(copy_context().run, self._work, job, tool, args, scope))
                while job in self._jobs:
                    try:
                        await job.waiter
                    except asyncio.CancelledError:
                        job.waiter = self._loop.create_future()
            finally:
                self._jobs.discard(job)
        if job.outcome is None:
            raise OutcomeUnknown("The runtime closed while the tool was still running.")
        (output, error), job.outcome = job.outcome, None
        if error is None:
            return output
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def stack(self, ctx: object) -> str:
        """Say where the body with this context is."""
        thread = next((job.thread for job in self._jobs if job.ctx is ctx and not job.outcome), 0)
        return stacks.describe(stacks.executing(sys._current_frames().get(thread)))

    def abandon(self) -> None:
        """End every `run` now. A stuck thread is left behind, and does not keep Python alive."""
        for job in list(self._jobs):
            self._release(job)
        self._feed.pending.clear()
        self._retire_all()

    async def aclose(self) -> None:
        """Let each thread end, as soon as it is idle."""
        self._retire_all()

    def _enqueue(self, work: Callable[[], None]) -> None:
        needed = len(self._jobs)
        if needed > self._peak:
            while needed > self._threads:
                self._start_thread()
            self._peak = needed
        if self._was_quick and not self._waking:
            self._waking = True
            self._loop.call_soon(self._await_quick)
        self._feed.add(work)

    def _start_thread(self) -> None:
        _check_anyio()
        thread = threading.Thread(target=self._feed.serve, name="toolrt", daemon=True)
        Context().run(thread.start)  # Else it may inherit this call's context, and keep it alive.
        self._threads += 1
        if self._timer is None:
            self._retire_later()

    def _retire_later(self) -> None:
        self._timer = self._loop.call_later(self._idle, self._retire_spare, context=Context())

    def _retire_spare(self) -> None:
        self._feed.retire(self._threads - self._peak)
        self._threads, self._peak, self._timer = self._peak, len(self._jobs), None
        if self._threads:
            self._retire_later()

    def _retire_all(self) -> None:
        self._feed.retire(self._threads)
        if self._timer is not None:
            self._timer.cancel()
        self._feed, self._threads, self._peak, self._timer = _Feed(), 0, 0, None

    def _work(self, job: _Job, tool: Tool, args: Any, scope: anyio.CancelScope | None) -> None:
        """Run one body, on a thread."""
        job.thread = threading.get_ident()
        threadlocals.current_token = self._token
        threadlocals.current_cancel_scope = scope
        began = perf_counter()
        try:
            set_current_async_library(None)  # So that the body can start a loop of its own.
            output = tool._plan.invoke(args, job.ctx)
            job.outcome = drain(output, lambda: job.ctx.cancel_requested), None
        except BaseException as error:
            job.outcome = None, error
        del threadlocals.current_token, threadlocals.current_cancel_scope
        self._was_quick = perf_counter() - began < QUICK_SECONDS
        self._ended.put(job)
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # The job was abandoned, and the loop has closed since.
                self._loop.call_soon_threadsafe(self._collect)

    def _await_quick(self) -> None:
        try:
            self._release(self._ended.get(timeout=QUICK_SECONDS))
        except Empty:
            self._was_quick = False
        finally:
            self._collect()

    def _collect(self) -> None:
        self._waking = False  # First, so that a job that ends meanwhile is never missed.
        while not self._ended.empty():
            self._release(self._ended.get())

    def _release(self, job: _Job) -> None:
        self._jobs.discard(job)
        if not job.waiter.done():
            job.waiter.set_result(None)


def _current_scope() -> anyio.CancelScope | None:
    state = _task_states.get(asyncio.current_task())  # type: ignore[arg-type]
    return None if state is None else state.cancel_scope


@cache
def _check_anyio() -> None:
    """Fail loudly if the private names of anyio that this module uses no longer work."""
    with anyio.CancelScope() as scope:
        threadlocals.current_token = anyio.lowlevel.current_token()
        threadlocals.current_cancel_scope = _current_scope()
        scope.cancel()
        try:
            anyio.from_thread.check_cancelled()
        except asyncio.CancelledError:
            return
        finally:
            del threadlocals.current_token, threadlocals.current_cancel_scope
    raise RuntimeError("toolrt cannot run threads with this version of anyio. Upgrade toolrt.")
