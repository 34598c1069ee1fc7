"""Closing a session: refuse, cancel what can be, and wait for the rest.

The waiting is done by a task of the runtime's, so that it goes on whatever becomes of the caller.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from toolrt import _log
from toolrt._call import Call
from toolrt._run.outcomes import about
from toolrt._run.waiting import resolve, wait_out

if TYPE_CHECKING:
    from toolrt._engine import Engine
    from toolrt._session.opener import Opener


class Patience:
    """Endless, until the earliest timeout that any closer has given runs out."""

    def __init__(self, loop: asyncio.AbstractEventLoop, grace: float) -> None:
        self._loop = loop
        self._grace = grace
        self._expired = loop.create_future()
        self._timers: list[asyncio.TimerHandle] = []

    def limit(self, timeout: float | None) -> None:
        if timeout is not None:
            self._timers.append(self._loop.call_later(timeout, resolve, self._expired))

    async def wait(
        self, future: asyncio.Future[Any], force: Callable[[], object] | None = None
    ) -> bool:
        """Wait for a future; past the timeout, use force and wait the grace. False if in vain."""
        with suppress(asyncio.CancelledError):  # Only a dying loop cancels the runtime's tasks.
            await wait_out(future, self._expired)
        if not future.done():
            if force is not None:
                force()
            with suppress(asyncio.CancelledError):
                await wait_out(future, timeout=self._grace)
        return future.done()

    def dispose(self) -> None:
        for timer in self._timers:
            timer.cancel()


class Drain:
    def __init__(self, opener: Opener) -> None:
        runner = opener.engine.runner
        self.patience = Patience(runner.loop, runner.grace)
        self.idle = runner.loop.create_future()
        self.done = runner.loop.create_future()
        self.forced = False
        self._opener = opener

    async def run(self) -> None:
        opener = self._opener
        if not opener.busy:
            resolve(self.idle)
        if not await self.patience.wait(self.idle, self._force):
            self._abandon()
        if opener.owns_catalog:
            for teardown in opener.catalog.close():
                await self.patience.wait(teardown)
        self.patience.dispose()
        opener.leave()
        resolve(self.done)

    def _force(self) -> None:
        self.forced = True
        calls = self._opener.calls()
        _report(_log.warning, "close timed out, and is cancelling", calls)
        self._opener.engine.cancel(calls, force=True)

    def _abandon(self) -> None:
        """Answer for the bodies that will not end. They keep their keys and slots until they do."""
        engine = self._opener.engine
        for call in self._opener.calls():
            _log.error("call abandoned", **about(call))
            engine.conclude(call, engine.outcomes.cut_short(call))
        engine.carry_out()


def begin_close(openers: list[Opener], timeout: float | None) -> None:
    """Start closing, or join a close. An opener with something to wait for is left a `drain`."""
    fresh = [opener for opener in openers if opener.accepting]
    for opener in fresh:  # All refuse before any cancels, as a cancel may reach a listener.
        opener.accepting = False
        if opener.busy or (opener.owns_catalog and opener.catalog.has_toolsets):
            opener.drain = Drain(opener)
            opener.engine.runner.serve("toolrt drain", opener.drain.run)
        else:
            if opener.owns_catalog:
                opener.catalog.close()
            opener.leave()
    for opener in fresh:
        if calls := opener.conversation.calls:
            left = [call for call in calls if call.cancellable and _is_left(call, opener)]
            opener.engine.cancel(call for call in left if not call.spared())
            _report(_log.info, "close is waiting", opener.calls())
    for opener in openers:
        if opener.drain is not None:
            opener.drain.patience.limit(timeout)


async def await_close(
    engine: Engine, done: asyncio.Future[None], calls: Callable[[], list[Call]]
) -> None:
    """Wait for a close, but never for the caller itself, or for what waits for the caller."""
    caller = engine.runner.caller()
    if caller is None and not engine.runner.in_hook():
        await wait_out(done)
        return
    pending = calls()
    lineage = set() if caller is None else caller.lineage()
    free = [call for call in pending if not engine.scheduler.waits_for(call, lineage)]
    with caller.awaiting(free) if caller else nullcontext():
        if len(free) == len(pending) and not engine.runner.in_hook():
            await wait_out(done)
        for call in free:
            while not call.concluded:
                await wait_out(call.next_result(engine.runner.loop))


def _is_left(call: Call, closer: Opener) -> bool:
    """Whether the closer was the last open session of those that made or redelivered a call."""
    parties = {call.opener, *(call.sharers or ())}
    return closer in parties and not any(party.accepting for party in parties)


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be None or at least zero, not {timeout!r}")


def _report(log: Callable[..., None], event: str, calls: list[Call]) -> None:
    if calls:
        fields = [about(call) for call in calls[:20]]
        names = ", ".join(f"{each['tool']} ({each['call_id']})" for each in fields)
        place = {key: fields[0][key] for key in ("session_id", "tenant")}
        log(event, count=len(calls), calls=names, **place)
