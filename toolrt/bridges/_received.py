"""Keeps track of the results that a framework's run is given, in case it fails.

A run that is cancelled, or raises, returns no history. Its results then go back to the session.
"""

import asyncio
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from toolrt import CallHandle, CallProgress, Session, ToolResult
from toolrt.bridges._recent import Recent

_kept: ContextVar["Received | None"] = ContextVar("toolrt.bridges.keep_results", default=None)
# The `after` of each result that was put back, for the next run, which may have a new bridge.
_afters = Recent[object](10_000)


class History(Protocol):
    """A run's messages."""

    def call_ids(self) -> Container[str | None]: ...

    def last_response(self) -> object:
        """Name the model's latest message. None if there is none."""

    def holds(self, result: ToolResult, after: object) -> bool:
        """Whether the result follows that message. Providers reuse ids, so earlier is not it."""


@dataclass(slots=True)
class _Entry:
    result: ToolResult
    handle: CallHandle | None  # A reply has its call's handle, and an update has none.
    after: object  # The model's message that it follows, as `History.last_response` names it.
    is_back: bool = False


class Received:
    """The results, oldest first, that a run or a turn was given and that its host may never see.

    A turn's are also its run's, and a run's are also those of an enclosing `keep_results`.
    Whichever fails first puts them back.
    """

    def __init__(self, session: Session[Any], outer: "Received | None" = None) -> None:
        self._session = session
        # A runtime may serve many users, and one's result must not enter another's history.
        self._is_shared = session.id is None
        self._entries: dict[int, _Entry] = {}  # By the result's `id`.
        outer = outer or _kept.get()
        self._outer: Received | None = outer if outer and outer._session is session else None

    async def reply(
        self,
        handle: CallHandle,
        report: Callable[[CallProgress], object] | None = None,
        after: object = None,
    ) -> ToolResult:
        """Wait for a call's reply, and report its progress. A cancel puts this record back."""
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
        self._add(_Entry(result, handle, after))
        return result

    def take_updates(self, history: History) -> list[ToolResult]:
        """Take the late results that a history lacks."""
        self.reclaim(history)
        known = cache(history.call_ids)
        results = self._session.take_updates(
            lambda r: not self._is_shared or (r.parent or r.call_id) in known()
        )
        for result in results:
            self._add(_Entry(result, None, history.last_response()))
        return results

    def reclaim(self, history: History) -> None:
        """Take what was put back but is not lost: this run has gone on, or the history was kept."""

        def is_heard(result: ToolResult) -> bool:
            key = self._key(result)
            return key in _afters and (
                id(result) in self._entries or history.holds(result, _afters[key])
            )

        for result in self._session.take_updates(is_heard):
            self._add(_Entry(result, None, _afters[self._key(result)]))

    def put_back(self) -> None:
        if self._is_shared:  # Another user's model may reuse a call id, and so be sent the result.
            return
        entries = [entry for entry in self._entries.values() if not entry.is_back]
        for entry in entries:
            entry.is_back = True
            _afters[self._key(entry.result)] = entry.after
            if entry.handle is not None:
                entry.handle.put_back()
        self._session.put_back(entry.result for entry in entries)  # Replies too, for their order.

    def _add(self, entry: _Entry) -> None:
        _afters.pop(self._key(entry.result), None)
        record: Received | None = self
        while record is not None:
            record._entries[id(entry.result)] = entry
            record = record._outer

    def _key(self, result: ToolResult) -> Hashable:
        # Not the result itself, which must not outlive its conversation. An `id` alone may recur.
        return self._session.id, result.call_id, id(result)


@contextmanager
def keep_results(session: Session[Any]) -> Iterator[Callable[[], None]]:
    """If the block raises or is cancelled, send what its run received to `take_updates()`.

    Put it round exactly one run of OpenAI Agents or LangGraph, which do not tell a tool how a run
    has ended. It gives a function that does the same, for a run that you drop without an exception.
    With a runtime instead of a session, nothing is sent.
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
