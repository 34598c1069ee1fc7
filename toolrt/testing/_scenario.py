"""A scenario and its steps, as plain data. Its `repr` is the Python that builds it.

A step checks its values when it is made. Later, the error would be taken for a broken promise.
"""

from __future__ import annotations

import keyword
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

from toolrt import Tool, ToolCall

AnyTool: TypeAlias = Tool[Any, Any, Any]
Tools: TypeAlias = Iterable[AnyTool] | Mapping[str, AnyTool]
Sessions: TypeAlias = int | Mapping[str, Mapping[str, Any]]
Via: TypeAlias = Literal["call", "submit", "reply", "result"]

FIRST = "s1"
_LONGEST_WAIT = 10**9  # Seconds. Past this, the virtual clock takes a program for stalled.


@dataclass(frozen=True, repr=False)
class Step:
    """One thing that a host does. Steps with no pause between them share a turn of the loop."""

    def __repr__(self) -> str:
        shown = [
            f"{field.name}={value!r}" if field.kw_only else repr(value)
            for field in sorted(fields(self), key=lambda field: field.name == "session")
            if (value := getattr(self, field.name)) != field.default or field.default is MISSING
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False, kw_only=True)
class InSession(Step):
    session: str = FIRST


@dataclass(frozen=True, repr=False)
class Call(InSession):
    """Send one call.

    Attributes:
        via: `call` awaits `session.call`. The others use `session.submit`, and then await
            nothing, the handle's `reply`, or its `result`.
    """

    name: str
    arguments: Any = None
    _: KW_ONLY
    id: str | None = None
    incomplete: bool = False
    approved: bool | None = None
    via: Via = "call"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A Call takes a tool's name, not {self.name!r}")
        if self.via not in get_args(Via):
            raise ValueError(f"via must be one of {get_args(Via)}, not {self.via!r}")
        request_of(self)


def request_of(call: Call) -> ToolCall:
    return ToolCall(call.name, call.arguments, call.id, call.incomplete, call.approved)


@dataclass(frozen=True, repr=False)
class CallAll(InSession):
    """Send one model turn. Their own `session` and `via` are not used."""

    calls: Sequence[Call]

    def __post_init__(self) -> None:
        if not isinstance(self.calls, Sequence) or not all(isinstance(c, Call) for c in self.calls):
            raise TypeError(f"CallAll takes a list of Call steps, not {self.calls!r}")


@dataclass(frozen=True, repr=False)
class Cancel(InSession):
    """Await `session.cancel(id)`."""

    id: str


@dataclass(frozen=True, repr=False)
class GiveUp(InSession):
    """Cancel the oldest task that is awaiting a call with this id."""

    id: str


@dataclass(frozen=True, repr=False, kw_only=True)
class Interrupt(InSession):
    """The user barges in."""

    background: bool = False


@dataclass(frozen=True, repr=False)
class TakeUpdates(InSession):
    """Call `session.take_updates()`."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Close(InSession):
    """Close the session."""

    timeout: float | None = None

    def __post_init__(self) -> None:
        _check_timeout(self.timeout)


@dataclass(frozen=True, repr=False)
class Reopen(InSession):
    """Open the conversation again, as a client that reconnects. Later steps use this opening."""


@dataclass(frozen=True, repr=False)
class Crash(InSession):
    """Kill the session's worker, as `kill -9` does. A new one starts, and reopens its sessions."""


@dataclass(frozen=True, repr=False, kw_only=True)
class Shutdown(Step):
    """Close the runtime, or that of every worker."""

    timeout: float | None = None

    def __post_init__(self) -> None:
        _check_timeout(self.timeout)


@dataclass(frozen=True, repr=False)
class Wait(Step):
    """Let time pass: so many seconds, or else until the next timer is due."""

    seconds: float | None = None

    def __post_init__(self) -> None:
        if not _is_time(self.seconds, _LONGEST_WAIT):
            raise ValueError(f"Wait takes 0 to {_LONGEST_WAIT:,} seconds, not {self.seconds!r}")


@dataclass(frozen=True, repr=False)
class Tick(Step):
    """Let the event loop turn, while no time passes."""

    count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or self.count < 0:
            raise ValueError(f"Tick takes a whole number of turns, not {self.count!r}")


@dataclass(frozen=True, repr=False)
class Reach(Step):
    """Let time pass until the latest call with this id is at its nth await, or else has ended.

    Only an await that suspends the body counts. In a plain `def`, each `time.sleep` does.
    """

    id: str
    nth: int | None = None

    def __post_init__(self) -> None:
        if self.nth is not None and not (isinstance(self.nth, int) and self.nth > 0):
            raise ValueError(f"Reach counts awaits from 1, so it cannot take {self.nth!r}")


@dataclass(frozen=True, repr=False)
class Delay(Step):
    """Make the await that the latest call with this id is at take so much longer."""

    id: str
    seconds: float

    def __post_init__(self) -> None:
        if self.seconds is None or not _is_time(self.seconds, _LONGEST_WAIT):
            raise ValueError(f"Delay takes 0 to {_LONGEST_WAIT:,} seconds, not {self.seconds!r}")


def _check_timeout(timeout: object) -> None:
    if not _is_time(timeout, math.inf):
        raise ValueError(f"timeout must be None or at least zero, not {timeout!r}")


def _is_time(seconds: object, most: float) -> bool:
    return seconds is None or (isinstance(seconds, int | float) and 0 <= seconds <= most)


class Scenario:
    """Some tools, and what a host does with them.

    Args:
        sessions: How many there are (`s1`, `s2` and so on), or a mapping from their labels to
            the options of `Runtime.session`. The label is the id, unless the options give one.
        workers: How many runtimes there are, each with a coordinator on one store in memory.
            Sessions are dealt out to them, and a `Reopen` moves to the next. With 0 there is
            one runtime, which has a coordinator only if there is a `Crash`.
    """

    def __init__(
        self, tools: Tools, steps: Iterable[Step], *, sessions: Sessions = 1, workers: int = 0
    ) -> None:
        self.tools = named(tools)
        self._keyed = isinstance(tools, Mapping)
        self.steps = list(steps)
        self.sessions = labelled(sessions)
        self.workers = counted(workers) or int(any(isinstance(s, Crash) for s in self.steps))
        for step in self.steps:
            if not isinstance(step, Step):
                raise TypeError(f"A step is a Call, a Wait or the like, not {step!r}")
            if isinstance(step, InSession) and step.session not in self.sessions:
                raise ValueError(f"{step!r} needs a session among {list(self.sessions)}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scenario):
            return NotImplemented
        fields = "tools", "steps", "sessions", "workers"
        return all(getattr(self, field) == getattr(other, field) for field in fields)

    def __repr__(self) -> str:
        return self._around(f"{step!r}," for step in self.steps)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        for number, line in enumerate(repr(self).split("\n")):
            if number:
                printer.break_()
            printer.text(line)

    def _around(self, lines: Iterable[str]) -> str:
        names = [tool.name for tool in self.tools]
        by_name = not self._keyed and all(map(_is_variable, names))
        tools = f"[{', '.join(names)}]" if by_name else "tools"
        is_plain = self.sessions == labelled(len(self.sessions))
        sessions = len(self.sessions) if is_plain else self.sessions
        end = "]" if sessions == 1 else f"], sessions={sessions!r}"
        end += f", workers={self.workers})" if self.workers else ")"
        return "\n".join([f"Scenario({tools}, [", *(f"    {line}" for line in lines), end])


def named(tools: Tools) -> list[AnyTool]:
    """List the tools, giving each anonymous one its key."""
    if not isinstance(tools, Iterable):
        raise TypeError(f"A scenario takes a list or a mapping of tools, not {tools!r}")
    pairs = tools.items() if isinstance(tools, Mapping) else [(None, tool) for tool in tools]
    listed = []
    for key, tool in pairs:
        if not isinstance(tool, Tool):
            remedy = "Wrap it in tool()" if callable(tool) else "Of a toolset, pass its tools"
            raise TypeError(f"A scenario takes tools, not {tool!r}. {remedy}.")
        if not (tool.name or key) or (tool.name and key and tool.name != key):
            raise ValueError(f"Give {tool!r} one name: its own, or its key in a mapping.")
        listed.append(tool.replace(name=key) if key and not tool.name else tool)
    return listed


def labelled(sessions: Sessions) -> dict[str, Mapping[str, Any]]:
    if isinstance(sessions, int):
        sessions = {f"s{number + 1}": {} for number in range(sessions)}
    options = sessions.values() if isinstance(sessions, Mapping) else ()
    if not options or not all(isinstance(each, Mapping) for each in options):
        raise ValueError("sessions must be at least 1, or a mapping from labels to options")
    return dict(sessions)


def counted(workers: int) -> int:
    if not isinstance(workers, int) or workers < 0:
        raise ValueError(f"workers must be a whole number, or 0 for no store, not {workers!r}")
    return workers


def _is_variable(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
