"""Writes a scenario's steps from a series of choices, whoever makes them.

Hypothesis shrinks towards the first option of each choice, so the plainest comes first. An option
that is listed twice is twice as likely. A step makes the same choices whatever came before it,
and counts back to an earlier call, so that deleting one step leaves the others as they were.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from toolrt.testing import _scenario as steps
from toolrt.testing._scenario import AnyTool, Call, Step

T = TypeVar("T")


class Pick(Protocol):
    def __call__(self, options: Sequence[T], /) -> T: ...


_KINDS = (
    *["call"] * 14, *["wait"] * 7, *["tick"] * 4, *["cancel"] * 2, *["turn"] * 2,
    "interrupt", "give up", "give up", "take", "ending",
)  # fmt: skip
_SECONDS = (1, None, None, None, None, None, 0.01, 0.1, 0.5, 2, 5, 60, 600)
_DAMAGE: Sequence[Callable[[Call, dict[str, Any], str], Call]] = (
    lambda call, data, text: replace(call, arguments=text),
    lambda call, data, text: replace(call, arguments=json.dumps(text)),
    lambda call, data, text: replace(call, arguments=f"```json\n{text}\n```"),
    lambda call, data, text: replace(call, arguments=text[:-1]),
    lambda call, data, text: replace(call, arguments=text + text),
    lambda call, data, text: replace(call, arguments=f"[{text}]"),
    lambda call, data, text: replace(call, arguments=dict(list(data.items())[1:])),
    lambda call, data, text: replace(call, arguments={key: [[]] for key in data}),
    lambda call, data, text: replace(call, incomplete=True),
    lambda call, data, text: replace(call, name=f"{call.name}_v2"),
)


class Writer:
    """Writes one scenario. It keeps the calls so far, so that later steps can refer to them.

    Args:
        pick: Chooses one of some options.
        arguments: Gives a tool fresh arguments. It is told those of an earlier call, if any.
    """

    def __init__(
        self,
        pick: Pick,
        arguments: Callable[[AnyTool, Any], Any],
        tools: Sequence[AnyTool],
        sessions: Sequence[str],
        forced_closes: bool,
    ) -> None:
        self._pick = pick
        self._arguments = arguments
        self._tools = tools
        self._sessions = sessions
        self._timeouts = (None, None, 0, 1) if forced_closes else (None,)
        self._sent: list[Call] = []  # Newest first.
        self._used: dict[str, list[Any]] = {tool.name: [] for tool in tools}  # Likewise.

    def step(self) -> Step:
        pick = self._pick
        kind = pick(_KINDS)
        if kind == "wait":
            return steps.Wait(pick(_SECONDS))
        if kind == "tick":
            return steps.Tick(pick((1, 1, 2, 2, 3, 4, 6)))
        if kind in ("cancel", "give up"):
            call = self._recent(self._sent) or Call("", id="c1", session=self._sessions[0])
            assert call.id is not None
            if kind == "give up":
                return steps.GiveUp(call.id, session=call.session)
            return steps.Cancel(call.id, session=pick([call.session] * 6 + [*self._sessions]))
        session = pick(self._sessions)
        if kind == "interrupt":
            return steps.Interrupt(session=session, background=pick((False, True)))
        if kind == "take":
            return steps.TakeUpdates(session=session)
        if kind == "ending":
            timeout = pick(self._timeouts)
            close = steps.Close(session=session, timeout=timeout)
            reopen = steps.Reopen(session=session)
            return pick((close, close, close, reopen, reopen, steps.Shutdown(timeout=timeout)))
        if kind == "turn":
            calls = [self._call(session) for _ in range(pick((2, 3, 4)))]
            return steps.CallAll([replace(c, session=steps.FIRST) for c in calls], session=session)
        via: Any = pick(("call",) * 5 + ("submit", "reply", "result"))
        call = self._call(session)
        return call if via == "call" else replace(call, via=via)

    def _call(self, session: str) -> Call:
        pick = self._pick
        twist = pick(("none",) * 15 + ("redelivery", "redelivery", "same id", "damage", "damage"))
        other = self._recent(self._sent) if twist in ("redelivery", "same id") else None
        tool = pick(self._tools)
        used = self._used[tool.name]
        earlier = self._recent(used)
        arguments = self._arguments(tool, earlier)
        if pick((False, True)) and used:
            arguments = earlier
        used.insert(0, arguments)
        confirmations = (None, None, None, True, True, "false")
        confirmation = pick(confirmations) if tool.on_duplicate == "confirm" else None
        if confirmation and isinstance(arguments, dict):
            arguments = {**arguments, "confirm_duplicate": confirmation}
        call = Call(
            tool.name,
            arguments,
            id=other.id if other else f"c{len(self._sent) + 1}",
            approved=pick((True, True, True, None, False)) if tool.needs_approval else None,
            session=session,
        )
        if twist == "damage" and isinstance(arguments, dict):
            call = pick(_DAMAGE)(call, arguments, json.dumps(arguments))
        elif twist == "redelivery" and other:
            call = replace(other, session=session)
        self._sent.insert(0, call)
        return call

    def _recent(self, newest_first: Sequence[T]) -> T | None:
        back = self._pick((0, 0, 1, 2, 3))
        return newest_first[back % len(newest_first)] if newest_first else None
