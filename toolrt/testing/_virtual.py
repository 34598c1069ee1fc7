"""An event loop whose clock jumps to the next timer whenever there is nothing to do.

looptime does this for timers alone: it jumps past a body that is on one of anyio's threads, and
runs in real time beside one of asyncio's. It also cannot tell that a program is spinning.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import selectors
import warnings
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

from anyio._backends._asyncio import _task_states

from toolrt.testing._threads import PATIENCE, Job, Threads, current_job, patched

T = TypeVar("T")

_MAX_TICKS = 200_000  # Turns of the loop within one instant.
_LAST_HOPE = 5.0  # Real seconds to wait for a socket or a thread, when no timer is left.

_KEPT_DEAD = 64  # Loops whose killed tasks are not yet unwound.

# Names the process that code would be in, were each worker a real one.
process: ContextVar[object] = ContextVar("process", default=None)
_dead: deque[VirtualLoop] = deque()


class Killed(BaseException):
    """Stands for the end of a body whose worker has crashed."""


class Stalled(AssertionError):
    """The program can never finish: it is deadlocked, or spins without letting time pass."""


class _Clock(selectors.DefaultSelector):
    """Stands where the loop would sleep."""

    threads: Threads
    now = 0.0
    end = 1e9  # A sleep for ever still has a timer.
    ticks = 0
    jump: asyncio.Future[None] | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        sockets = len(self.get_map()) > 1  # One is the loop's own.
        if timeout == 0:
            self.ticks += 1
            if self.ticks > _MAX_TICKS:
                self.ticks = 0
                raise Stalled(f"At {self.now:g} s, a task spins and never lets time pass.")
            return super().select(0) if sockets else []
        self.ticks = 0
        forever = timeout is None or self.now > self.end
        if sockets or self.threads.any_loose():
            if ready := super().select(_LAST_HOPE if forever and not self.jump else PATIENCE):
                return ready
        elif ready := super().select(0):  # A thread may have posted just before it ended.
            return ready
        jump, self.jump = self.jump, None
        if jump is not None and not jump.done():
            jump.set_result(None)
        elif forever:
            raise Stalled("Every task is waiting, and none is going to finish.")
        due = self.now + (timeout or 0)
        # Rounding keeps times tidy, but anyio sets its timer again if the clock is a hair short.
        self.now = rounded if (rounded := round(due, 9)) > self.now else due
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Clock()
        self.threads = self._clock.threads = Threads(self)
        self._killed: set[object] = set()
        self._processes: dict[asyncio.Task[Any], object] = {}
        super().__init__(self._clock)
        self._clock_resolution = 1e-6  # The default is lost in rounding after a few months.

    def time(self) -> float:
        return self._clock.now

    def limit(self, seconds: float) -> None:
        """Count the program as stalled if it is still going after so long."""
        self._clock.end = self._clock.now + seconds

    def next_jump(self) -> asyncio.Future[None]:
        """Resolves once all is idle and the clock has moved to the next timer, if there is one."""
        self._clock.jump = self.create_future()
        return self._clock.jump

    def kill(self, victim: object) -> None:
        """Stop all that runs in a `process`, with no cancel and no cleanup."""
        self._killed.add(victim)
        for handle in *self._ready, *self._scheduled:  # type: ignore[attr-defined]
            self._drop_if_killed(handle)
        call_soon = partial(asyncio.BaseEventLoop._call_soon, self)  # type: ignore[attr-defined]
        self._call_soon = lambda *args: self._drop_if_killed(call_soon(*args))

    def _drop_if_killed(self, handle: asyncio.Handle) -> asyncio.Handle:
        if not handle.cancelled() and handle._context.get(process) in self._killed:  # type: ignore[attr-defined]
            handle.cancel()
        return handle

    def create_task(self, coro: Any, **kwargs: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **kwargs)
        context = kwargs.get("context")
        if (owner := process.get() if context is None else context.get(process)) is not None:
            self._processes[task] = owner
        return task

    def living_tasks(self) -> list[asyncio.Task[Any]]:
        return [t for t in asyncio.all_tasks(self) if self._processes.get(t) not in self._killed]

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        schedule = partial(super().call_soon_threadsafe, callback, *args, context=context)
        job = current_job()
        return job.post(schedule) if job and job.threads is self.threads else schedule()

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        job = Job(self.threads, func)
        job.expect()
        return super().run_in_executor(self.threads, job.run, *args)

    def run_on_thread(self, work: Callable[[], None]) -> None:
        """Where a loop has this method, the runtime sends each plain `def` body through it."""
        self.run_in_executor(None, work)

    def close(self) -> None:
        self.threads.closed = True
        for job in self.threads.jobs:
            if job.context.get(process) not in self._killed:
                job.go.put(None)
        super().close()
        # Python runs the `finally` blocks of whatever it frees. A killed body's must not touch
        # the test's fakes before the test has looked at them, so it is kept for a while.
        self._processes = {t: p for t, p in self._processes.items() if p in self._killed}
        if self._killed:
            _dead.append(self)
            _unwind_dead(keep=_KEPT_DEAD)

    def unwind(self) -> None:
        for job in self.threads.jobs:
            job.go.put(None)
        for task in self._processes:
            _task_states.pop(task, None)  # Or anyio's open scopes would keep it for ever.
            task._log_destroy_pending = False  # type: ignore[attr-defined]
            coroutine: Any = task.get_coro()
            with suppress(BaseException):
                for _ in range(
                    0 if task.done() else 100
                ):  # Its cleanup may await, again and again.
                    Context().run(coroutine.throw, Killed())
        self._processes.clear()


@atexit.register
def _unwind_dead(keep: int = 0) -> None:
    while len(_dead) > keep:
        disabled = logging.root.manager.disable
        logging.disable()  # With no loop, much of the cleanup fails, and that is as it should be.
        try:
            with warnings.catch_warnings(action="ignore"):
                _dead.popleft().unwind()
        finally:
            logging.disable(disabled)


def run_virtual(coroutine: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but the loop's clock starts at 0 and waiting takes no real time.

    Worker threads take turns with the loop, and `time.sleep` on one is virtual too. Called from
    a running loop, it blocks that loop and uses another thread.

    Raises:
        Stalled: The coroutine can never finish.
    """
    if asyncio._get_running_loop() is not None:
        context = copy_context()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(lambda: context.run(lambda: _run(coroutine))).result()
    return _run(coroutine)


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = VirtualLoop()
    with patched():
        try:
            return loop.run_until_complete(coroutine)
        finally:
            try:
                with suppress(Stalled):
                    _clean_up(loop)
            finally:
                loop.close()


def _clean_up(loop: VirtualLoop) -> None:
    if tasks := loop.living_tasks():
        for task in tasks:
            task.cancel()
        loop.limit(3600)
        loop.run_until_complete(asyncio.wait(tasks, timeout=3600))
    loop.run_until_complete(loop.shutdown_asyncgens())
