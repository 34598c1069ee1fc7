"""A call whose arguments are still arriving, and the forms that arguments take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from toolrt import ToolCall, Turn, portable_name

_TOKENS = re.compile(r'\\.?|["{}]', re.DOTALL)
_NEXT_OBJECT = re.compile(r"\}\s*\{")
_SPACE = re.compile(r"\s*")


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


def canonical(arguments: object) -> str:
    """Give text that is the same for the same arguments. In Python, `True` would equal 1."""
    decoded = as_object(arguments)
    return as_text(arguments) if decoded is None else json.dumps(decoded, sort_keys=True)


def is_empty(arguments: object) -> bool:
    """Whether arguments are blank or `{}`, which some servers send ahead of the real ones."""
    return not (arguments.strip("{} \t\r\n") if isinstance(arguments, str) else arguments)


def one_object(text: str) -> str:
    """Undo what servers make of one object: they send it twice, or beside a `{}`."""
    if not _NEXT_OBJECT.search(text):
        return text
    drafts, at, decoder = [], 0, json.JSONDecoder()
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            start, at = at, decoder.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            return text
        drafts.append(Draft("", "", [text[start:at]]))
    first, *others = [draft for draft in drafts if not is_empty(draft.text)] or drafts
    return first.text if all(map(first.is_like, others)) else text


def name_for_history(call: ToolCall) -> str:
    """Give a call's name as servers take it: they check a history's names as they do a tool's."""
    return call.name if portable_name(call.name) == call.name else portable_name(call.bare_name)


def for_history(call: ToolCall) -> dict[str, Any]:
    """Give a call's arguments as an object: servers refuse a history with anything else there."""
    decoded = {} if call.incomplete else as_object(call.arguments)
    if decoded is None:  # The model copies what it sees succeed, so show what was understood.
        decoded = call.read_arguments()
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
        return self.name == other.name and canonical(self.text) == canonical(other.text)

    def call(self, turn: Turn, *, incomplete: bool = False) -> ToolCall:
        return ToolCall(self.name, self.text or None, self.call_id, incomplete, turn=turn)
