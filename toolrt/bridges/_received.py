"""Keeps track of the results that a framework's run is given, in case it fails.

A run that is cancelled, or raises, returns no history. Its results then go back to the session.
"""

import asyncio
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from toolrt import CallHandle, CallProgress, Session, ToolResult

_kept: ContextVar["Received | None"] = ContextVar("toolrt.bridges.keep_results", default=None)


class Received:
    """The results, oldest first, that a run has been given and that its host may never see."""

    def __init__(self, session: Session[Any]) -> None:
        self._session = session
        # By the result's `id`. A reply has its call's handle, and an update has none.
        self._results: dict[int, tuple[ToolResult, CallHandle | None]] = {}
        # An enclosing `keep_results` holds them too, and whichever fails first puts them back.
        outer = _kept.get()
        self._outer: Received | None = outer if outer and outer._session is session else None

    async def reply(
        self, handle: CallHandle, report: Callable[[CallProgress], object] | None = None
    ) -> ToolResult:
        """Wait for a call's reply, and report its progress. A cancel of this wait is the run's."""
        stop_reporting = None if report is None else handle.watch_progress(report)
        try:
            result = await handle.reply()
        except asyncio.CancelledError:
            self.put_back()
            handle.interrupt()
            raise
        finally:
            if stop_reporting is not None:
                stop_reporting()
        self._add(result, handle)
        return result

    def take_updates(
        self,
        call_ids: Callable[[], Container[str | None]],
        where: Callable[[ToolResult], bool] = lambda _: True,
    ) -> list[ToolResult]:
        """Take the late results for a history, given the way to find the ids of its calls."""
        # A runtime may serve many users, and one's result must not enter another's history.
        is_shared, known = self._session.id is None, cache(call_ids)
        results = self._session.take_updates(
            lambda r: (not is_shared or (r.parent or r.call_id) in known()) and where(r)
        )
        for result in results:
            self._add(result, None)
        return results

    def put_back(self) -> None:
        entries = list(self._results.values())
        for result, handle in entries:
            self._forget(result)
            if handle is not None:
                handle.put_back()
        self._session.put_back(result for result, _ in entries)  # Replies too, for their order.

    def _add(self, result: ToolResult, handle: CallHandle | None) -> None:
        self._results[id(result)] = result, handle
        if self._outer is not None:
            self._outer._add(result, handle)

    def _forget(self, result: ToolResult) -> None:
        self._results.pop(id(result), None)
        if self._outer is not None:
            self._outer._forget(result)


@contextmanager
def keep_results(session: Session[Any]) -> Iterator[Callable[[], None]]:
    """If the block raises or is cancelled, send what its runs received to `take_updates()`.

    Put it round a run of OpenAI Agents or LangGraph, which do not tell a tool how a run has ended.
    It gives a function that does the same, for a run that you drop without an exception.
    """
    received = Received(session)
    token = _kept.set(received)
    try:
        yield received.put_back
    except BaseException:
        received.put_back()
        raise
    finally:
        _kept.reset(token)
