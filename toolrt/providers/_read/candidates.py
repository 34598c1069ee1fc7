"""Reads Gemini's generateContent, whole and streamed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from toolrt import ToolCall
from toolrt.providers._ids import Ids
from toolrt.providers._read.draft import as_arguments
from toolrt.providers._read.fields import Shape, get, has

_SHAPE = Shape("gemini", "a generateContent response with candidates[].content.parts")
_ENDED_WELL = ("", "STOP", "FINISH_REASON_UNSPECIFIED")
_OUT_OF_TOKENS = ("MAX_TOKENS", "CONTINUATION")
_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\['([^'\\]*)'\]|\["([^"\\]*)"\]""")


def parse(response: object, *, candidate: int = 0) -> list[ToolCall]:
    """Give the calls of one candidate. One without an id gets one that `render` leaves out."""
    stream = Stream(candidate=candidate)
    stream._ids = Ids(get(response, "responseId"))
    return stream.feed(response) + stream.close()


@dataclass(slots=True)
class _Call:
    call_id: str
    name: str
    arguments: Any
    strings: dict[str, list[str]] = field(default_factory=dict)  # Unfinished ones, by JSON path.
    broken: bool = False  # A path could not be followed, so a value is missing.

    def call(self, *, incomplete: bool) -> ToolCall:
        return ToolCall(self.name, as_arguments(self.arguments), self.call_id, incomplete)


class Stream:
    """Collects the calls of one streamed response.

    A call arrives whole, except from Vertex AI with `streamFunctionCallArguments`, which sends
    one value at a time under its JSON path.
    """

    def __init__(self, *, candidate: int = 0) -> None:
        self._candidate = candidate
        self._ids = Ids()
        self._open: _Call | None = None
        self._cut_off: list[ToolCall] = []

    def feed(self, event: object) -> list[ToolCall]:
        """Take a chunk, and give the calls that are now known to be complete."""
        ready = []
        for position, candidate in enumerate(_candidates(event)):
            if (_SHAPE.index(candidate, "index") or position) != self._candidate:
                continue
            reason = _SHAPE.text(candidate, "finishReason")
            parts = _SHAPE.records(_SHAPE.record(candidate, "content"), "parts")
            for number, part in enumerate(parts, 1):
                function = _SHAPE.record(part, "functionCall")
                if function is None or not (done := self._add(function)):
                    continue
                spared = reason in _OUT_OF_TOKENS and number < len(parts)
                if (reason in _ENDED_WELL or spared) and not (done.broken or done.strings):
                    ready.append(done.call(incomplete=False))
                else:
                    self._cut_off.append(done.call(incomplete=True))
        return ready

    def close(self) -> list[ToolCall]:
        """Give the calls that are left. They were cut off or refused, and are `incomplete`."""
        self._give_up()
        rest, self._cut_off = self._cut_off, []
        return rest

    def _add(self, function: object) -> _Call | None:
        """Take a `functionCall`, and give the call if this is the end of it."""
        name = _SHAPE.text(function, "name")
        if self._open is None or (name and name != self._open.name):
            self._give_up()
            self._open = _Call(self._ids.take(_SHAPE.text(function, "id")), name, None)
        call = self._open
        if (arguments := get(function, "args")) is not None:
            call.arguments = arguments
        for piece in _SHAPE.records(function, "partialArgs"):
            _apply(call, piece)
        if get(function, "willContinue"):
            return None
        self._open = None
        return call

    def _give_up(self) -> None:
        if self._open:
            self._cut_off.append(self._open.call(incomplete=True))
            self._open = None


def _candidates(event: object) -> Sequence[Any]:
    if found := _SHAPE.records(event, "candidates"):
        return found
    # A blocked prompt has none, and neither has a chunk that only counts tokens.
    bare = has(event, "promptFeedback") or (
        has(event, "usageMetadata") and not has(event, "toolCall")
    )
    return _SHAPE.records(event, "candidates", required=not bare)


def _apply(call: _Call, piece: object) -> None:
    path = _SHAPE.text(piece, "jsonPath")
    if (number := get(piece, "numberValue")) is not None:
        # Every number is a double here, and an integer parameter should get an int.
        value = int(number) if isinstance(number, float) and number.is_integer() else number
    elif get(piece, "stringValue") is not None or path in call.strings:
        call.strings.setdefault(path, []).append(_SHAPE.text(piece, "stringValue"))
        if get(piece, "willContinue"):
            return
        value = "".join(call.strings.pop(path))
    else:
        value = get(piece, "boolValue")  # None stands for `nullValue`.
    try:
        call.arguments = _put(call.arguments, path, value)
    except (LookupError, TypeError):
        call.broken = True


def _put(root: Any, path: str, value: object) -> Any:
    matches = list(_STEP.finditer(path))
    if not matches or "$" + "".join(match[0] for match in matches) != path:
        raise LookupError(path)
    top = [root]
    parent: Any = top
    key: str | int = 0
    for match in matches:
        step = int(match[2]) if match[2] else match[match.lastindex or 0]
        if parent[key] is None:
            parent[key] = [] if isinstance(step, int) else {}
        parent, key = parent[key], step
        if isinstance(parent, dict) and isinstance(key, str):
            parent.setdefault(key, None)
        elif not isinstance(parent, list):
            raise TypeError(path)
        elif key == len(parent):
            parent.append(None)
    parent[key] = value
    return top[0]
