"""One run of a framework's agent, and the results that it has been given.

A run that fails, or is dropped, returns no history, although its tools have had their effects. Its
results then go back to their sessions. Each bridge tells a `Run` how its framework's run has ended.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from contextvars import copy_context
from functools import cache
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from toolrt import Runtime, Session, ToolResult, Turn, keep_results


class History(Protocol):
    """A framework's messages."""

    def call_ids(self) -> Container[str | None]: ...

    def end(self) -> str:
        """Name the present end of the history, as a result's `after`."""

    def holds(self, result: ToolResult) -> bool:
        """Whether the result is there, later than the point that its `after` names."""


class Unsaved:
    """Results that only this process has. Until `saved`, a coordinator keeps them for a crash."""

    def __init__(self, session: Session[Any]) -> None:
        self.results: list[ToolResult] = []
        # The block is in a context of its own, so that it has only what is added to it.
        self._context, self._block = copy_context(), keep_results(session)
        self._kept = self._context.run(self._block.__enter__)

    def add(self, result: ToolResult) -> None:
        self.results.append(result)
        self._kept.add(result)

    def saved(self) -> None:
        self._context.run(self._block.__exit__, None, None, None)

    def lost(self) -> None:
        self._kept()
        self.saved()


class Run:
    """`outer` is the run that this one is a part of, as a sub-agent's is.

    One whose end nobody will report is not `followed`, and keeps no results.
    """

    def __init__(self, outer: "Run | None" = None, *, followed: bool = True) -> None:
        self.turns: defaultdict[Hashable, Turn] = defaultdict(Turn)  # The current ones.
        self.has_ended = False
        self._outer = outer
        self._is_followed = followed
        self._given: dict[Session[Any], Unsaved] = {}

    def give(self, session: Session[Any], result: ToolResult, after: str) -> None:
        """Note a result that is about to enter the history, at the point that `after` names."""
        if self.has_ended:
            session.put_back([result])
            return
        result.after = after
        # A runtime's users may have the same call ids.
        if self._is_followed and not isinstance(session, Runtime):
            if session not in self._given:
                self._given[session] = Unsaved(session)
            self._given[session].add(result)

    def commit(self) -> None:
        """The results so far are in a history that outlives this run."""
        while self._given:
            session, given = self._given.popitem()
            given.saved()
            if self._outer is not None and not self._outer.has_ended:
                for result in given.results:
                    self._outer.give(session, result, result.after or "")

    def end(self) -> None:
        """Put back the results that have not been committed."""
        self.has_ended = True
        while self._given:
            self._given.popitem()[1].lost()


def take_news(session: Session[Any], history: History, run: Run | None = None) -> list[ToolResult]:
    """Take a session's updates, for a run if one has begun, and give those that a history lacks."""
    if isinstance(session, Runtime):  # Other users' results stay.
        is_own = _made_in(history)
        return session.take_updates(lambda result: result.after is None and is_own(result))
    news = []
    for result in session.take_updates(None if run is None else _share_of(run, session, history)):
        # The host may have kept the messages of the run that put it back.
        if (after := result.after) is None or not history.holds(result):
            news.append(result)
            after = history.end()
        if run is not None:
            run.give(session, result, after)
    return news


def _share_of(run: Run, session: Session[Any], history: History) -> Callable[[ToolResult], bool]:
    """Among runs at once, as with a sub-agent, each takes its own, and the oldest the rest."""
    readers = vars(session).setdefault("_toolrt_readers", WeakKeyDictionary())
    readers[run] = is_own = _made_in(history)
    for ended in [each for each in readers if each.has_ended and each is not run]:
        del readers[ended]
    is_oldest = next(iter(readers)) is run
    return lambda r: is_own(r) or (is_oldest and not any(has(r) for has in readers.values()))


def _made_in(history: History) -> Callable[[ToolResult], bool]:
    known = cache(history.call_ids)
    return lambda result: (result.parent or result.call_id) in known()
