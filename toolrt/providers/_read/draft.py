"""A call whose arguments are still arriving."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from toolrt import ToolCall

_TOKENS = re.compile(r'\\.?|["{}]', re.DOTALL)


def as_text(arguments: object) -> str:
    """Give arguments as JSON text, which some servers have decoded already."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def as_arguments(arguments: object) -> str | dict[str, Any] | None:
    """Give arguments in a form that the runtime takes. It is the one to refuse a non-object."""
    return arguments if arguments is None or isinstance(arguments, dict) else as_text(arguments)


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
        """Whether the object has closed, and is more than the `{}` that may be a placeholder."""
        return self.is_closed() and bool(self.text.strip("{} \t\r\n"))

    def call(self, *, incomplete: bool = False) -> ToolCall:
        return ToolCall(self.name, self.text or None, self.call_id, incomplete)
