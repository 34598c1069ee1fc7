"""Reads JSON text that has exactly one meaning, and unwraps an object that came wrapped.

pydantic's parser is fast, but it reads 1e999 as infinity and keeps the last of a repeated key.
Both show when the value is written out again, so only suspect text is parsed a second time.
"""

import json
import math
import re
from decimal import Context, Decimal
from typing import Any

from pydantic_core import from_json, to_json

from toolrt._arguments.faults import InvalidArguments, Path, fault

__all__ = [
    "MAX_DEPTH",
    "has_colons",
    "parse",
    "parse_object",
    "refuse_ambiguity",
    "refuse_rounding",
]

MAX_DEPTH = 200

_TOO_DEEP = f"Nested too deep: the limit is {MAX_DEPTH} levels"
_FENCE = re.compile(r"(`{3,}+|~{3,}+)[a-zA-Z0-9]*+(.*)", re.DOTALL)
_MAX_WRAPPERS = 4
_ESCAPED_COLON = "\\u003"  # Without the last digit, which may be in either case.
# Between colons this far apart, `str.find` is quicker than `str.count`: up to twenty times.
_SPARSE = 500
# A float keeps any 15 digits, unless the exponent is extreme.
_MAY_ROUND = re.compile(r"[0-9.]{16}|[eE][-+]?[0-9]{3}")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", int: "a number", float: "a number"}


def parse_object(text: str) -> tuple[dict[str, Any], str]:
    """Give the object that was sent, and its JSON text without any wrapper."""
    try:
        data = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        data = None
    if type(data) is not dict:
        return _unwrap(text)
    refuse_ambiguity(text, data)
    return data, text


def parse(text: str) -> Any:
    """Give the value of any JSON text."""
    try:
        data = from_json(text)
    except TypeError:
        raise InvalidArguments(fault((), "Not valid UTF-8 text: a lone surrogate")) from None
    except ValueError as error:
        raise InvalidArguments(fault((), _describe(str(error)))) from None
    refuse_ambiguity(text, data)
    return data


def refuse_ambiguity(text: str, data: Any) -> None:
    """Refuse parsed text with a repeated key, a number that is not finite, or too many levels."""
    kind = type(data)
    if kind is int or kind is str or (kind is dict and _is_flat_and_clear(text, data)):
        return
    written = to_json(data)
    # A dropped key takes its colon with it. An escaped colon could make up the count.
    if written.count(b":") != text.count(":") or _ESCAPED_COLON in text:
        _refuse_repeats(text)
    if b"Infinity" in written or b"NaN" in written:
        path = _find_non_finite(data)
        if path is not None:
            raise InvalidArguments(fault(path, "Input should be a finite number"))
    if len(written) > 2 * MAX_DEPTH and (b"[]" in written or b"{}" in written):
        # The parser enforces the depth, but does not count an empty container.
        try:
            from_json(written.replace(b"[]", b"[0]").replace(b"{}", b"[0]"))
        except ValueError:
            raise InvalidArguments(fault((), _TOO_DEEP)) from None


def has_colons(text: str, count: int) -> bool:
    """Whether text that has at least so many colons has no more."""
    if len(text) <= (count + 1) * _SPARSE:
        return text.count(":") == count
    position = -1
    for _ in range(count + 1):
        position = text.find(":", position + 1)
    return position < 0


def refuse_rounding(text: str) -> None:
    """Refuse valid JSON with a number that a float cannot keep: a `Decimal` is read through one."""

    def read(digits: str) -> float:
        is_kept = Decimal(digits, Context(traps=[])) == Decimal(repr(float(digits)))
        return 0 if is_kept else math.nan

    if _MAY_ROUND.search(text):
        path = _find_non_finite(json.loads(text, parse_float=read, parse_int=str))
        if path is not None:
            raise InvalidArguments(fault(path, "Too many digits for a number. Send it as a string"))


def _unwrap(text: str) -> tuple[dict[str, Any], str]:
    data: Any = text
    for layer in range(_MAX_WRAPPERS):
        text = _without_fence(data.removeprefix("\ufeff").strip())
        if layer and text != "null" and text[:1] not in '{"':
            break  # An ordinary string, not JSON that was encoded twice.
        data = parse(text) if text else None
        if data is None:
            return {}, "{}"
        if type(data) is dict:
            return data, text
        if type(data) is not str:
            break
    raise InvalidArguments(fault((), f"Should be a JSON object, not {_KINDS[type(data)]}"))


def _without_fence(text: str) -> str:
    match = _FENCE.match(text)
    if match is None:
        return text
    fence, rest = match.groups()
    if not rest.endswith(fence):
        raise InvalidArguments(fault((), "Invalid JSON: the text does not end with its code fence"))
    # An empty fence stays, and fails: "```true```" must not pass for no arguments.
    return rest.removesuffix(fence).strip() or text


def _describe(problem: str) -> str:
    if problem.startswith("EOF"):
        return f"The JSON is cut off ({problem}). Send all of it again"
    if problem.startswith("trailing characters"):
        return f"Invalid JSON: {problem}. Send one object and nothing after it"
    if problem.startswith("recursion limit"):
        return _TOO_DEEP
    if "hex escape" in problem:
        return f"Invalid JSON: a \\u escape is a lone surrogate ({problem})"
    return f"Invalid JSON: {problem}"


def _is_flat_and_clear(text: str, data: dict[str, Any]) -> bool:
    """Clear an object of scalars without writing it out again, however long its strings are."""
    quoted = 0
    for value in data.values():
        kind = type(value)
        if kind is str:
            quoted += value.count(":") if ":" in value else 0
        elif kind is list or kind is dict or (kind is float and not math.isfinite(value)):
            return False
    # If each other colon belongs to a key of its own, no key is repeated.
    return not (quoted and _ESCAPED_COLON in text) and has_colons(text, len(data) + quoted)


def _refuse_repeats(text: str) -> None:
    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            for key, value in pairs:
                # Compared as text too, because Python holds true equal to 1.
                kept = built[key]
                if value is not kept and (value != kept or to_json(value) != to_json(kept)):
                    raise InvalidArguments(fault([key], "Sent twice, with different values"))
        return built

    # Integers stay as text here: the host may have lowered Python's limit on their digits.
    json.loads(text, object_pairs_hook=build, parse_int=lambda digits: (digits,))


def _find_non_finite(value: Any) -> Path | None:
    if type(value) is float:
        return None if math.isfinite(value) else ()
    if type(value) is dict or type(value) is list:
        for step, item in value.items() if type(value) is dict else enumerate(value):
            if (path := _find_non_finite(item)) is not None:
                return (step, *path)
    return None
