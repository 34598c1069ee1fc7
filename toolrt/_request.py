"""A call as the model made it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Arguments: TypeAlias = str | bytes | Mapping[str, Any] | None


@dataclass(frozen=True, init=False)
class ToolCall:
    """One request to run a tool.

    Attributes:
        name: The tool's own name, or its portable spelling.
        arguments: JSON text, bytes or a mapping.
        call_id: The provider's id. One is generated if it is missing or empty.
        incomplete: The call was cut off or cancelled upstream, so it must not run.
        approved: A person's decision on a call that needs approval. Only the host sets it.
    """

    name: str
    arguments: Arguments = None
    call_id: str | None = None
    incomplete: bool = False
    approved: bool | None = None

    def __init__(
        self,
        name: str,
        arguments: Arguments = None,
        call_id: str | None = None,
        incomplete: bool = False,
        approved: bool | None = None,
        *,
        turn: Any = None,
    ) -> None:
        # A form field such as "no" is truthy, and must not pass for consent.
        if approved is not None and not isinstance(approved, bool):
            raise TypeError(f"approved must be True, False or None, not {approved!r}")
        # Written out, because the `__init__` of a frozen dataclass takes twice as long.
        fields = self.__dict__
        fields["name"] = name
        fields["arguments"] = arguments
        fields["call_id"] = call_id
        fields["incomplete"] = incomplete
        fields["approved"] = approved
        if turn is not None and approved is None:
            fields["_turn"] = turn

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_turn"}
