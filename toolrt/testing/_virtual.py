"""An event loop whose clock jumps to the next timer whenever there is nothing to do.

looptime does this for timers alone: it jumps past a body that is on one of anyio's threads, and
runs in real time beside one of asyncio's. It also cannot tell that a program is spinning.
"""

from __future__ import annotations

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from toolrt.testing._threads import PATIENCE, Job, Threads, current_job, patched

T = TypeVar("T")

_MAX_TICKS = 200_000  # Turns of the loop within one instant.
_LAST_HOPE = 5.0  # Real seconds to wait for a socket or a thread, when no timer is left.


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
        self._pool: ThreadPoolExecutor | None = None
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
        if self._pool is None:  # Unbounded, because a job must not queue behind a sleeping one.
            self._pool = ThreadPoolExecutor(2**16)
        job = Job(self.threads, func)
        job.expect()
        return super().run_in_executor(self._pool, job.run, *args)

    def run_on_thread(self, work: Callable[[], None]) -> None:
        """Where a loop has this method, the runtime sends each plain `def` body through it."""
        self.run_in_executor(None, work)

    def close(self) -> None:
        self.threads.close()
        if self._pool is not None:
            self._pool.shutdown(wait=False)
        super().close()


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
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.limit(3600)
        loop.run_until_complete(asyncio.wait(tasks, timeout=3600))
    loop.run_until_complete(loop.shutdown_asyncgens())
