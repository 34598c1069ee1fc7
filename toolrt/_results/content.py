"""Turns what a body returned into text and media parts."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import SchemaSerializer, core_schema

from toolrt._results.media import Media
from toolrt._results.messages import Messages

# A bare NaN is not JSON, and null would hide it.
_serializer = SchemaSerializer(core_schema.any_schema(), {"ser_json_inf_nan": "strings"})


def render(value: Any, messages: Messages) -> tuple[str, tuple[Media, ...]]:
    """Give the content and the parts for a value. Raises if it cannot be serialised."""
    if isinstance(value, str):
        return str.__str__(value), ()
    parts: list[Media] = []
    encoded = _encode(value, messages, parts)
    if parts:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str | Media) for item in items):  # Captions read best as prose.
            lines = json.loads(encoded)
            return lines if isinstance(lines, str) else "\n".join(lines), tuple(parts)
    return encoded.decode(), tuple(parts)


def to_data(value: Any) -> Any:
    """Give a value as plain JSON data, or None if it has no JSON form."""
    if isinstance(value, str):
        return value
    try:
        return json.loads(_encode(value, Messages(), []))
    except Exception:
        return None


def _encode(value: Any, messages: Messages, parts: list[Media]) -> bytes:
    def stand_in(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        if not isinstance(item, Media):
            raise TypeError(f"a {type(item).__qualname__} has no JSON form")
        parts.append(item)
        return messages.say("attachment", kind=item.kind, mime_type=item.mime_type)

    return _serializer.to_json(value, by_alias=True, fallback=stand_in)
