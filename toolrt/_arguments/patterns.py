"""Keeps a regular expression from holding up the event loop.

Most patterns run in linear time, and need nothing from here. One with a lookaround or a
backreference needs an engine that backtracks, as Python's always does, and a running match cannot
be stopped. So the longer the string, the fewer times the match may backtrack. A string that needs
more is refused as too long to check, never passed unchecked.
"""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Literal, ParamSpec, TypeVar

import jsonschema_rs
from pydantic_core import PydanticCustomError, PydanticKnownError, to_json

from toolrt._arguments.parse import InvalidArguments, fault

P = ParamSpec("P")
R = TypeVar("R")

_TOO_LONG = "A string is too long to check against its pattern. Send less"
# Each backtrack may read the whole string again. This many take a few tenths of a second.
_CHARACTERS_TO_READ = 2**25
_MAX_BACKTRACKS = 2**20
_MAX_SECONDS = 0.25  # Of CPU time, for all the strings of one check together.
_BACKTRACKS = re.compile(r"\(\?<?[=!]|\\[1-9k]")
_REPEATED_GROUP = re.compile(r"\)[*+{]")
_PYTHON_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}

_deadline: ContextVar[list[float]] = ContextVar("toolrt pattern deadline")
"""When the check in progress must end. It is emptied once a string could not be checked."""


def compile_options(schema: dict[str, Any]) -> dict[str, Any]:
    """Give the options for jsonschema-rs that bound a schema's patterns, if any needs it."""
    if not _BACKTRACKS.search(to_json(schema).decode()):
        return {}
    # The keyword does not cover `patternProperties`, and keys are short.
    for_keys = jsonschema_rs.FancyRegexOptions(backtrack_limit=1000)
    return {"keywords": {"pattern": _PatternKeyword}, "pattern_options": for_keys}


def time_limit(check: Callable[P, R]) -> Callable[P, R]:
    """Make a check that was compiled with those options raise if it could not finish.

    A keyword can only say that a value is invalid, which `not` would turn into valid.
    """

    def limited(*args: P.args, **kwargs: P.kwargs) -> R:
        token = _deadline.set(deadline := [time.thread_time() + _MAX_SECONDS])
        try:
            answer = check(*args, **kwargs)
        finally:
            _deadline.reset(token)
        if not deadline:
            raise InvalidArguments(fault((), _TOO_LONG))
        return answer

    return limited


class _PatternKeyword:
    """JSON Schema's `pattern`, in the form that jsonschema-rs takes a custom keyword."""

    def __init__(self, parent: dict[str, Any], pattern: Any, path: object) -> None:
        self._pattern = pattern
        self._max_length = parent.get("maxLength")
        self._is_linear = not _BACKTRACKS.search(pattern)
        self._plain = _compile(pattern, "ecma262", _MAX_BACKTRACKS)

    def validate(self, value: Any) -> None:
        if type(value) is not str or (self._max_length and len(value) > self._max_length):
            return  # `maxLength` refuses it.
        if self._is_linear:
            matches: bool | None = self._plain.is_valid(value)
        else:
            deadline = _deadline.get()
            in_time = deadline and time.thread_time() < deadline[0]
            matches = _search(self._pattern, "ecma262", value) if in_time else None
            if matches is None:
                deadline.clear()
        if not matches:
            raise ValueError(f'Input does not match "{self._pattern}"')


def python_pattern_guard(node: dict[str, Any]) -> Callable[[Any], Any] | None:
    """Give a check to run before a pydantic string whose pattern is for Python's `re`.

    `re` takes longest over a string that does not match, so a bounded engine looks first.
    """
    compiled = re.compile(node["pattern"])
    flags = "".join(letter for flag, letter in _PYTHON_FLAGS.items() if compiled.flags & flag)
    pattern = f"(?{flags}){compiled.pattern}" if flags else compiled.pattern
    try:
        _compile(pattern, "engine", _MAX_BACKTRACKS)
    except ValueError:  # Its syntax is Python's alone.
        return None

    def guard(value: Any) -> Any:
        # `re` is quick enough on a few letters, and pydantic checks the length first.
        if type(value) is str and 16 < len(value) <= node.get("max_length", len(value)):
            # pydantic may strip it first, and to `re`, `$` matches before a last line break.
            forms = {value, value.strip(), value.removesuffix("\n")}
            found = {_search(pattern, "engine", form) for form in forms}
            if found == {False}:
                raise PydanticKnownError("string_pattern_mismatch", {"pattern": compiled.pattern})
            if True not in found:
                raise PydanticCustomError("pattern_effort", _TOO_LONG)
        return value

    return None if compiled.flags & re.ASCII else guard


def _search(pattern: str, syntax: Literal["ecma262", "engine"], text: str) -> bool | None:
    """Whether the text has a match, or None if finding out would take too long."""
    backtracks = min(_MAX_BACKTRACKS, _CHARACTERS_TO_READ >> len(text).bit_length())
    # A lookaround that is repeated may read on from every character, without backtracking once.
    if len(text) > backtracks and _REPEATED_GROUP.search(pattern) and _BACKTRACKS.search(pattern):
        return None
    error = next(_compile(pattern, syntax, max(backtracks, 1)).iter_errors(text), None)
    if error is None:
        return True
    return False if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern) else None


@lru_cache(maxsize=1024)
def _compile(
    pattern: str, syntax: Literal["ecma262", "engine"], backtracks: int
) -> jsonschema_rs.Validator:
    options = jsonschema_rs.FancyRegexOptions(backtrack_limit=backtracks, syntax=syntax)
    return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options, mask="Input")
