"""A tool whose bodies run until the test lets them go."""

import asyncio
import functools
from collections import defaultdict

import pytest

from toolrt import RunContext, ToolFlag, tool
from toolrt.testing import run_virtual

CANCELLABLE = ToolFlag.CANCELLABLE


class Probe:
    """Each call takes a number `n`, by which the test waits for it and releases it."""

    def __init__(self, name="job", *, slow_cleanup=False, **options):
        self.log = []
        self.contexts = {}
        self.running = self.peak = 0
        self._events = defaultdict(asyncio.Event)

        async def body(n: int, ctx: RunContext, key: str = ""):
            self.contexts[n] = ctx
            self.running += 1
            self.peak = max(self.peak, self.running)
            self._note("start", n)
            try:
                await self._events["finish", n].wait()
                return f"done {n}"
            except asyncio.CancelledError:
                self._note("cancel", n)
                if slow_cleanup:
                    await self._events["finish", n].wait()
                raise
            finally:
                self.running -= 1
                self._note("end", n)

        self.tool = tool(body, name=name, **options)

    @property
    def starts(self):
        return [n for what, n in self.log if what == "start"]

    async def started(self, *numbers):
        for n in numbers:
            await self._events["start", n].wait()

    async def cancelled(self, n):
        await self._events["cancel", n].wait()

    def finish(self, *numbers):
        for n in numbers:
            self._events["finish", n].set()

    def _note(self, what, n):
        self.log.append((what, n))
        self._events[what, n].set()


async def settle():
    """Let every task that can run do so."""
    for _ in range(20):
        await asyncio.sleep(0)


async def statuses(*handles):
    return [(await handle.result()).status for handle in handles]


def virtual(test):
    @functools.wraps(test)
    def run(**arguments):
        run_virtual(test(**arguments))

    return run


def now():
    return pytest.approx(asyncio.get_running_loop().time())
