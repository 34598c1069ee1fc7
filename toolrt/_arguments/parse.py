"""From whatever the host passed to one JSON object that has exactly one meaning.

`as_text` bounds the size, `parse_object` reads the text, and `InvalidArguments` says why not.

pydantic's parser is fast, but it reads 1e999 as infinity and keeps the last of a repeated key.
Both show when the value is written out again, so only suspect text is parsed a second time.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Context, Decimal
from itertools import islice
from typing import Any, TypeAlias

from pydantic_core import from_json, to_json

from toolrt._log import printable

MAX_DEPTH = 200
MAX_FAULTS = 10

Path: TypeAlias = tuple[str | int, ...]

_TOO_DEEP = f"Nested too deep: the limit is {MAX_DEPTH} levels"
_FENCE = re.compile(r"(`{3,}+|~{3,}+)[a-zA-Z0-9]*+(.*)", re.DOTALL)
_MAX_WRAPPERS = 4
_ESCAPED_COLON = "\\u003"  # Without the last digit, which may be in either case.
# Between colons this far apart, `str.find` is quicker than `str.count`: up to twenty times.
_SPARSE = 500
# A float keeps any 15 digits, unless the exponent is extreme.
_MAY_ROUND = re.compile(r"[0-9.]{16}|[eE][-+]?[0-9]{3}")
_KINDS = {list: "an array", str: "a string", bool: "a boolean", int: "a number", float: "a number"}
# A string is always matched whole, even one with no end, so that nothing inside it is respelled.
_TOKEN = re.compile(
    r"""
    "(?:[^"\\]++|\\.)*+"?
    | '(?P<single_quoted>(?:[^'\\]++|\\.)*+)(?P<end>'?)
    | [\[{]\s*+,
    | (?P<trailing_comma>,)(?=\s*+[\]}])
    | \b(?:True|False|None)\b
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.DOTALL)
_ESCAPE_OR_BREAK = re.compile(r"\\.|[\n\r\t]", re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BREAKS = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
# Between double quotes `\'` stays invalid: it may be the shell's or SQL's, backslash and all.
# Between single ones `\/` is made invalid: Python keeps that backslash, and JavaScript drops it.
_QUOTES = {'"': '\\"', "\\'": "'", "\\/": "\\?"}


class InvalidArguments(Exception):
    """The body must not run. `faults` holds up to ten lines such as "city: Field required"."""

    def __init__(self, *faults: str) -> None:
        self.faults = list(islice(dict.fromkeys(faults), MAX_FAULTS))
        super().__init__(*self.faults)

    def __str__(self) -> str:
        return "; ".join(self.faults)


def fault(path: Iterable[str | int], problem: str) -> str:
    """Give one bounded, printable line: `stops[2].city: Field required`."""
    steps = [f"[{s}]" if isinstance(s, int) else "." + (_shorten(s, 60) or '""') for s in path]
    place = "".join(steps).removeprefix(".") or "arguments"
    return f"{_shorten(place, 150)}: {_shorten(problem, 300)}"


def wanted_form(value: Any, kind: type) -> str:
    """Give the end of a fault that shows a lone value as an array, or a number as a string."""
    if kind is list and type(value) in (str, int, float, bool):
        # Text that opens like an array is a broken one, not an item.
        is_item = type(value) is not str or (
            len(value) <= 60 and not value.lstrip().startswith("[")
        )
        return f", such as {to_json([value]).decode()}" if is_item else ""
    if kind is str and type(value) in (int, bool):
        return f', such as "{to_json(value).decode()}"'
    # A float has lost its spelling: 1.10 may be a version.
    return ", in quotes" if kind is str and type(value) is float else ""


def _shorten(text: str, limit: int) -> str:
    """Escape control characters, and cut out the middle of what is too long."""
    if len(text) <= limit and text.isprintable():
        return text
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = printable(text)
    if len(text) <= limit:
        return text
    kept = (limit - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def as_text(arguments: object, max_bytes: int) -> str:
    """Give the arguments as text, which is yet to be parsed.

    Raises:
        InvalidArguments: They are over `max_bytes` in UTF-8, or cannot be JSON text.
    """
    # An ASCII character takes one byte and none takes over four, so most text needs no measuring.
    if type(arguments) is str and len(arguments) * (1 if arguments.isascii() else 4) <= max_bytes:
        return arguments
    if arguments is None:
        return "{}"
    try:
        if isinstance(arguments, str):
            encoded = arguments[: max_bytes + 1].encode()
        elif isinstance(arguments, (bytes, bytearray, memoryview)):
            encoded = bytes(arguments[: max_bytes + 1])
        else:
            encoded = to_json(arguments, fallback=_as_builtin)
            if b"*" in encoded and b"**********" in encoded:
                # pydantic writes this in place of a secret. The standard encoder refuses one.
                encoded = json.dumps(arguments, ensure_ascii=False, default=_as_builtin).encode()
        if len(encoded) <= max_bytes:
            return encoded.decode()
    except UnicodeError as error:
        raise InvalidArguments(fault((), f"Not valid UTF-8 text: {error.args[-1]}")) from None
    except Exception as error:
        problem = "Not JSON: a value has no JSON form, holds itself, or is nested too deep"
        raise InvalidArguments(fault((), problem)) from error
    raise InvalidArguments(fault((), f"Too large: the limit is {max_bytes} bytes"))


def _as_builtin(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence):
        return list(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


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


def parse(text: str) -> tuple[Any, str]:
    """Give the value of any JSON text, and the text in strict JSON."""
    try:
        try:
            data = from_json(text)
        except ValueError as error:
            if str(error).startswith("EOF"):  # No spelling mends text that is cut off.
                raise
            text = _TOKEN.sub(_respell, text)
            data = from_json(text)
    except TypeError:
        raise InvalidArguments(fault((), "Not valid UTF-8 text: a lone surrogate")) from None
    except ValueError as error:
        raise InvalidArguments(fault((), _describe(str(error)))) from None
    refuse_ambiguity(text, data)
    return data, text


def _respell(token: re.Match[str]) -> str:
    """Write Python's quotes and constants, a trailing comma or a raw line break as JSON would.

    Nothing is added or closed, so what was cut off stays cut off, and the one parser still
    applies every limit.
    """
    text = token[0]
    if token["trailing_comma"]:
        return " "
    if (inside := token["single_quoted"]) is not None:
        text = '"' + _swap(_ESCAPE_OR_QUOTE, _QUOTES, inside) + ('"' if token["end"] else "")
    return _swap(_ESCAPE_OR_BREAK, _BREAKS, text) if text[0] == '"' else _CONSTANTS.get(text, text)


def _swap(pattern: re.Pattern[str], spellings: dict[str, str], text: str) -> str:
    return pattern.sub(lambda match: spellings.get(match[0], match[0]), text)


def _unwrap(text: str) -> tuple[dict[str, Any], str]:
    data: Any = text
    for layer in range(_MAX_WRAPPERS):
        text = _without_fence(data.removeprefix("\ufeff").strip())
        if layer and text != "null" and text[:1] not in '{"':
            break  # An ordinary string, not JSON that was encoded twice.
        data, text = parse(text) if text else (None, text)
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


def _is_flat_and_clear(text: str, data: dict[str, Any]) -> bool:
    """A shortcut: an object of scalars can be checked without writing it out again."""
    quoted = 0
    for value in data.values():
        kind = type(value)
        if kind is str:
            quoted += value.count(":") if ":" in value else 0
        elif kind is list or kind is dict or (kind is float and not math.isfinite(value)):
            return False
    # If each other colon belongs to a key of its own, no key is repeated.
    return not (quoted and _ESCAPED_COLON in text) and has_colons(text, len(data) + quoted)


def has_colons(text: str, count: int) -> bool:
    """Whether text that has at least so many colons has no more."""
    if len(text) <= (count + 1) * _SPARSE:
        return text.count(":") == count
    position = -1
    for _ in range(count + 1):
        position = text.find(":", position + 1)
    return position < 0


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


def refuse_rounding(text: str) -> None:
    """Refuse valid JSON with a number that a float cannot keep: a `Decimal` is read through one."""

    def read(digits: str) -> float:
        is_kept = Decimal(digits, Context(traps=[])) == Decimal(repr(float(digits)))
        return 0 if is_kept else math.nan

    if _MAY_ROUND.search(text):
        path = _find_non_finite(json.loads(text, parse_float=read, parse_int=str))
        if path is not None:
            raise InvalidArguments(fault(path, "Too many digits for a number. Send it as a string"))


def _find_non_finite(value: Any) -> Path | None:
    if type(value) is float:
        return None if math.isfinite(value) else ()
    if type(value) is dict or type(value) is list:
        for step, item in value.items() if type(value) is dict else enumerate(value):
            if (path := _find_non_finite(item)) is not None:
                return (step, *path)
    return None
