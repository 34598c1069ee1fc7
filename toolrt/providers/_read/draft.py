"""A call whose arguments are still arriving."""

import json
from dataclasses import dataclass, field
from typing import Any

from toolrt import ToolCall


def as_text(arguments: object) -> str:
    """Give arguments as JSON text, which some servers have decoded already."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def as_arguments(arguments: object) -> str | dict[str, Any] | None:
    """Give arguments in a form that the runtime takes. It is the one to refuse a non-object."""
    return arguments if arguments is None or isinstance(arguments, dict) else as_text(arguments)


def is_whole(text: str) -> bool:
    """Whether the text is a closed JSON object, which no later fragment can continue."""
    if not text.rstrip().endswith("}"):
        return False
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True


@dataclass(slots=True)
class Draft:
    call_id: str
    name: str
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.fragments)

    def call(self, *, incomplete: bool = False) -> ToolCall:
        return ToolCall(self.name, self.text or None, self.call_id, incomplete)
