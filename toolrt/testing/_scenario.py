"""A scenario as plain data. Its `repr` is the Python that builds it."""

import keyword
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from toolrt import Tool
from toolrt.testing._steps import InSession, Step

AnyTool: TypeAlias = Tool[Any, Any, Any]
Tools: TypeAlias = Iterable[AnyTool] | Mapping[str, AnyTool]
Sessions: TypeAlias = int | Mapping[str, Mapping[str, Any]]


class Scenario:
    """Some tools, and what a host does with them.

    Args:
        sessions: How many there are (`s1`, `s2` and so on), or a mapping from their labels to
            the options of `Runtime.session`. The label is the id, unless the options give one.
    """

    def __init__(self, tools: Tools, steps: Iterable[Step], *, sessions: Sessions = 1) -> None:
        self.tools = named(tools)
        self._keyed = isinstance(tools, Mapping)
        self.steps = list(steps)
        self.sessions = labelled(sessions)
        for step in self.steps:
            if not isinstance(step, Step):
                raise TypeError(f"A step is a Call, a Wait or the like, not {step!r}")
            if isinstance(step, InSession) and step.session not in self.sessions:
                raise ValueError(f"{step!r} needs a session among {list(self.sessions)}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scenario):
            return NotImplemented
        return (self.tools, self.steps, self.sessions) == (other.tools, other.steps, other.sessions)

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
        counted = self.sessions == labelled(len(self.sessions))
        sessions = len(self.sessions) if counted else self.sessions
        end = "])" if sessions == 1 else f"], sessions={sessions!r})"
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


def _is_variable(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
