"""A second opinion on a call's arguments, which shares no code with the runtime's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic_core import to_jsonable_python


class Sent:
    """Arguments as they were sent."""

    def __init__(self, arguments: Any) -> None:
        self.raw = dict(arguments) if isinstance(arguments, Mapping) else arguments

    @cached_property
    def data(self) -> dict[str, Any] | None:
        """The one whole object that a generous reader finds, if there is one."""
        value = self.raw.decode(errors="replace") if isinstance(self.raw, bytes) else self.raw
        while isinstance(value, str):
            text = value.strip("\ufeff \t\r\n")
            if text.startswith("```"):
                text = text.strip("`").lstrip("jsonJSON").strip()
            try:
                value = json.loads(text or "null")
            except (ValueError, RecursionError):
                return None
        return {} if value is None else value if isinstance(value, dict) else None

    def same(self, other: Sent) -> bool | None:
        """Whether the two are the same arguments. None where one could argue."""
        if alike(self.raw, other.raw):
            return True
        return None if self.data == other.data else False


def alike(one: Any, other: Any) -> bool | None:
    """None where Python and JSON disagree, as about `1` and `True`."""
    equal = bool(one == other)
    if repr(one) == repr(other):
        return equal or None
    return equal if equal == (_canonical(one) == _canonical(other)) else None


def _canonical(value: Any) -> str:
    plain = to_jsonable_python(value, fallback=repr, bytes_mode="hex")
    return json.dumps(plain, sort_keys=True)
