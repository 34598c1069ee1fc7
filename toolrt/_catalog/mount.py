"""A toolset's life within one runtime: set up for its first user, torn down after its last."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable

from toolrt import _log
from toolrt._catalog.toolset import Toolset
from toolrt._run.runner import Runner
from toolrt._run.waiting import resolve, wait_out

__all__ = ["Mount", "Mounts"]


class Mount:
    """One life of a toolset, in a task of its own. `previous` is a life that is still ending."""

    def __init__(self, toolset: Toolset, runner: Runner, previous: Mount | None) -> None:
        self.toolset = toolset
        self.users: Counter[Callable[[], None]] = Counter()  # Each is called when the tools change.
        self.usable = False  # From the return of `setup` until `teardown` starts.
        self.error: BaseException | None = None  # What `setup` raised.
        self.settled = runner.loop.create_future()  # `setup` has returned or raised.
        self.gone = runner.loop.create_future()  # The task has ended.
        self._unused = runner.loop.create_future()  # The last user has left.
        self._setting_up: asyncio.Task[object] | None = None
        self._previous = previous
        self._runner = runner
        toolset._watchers += (self._changed,)
        if type(toolset).setup is Toolset.setup and previous is None:
            self.usable = True  # With nothing to wait for, the very next call can use it.
        runner.serve("toolrt toolset", self._live)

    @property
    def leaving(self) -> bool:
        return self._unused.done() or self.gone.done()

    def leave(self, user: Callable[[], None]) -> None:
        self.users[user] -= 1
        if not self.users[user]:
            del self.users[user]
        if not self.users:
            resolve(self._unused)
            if self._setting_up is not None:
                self._setting_up.cancel()

    async def _live(self) -> None:
        toolset = self.toolset
        try:
            if self._previous is not None:  # One toolset's lives never overlap.
                await wait_out(self._previous.gone)
                self._previous = None
            if self.leaving and not self.usable:
                return
            self._setting_up = asyncio.current_task()
            with self._runner.hook():
                await toolset.setup()
            self._setting_up = None
            self.usable = True
            self._changed()
            resolve(self.settled)
            try:
                await self._unused
            finally:  # Also when a task group that `setup` opened has failed, and cancels us.
                self.usable = False
                self._changed()
                with self._runner.hook():
                    await toolset.teardown()
        except BaseException as error:
            cancelled = isinstance(error, asyncio.CancelledError)
            if not (cancelled and self.leaving):
                # Raised as it is, a cancel would look like the host's own.
                self.error = RuntimeError("The toolset was cancelled.") if cancelled else error
                _log.error("toolset failed", error, toolset=type(toolset).__name__)
        finally:
            self._setting_up = None
            toolset._watchers = tuple(w for w in toolset._watchers if w != self._changed)
            resolve(self.settled)
            resolve(self.gone)

    def _changed(self) -> None:
        for user in list(self.users):
            user()


class Mounts:
    """A runtime's mounts. A toolset has at most one that is not leaving."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._latest: dict[int, Mount] = {}  # By `id`: a dataclass toolset is not hashable.

    def join(self, toolset: Toolset, user: Callable[[], None]) -> Mount:
        mount = self._latest.get(id(toolset))
        if mount is None or mount.leaving:
            mount = self._latest[id(toolset)] = Mount(toolset, self._runner, mount)
            mount.gone.add_done_callback(lambda _: self._forget(mount))
        mount.users[user] += 1
        return mount

    def _forget(self, mount: Mount) -> None:
        if self._latest.get(id(mount.toolset)) is mount:
            del self._latest[id(mount.toolset)]
