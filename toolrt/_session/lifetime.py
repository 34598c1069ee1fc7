"""The task that holds a runtime's task group, from `start` until the close has finished.

It belongs to the runtime and not to the host, so the two ends may be in different tasks, and
cancelling the host cancels no body.
"""

import asyncio
from contextlib import suppress
from contextvars import copy_context

from toolrt._call import READY
from toolrt._catalog.catalog import Catalog
from toolrt._engine import Engine
from toolrt._run.waiting import resolve, wait_out
from toolrt._session.closing import Patience, begin_close


class Lifetime:
    def __init__(self, engine: Engine, catalog: Catalog) -> None:
        loop = asyncio.get_running_loop()
        self._engine = engine
        engine.events.follow_log_level(engine.settings.log_payloads)
        self._catalog = catalog
        self._patience = Patience(loop, engine.settings.cancel_grace)
        self._closing = loop.create_future()
        self._wound_down = loop.create_future()
        self.bound = loop.create_future()  # The group is ready for tasks.
        self.done = loop.create_future()
        self._task = loop.create_task(self._hold(), name="toolrt runtime")
        self._task.add_done_callback(self._ended)

    @property
    def closing(self) -> bool:
        return self._closing.done()

    def close(self, timeout: float | None) -> None:
        if self.done.done():
            return
        self._engine.accepting = False
        self._patience.limit(timeout)
        begin_close(list(self._engine.openers), timeout)
        if self._engine.remote is not None:
            self._engine.remote.begin_close()
        resolve(self._closing)

    async def _hold(self) -> None:
        engine = self._engine
        async with asyncio.TaskGroup() as group:
            engine.runner.bind(group, copy_context())
            engine.runner.serve("toolrt close", self._close_when_asked)
            resolve(self.bound)
            while not self._wound_down.done():
                try:
                    await asyncio.wait([self._wound_down])
                except asyncio.CancelledError:
                    # Something is cancelling every task, as `asyncio.run` does on its way out.
                    # A call's task that had not taken a step will never report its end.
                    self.close(None)
                    engine.cancel(call for call in engine.calls() if call.state is READY)

    async def _close_when_asked(self) -> None:
        engine = self._engine
        try:
            with suppress(asyncio.CancelledError):
                await wait_out(self._closing)
            if not await self._wind_down():  # The group cannot end yet; the host must not wait.
                engine.runner.abandon()
                await asyncio.sleep(0)
                resolve(self.done)
        finally:
            self._patience.dispose()
            resolve(self._wound_down)

    async def _wind_down(self) -> bool:
        """Wait for all that is left, in order. False if something had to be abandoned."""
        engine, patience = self._engine, self._patience
        for drain in [opener.drain for opener in engine.openers if opener.drain is not None]:
            while not await patience.wait(drain.done):  # Each has its own limit.
                pass
        for teardown in self._catalog.close():
            await patience.wait(teardown)
        if engine.remote is not None:
            engine.runner.serve("toolrt coordinator", engine.remote.aclose)
        while services := engine.runner.other_services():
            if not await patience.wait(asyncio.gather(*services, return_exceptions=True)):
                return False
            await asyncio.sleep(0)  # They leave the set a tick after they end.
        # A body that a forced close has abandoned is still in the scheduler.
        return not engine.scheduler.size

    def _ended(self, _: object) -> None:
        resolve(self.bound)
        resolve(self.done)
