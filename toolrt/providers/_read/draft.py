"""A call whose arguments are still arriving, and the forms that arguments take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from toolrt import ToolCall, Turn

_TOKENS = re.compile(r'\\.?|["{}]', re.DOTALL)


def as_text(arguments: object) -> str:
    """Give arguments as JSON text, which some servers have decoded already."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def as_arguments(arguments: object) -> str | dict[str, Any] | None:
    """Give arguments in a form that the runtime takes. It is the one to refuse a non-object."""
    return arguments if arguments is None or isinstance(arguments, dict) else as_text(arguments)


def as_object(arguments: object) -> dict[str, Any] | None:
    """Give the JSON object that arguments are or spell, or None."""
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        except (TypeError, ValueError):
            return None
    return {} if arguments is None else arguments if isinstance(arguments, dict) else None


def is_empty(arguments: object) -> bool:
    """Whether arguments are blank or `{}`, which some servers send ahead of the real ones."""
    return not (arguments.strip("{} \t\r\n") if isinstance(arguments, str) else arguments)


def for_history(call: ToolCall) -> dict[str, Any]:
    """Give a call's arguments as an object: servers refuse a history with anything else there."""
    decoded = {} if call.incomplete else as_object(call.arguments)
    return {"unparsed": call.arguments} if decoded is None else decoded


def text_for_history(call: ToolCall) -> str:
    """Like `for_history`, as text. Sound text is kept as it was written, for prompt caches."""
    text = call.arguments
    if isinstance(text, str) and not call.incomplete and as_object(text):
        return text
    return json.dumps(for_history(call))


def as_one_turn(calls: list[ToolCall]) -> list[ToolCall]:
    """Let the calls of one response know each other, however they are submitted."""
    if len(calls) < 2:
        return calls
    turn = Turn()
    return [ToolCall(c.name, c.arguments, c.call_id, c.incomplete, turn=turn) for c in calls]


@dataclass(slots=True)
class Draft:
    call_id: str
    name: str
    fragments: list[str] = field(default_factory=list)
    # How far `is_closed` has read, and what it found. No fragment is read twice.
    _read: int = 0
    _depth: int | None = None  # None before the first brace.
    _in_string: bool = False
    _escape: str = ""  # A backslash that ended the last fragment.

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    def is_closed(self) -> bool:
        """Whether the object's last brace has come. Judging what it holds is the runtime's job."""
        unread = self._escape + "".join(self.fragments[self._read :])
        self._read, self._escape = len(self.fragments), ""
        for token in _TOKENS.findall(unread):
            if token == '"':
                self._in_string = not self._in_string
            elif token == "\\":
                self._escape = token
            elif token in ("{", "}") and not self._in_string:
                self._depth = (self._depth or 0) + (1 if token == "{" else -1)
        return self._depth == 0 and not self._in_string

    def is_whole(self) -> bool:
        """Whether the object has closed, and is more than a placeholder."""
        return self.is_closed() and not is_empty(self.text)

    def is_like(self, other: "Draft") -> bool:
        """Whether both have one name and the same arguments, however those are spaced."""
        if self.name != other.name:
            return False
        mine = as_object(self.text)
        # Compared as text, because in Python `True` equals 1.
        return self.text == other.text or (
            mine is not None and _canonical(mine) == _canonical(as_object(other.text))
        )

    def call(self, turn: Turn, *, incomplete: bool = False) -> ToolCall:
        return ToolCall(self.name, self.text or None, self.call_id, incomplete, turn=turn)


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True)
