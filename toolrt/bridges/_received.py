"""One run of a framework's agent, and the results that it has been given.

A run that fails, or is dropped, returns no history, although its tools have had their effects. Its
results then go back to their sessions. Each bridge tells a `Run` how its framework's run has ended.
"""

from collections import defaultdict
from collections.abc import Container, Hashable
from functools import cache
from typing import Any, Protocol

from toolrt import Runtime, Session, ToolResult, Turn


class History(Protocol):
    """A framework's messages."""

    def call_ids(self) -> Container[str | None]: ...

    def end(self) -> str:
        """Name the present end of the history, as a result's `after`."""

    def holds(self, result: ToolResult) -> bool:
        """Whether the result is there, later than the point that its `after` names."""


class Run:
    """`outer` is the run that this one is a part of, as a sub-agent's is."""

    def __init__(self, outer: "Run | None" = None) -> None:
        self.turns: defaultdict[Hashable, Turn] = defaultdict(Turn)  # The current ones.
        self.has_ended = False
        self._outer = outer
        self._given: defaultdict[Session[Any], list[ToolResult]] = defaultdict(list)

    def give(self, session: Session[Any], result: ToolResult, after: str) -> None:
        """Note a result that is about to enter the history, at the point that `after` names."""
        if self.has_ended:
            session.put_back([result])
            return
        result.after = after
        if not isinstance(session, Runtime):  # Its users' models may use the same call ids.
            self._given[session].append(result)

    def commit(self) -> None:
        """The results so far are in a history that outlives this run."""
        if self._outer is not None:
            for session, results in self._given.items():
                self._outer._given[session] += results
        self._given.clear()

    def end(self) -> None:
        """Put back the results that have not been committed."""
        self.has_ended = True
        for session, results in self._given.items():
            session.put_back(results)
        self._given.clear()


def take_news(session: Session[Any], history: History, run: Run | None = None) -> list[ToolResult]:
    """Take a session's updates, for a run if one has begun, and give those that a history lacks."""
    if isinstance(session, Runtime):  # Other users' results stay.
        known = cache(history.call_ids)
        return session.take_updates(
            lambda result: result.after is None and (result.parent or result.call_id) in known()
        )
    news = []
    for result in session.take_updates():
        # The host may have kept the messages of the run that put it back.
        if (after := result.after) is None or not history.holds(result):
            news.append(result)
            after = history.end()
        if run is not None:
            run.give(session, result, after)
    return news
