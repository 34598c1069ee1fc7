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

from toolrt import ToolFlag
from toolrt.testing import _scenario as steps
from toolrt.testing._scenario import AnyTool, Call, Step

T = TypeVar("T")


class Pick(Protocol):
    def __call__(self, options: Sequence[T], /) -> T: ...


_KINDS = (
    *["call"] * 14, *["wait"] * 7, *["tick"] * 4, *["cancel"] * 2, *["turn"] * 2,
    "interrupt", "give up", "give up", "take", "ending",
)  # fmt: skip
_UPSETS = ("none", "none", "none", "delay", "delay", "close")
_STOPS = ("cancel", "interrupt", "give up") * 3  # Only a CANCELLABLE body would notice.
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
        crashes: bool,
    ) -> None:
        self._pick = pick
        self._arguments = arguments
        self._tools = tools
        self._sessions = sessions
        self._timeouts = (None, None, 0, 1) if forced_closes else (None,)
        self._kinds = _KINDS + ("crash",) * 2 * crashes
        self._seconds = _SECONDS[:-1] if crashes else _SECONDS  # A worker is never quite idle.
        self._upsets = _UPSETS + ("forced close",) * 3 * forced_closes + ("crash",) * 8 * crashes
        self._sent: list[Call] = []  # Newest first.
        self._used: dict[str, list[Any]] = {tool.name: [] for tool in tools}  # Likewise.

    def story(self) -> list[Step]:
        """A call meets trouble at one of its awaits, and is then sent again."""
        pick = self._pick
        tool = pick(self._tools)
        arguments = self._arguments(tool, None)
        for _ in range(2):  # A call that is answered from memory has no awaits.
            if tool.remember and arguments in self._used[tool.name]:
                arguments = self._arguments(tool, None)
        first = self._send(tool, arguments, pick(self._sessions))
        assert first.id is not None
        story: list[Step] = [first]
        if nth := pick((0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7)):
            story.append(steps.Reach(first.id, nth))
        story += self._upset(first.id, first.session, tool)
        story += pick(([], [], [], [steps.Tick(pick((1, 2, 3, 5)))]))
        story += self._repeats(first, tool, arguments)
        if pick((False, True)):  # And again, once it is over.
            story += pick(([], [steps.Reach(first.id)], [steps.Wait(pick((5, 90)))]))
            story += pick(([], [steps.TakeUpdates(session=first.session)]))
            story += self._repeats(first, tool, arguments)
        return story

    def _repeats(self, first: Call, tool: AnyTool, arguments: Any) -> list[Step]:
        """The same call, a redelivery, or one with some of its arguments; from any session."""
        pick, repeats = self._pick, list[Step]()
        for kinds in ("none", "alike"), ("none", "equal", "equal", "equal", "redelivery"):
            if (kind := pick(kinds)) == "none":
                continue
            session = pick(self._sessions)
            if kind == "redelivery":
                repeats.append(replace(first, session=session))
            elif kind == "equal":
                repeats.append(self._send(tool, arguments, session))
            else:
                other = pick(self._tools)
                repeats.append(self._send(other, self._arguments(other, arguments), session))
        return repeats

    def _upset(self, call_id: str, session: str, tool: AnyTool) -> list[Step]:
        upset = self._pick(self._upsets + _STOPS * (ToolFlag.CANCELLABLE in tool.flags))
        seconds = self._pick((60, 2))
        match upset:
            case "cancel":
                return [steps.Cancel(call_id, session=session)]
            case "interrupt":
                return [steps.Interrupt(session=session)]
            case "give up":
                return [steps.GiveUp(call_id, session=session)]
            case "delay":
                return [
                    steps.Delay(
                        call_id, tool.timeout if tool.timeout and tool.timeout < 10**6 else seconds
                    )
                ]
            case "close" | "forced close":
                timeout = None if upset == "close" else 0
                return [
                    steps.Close(session=session, timeout=timeout),
                    steps.Reopen(session=session),
                ]
            case "crash":
                return [steps.Crash(session=session)]
        return []

    def step(self) -> Step:
        pick = self._pick
        kind = pick(self._kinds)
        if kind == "wait":
            return steps.Wait(pick(self._seconds))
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
        if kind == "crash":
            return steps.Crash(session=session)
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
        call = self._send(tool, arguments, session)
        if twist == "damage" and isinstance(call.arguments, dict):
            call = pick(_DAMAGE)(call, call.arguments, json.dumps(call.arguments))
        elif other is not None:
            call = (
                replace(other, session=session)
                if twist == "redelivery"
                else replace(call, id=other.id)
            )
        self._sent[0] = call
        return call

    def _send(self, tool: AnyTool, arguments: Any, session: str) -> Call:
        pick = self._pick
        self._used[tool.name].insert(0, arguments)
        confirmations = (None, None, None, True, True, "false")
        confirmation = pick(confirmations) if tool.on_duplicate == "confirm" else None
        if confirmation and isinstance(arguments, dict):
            arguments = {**arguments, "confirm_duplicate": confirmation}
        approved = pick((True, True, True, None, False)) if tool.needs_approval else None
        call_id = f"c{len(self._sent) + 1}"
        self._sent.insert(
            0, Call(tool.name, arguments, id=call_id, approved=approved, session=session)
        )
        return self._sent[0]

    def _recent(self, newest_first: Sequence[T]) -> T | None:
        back = self._pick((0, 0, 1, 2, 3))
        return newest_first[back % len(newest_first)] if newest_first else None
