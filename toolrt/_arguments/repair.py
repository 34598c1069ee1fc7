"""Mends the slips that models make, where the schema leaves them only one meaning."""

from typing import Any

from pydantic_core import to_json

from toolrt._arguments.faults import InvalidArguments
from toolrt._arguments.parse import MAX_DEPTH, parse, parse_object, refuse_rounding
from toolrt._arguments.shape import Choices, Outline, join, narrow

__all__ = ["decode", "repair"]

# Past this, a float may not be the integer that was written.
_EXACT = 2**53
# After this many values that cannot be mended, the rest is not worth the time.
_HOPELESS = 1000


def repair(
    data: dict[str, Any], outline: Outline, *, has_decimals: bool = False
) -> tuple[dict[str, Any], str] | None:
    """Give the mended object and its JSON text, or None if there was nothing to mend."""
    mended = _Mender(has_decimals).mend(data, outline.root, MAX_DEPTH)
    if mended is data:
        return None
    text = to_json(mended).decode()
    # Decoding a field may have taken the whole past the depth limit, if there is room for that.
    return parse_object(text) if len(text) > 2 * MAX_DEPTH else (mended, text)


def decode(text: str) -> Any:
    """Give the number, boolean, array or object that a string spells, or else the string."""
    spelled = text.strip()
    if spelled.lower() in ("true", "false"):
        return spelled.lower() == "true"
    if not spelled or spelled[0] not in "-0123456789[{":
        return text
    try:
        return parse(spelled)
    except InvalidArguments:
        return text


class _Mender:
    """One pass over a value. Each method gives the value itself if it is unchanged."""

    def __init__(self, has_decimals: bool) -> None:
        self._has_decimals = has_decimals
        self._misfits = 0

    def mend(self, value: Any, choices: Choices, depth: int) -> Any:
        if self._misfits > _HOPELESS:
            return value
        if not _fits(value, choices):
            converted = _convert(value, choices)
            if converted is value or not _fits(converted, choices):
                self._misfits += 1
                return value
            if self._has_decimals and type(converted) in (dict, list):
                refuse_rounding(value.strip())
            value = converted
        kind = type(value)
        if (kind is not dict and kind is not list) or not value or not depth:
            return value
        if len(choices) > 1:
            choices = tuple(shape for shape in choices if kind in shape.types)
        if kind is dict:
            return self._mend_object(value, narrow(choices, value), depth - 1)
        return self._mend_array(value, choices, depth - 1)

    def _mend_object(self, value: dict[str, Any], shapes: Choices, depth: int) -> dict[str, Any]:
        mended = {}
        changed = False
        for key, item in value.items():
            choices = join(s.member(key) for s in shapes) if shapes[1:] else shapes[0].member(key)
            if item is None and not _fits(None, choices) and _is_optional(key, shapes):
                changed = True
            else:
                mended[key] = new = self.mend(item, choices, depth)
                changed = changed or new is not item
        return mended if changed else value

    def _mend_array(self, value: list[Any], shapes: Choices, depth: int) -> list[Any]:
        places, prefix = shapes[0].items, shapes[0].prefix
        if len(shapes) > 1:
            prefix = max(shape.prefix for shape in shapes)
            places = [join(s.items[min(i, s.prefix)] for s in shapes) for i in range(prefix + 1)]
        mended = []
        changed = False
        for index, item in enumerate(value):
            new = self.mend(item, places[index if index < prefix else prefix], depth)
            mended.append(new)
            changed = changed or new is not item
        return mended if changed else value


def _convert(value: Any, choices: Choices) -> Any:
    if type(value) is str:
        value = decode(value)
    if type(value) is float and value.is_integer() and abs(value) < _EXACT:
        return value if _fits(value, choices) else int(value)
    return value


def _fits(value: Any, choices: Choices) -> bool:
    kind = type(value)
    for shape in choices:
        # Where only certain words are allowed, "3" is not a real string.
        if kind in shape.types and (kind is not str or not shape.values or value in shape.values):
            return True
    return False


def _is_optional(key: str, shapes: Choices) -> bool:
    return any(key in shape.declared and key not in shape.required for shape in shapes)
