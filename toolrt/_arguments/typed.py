"""Validates against Python types, through pydantic."""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from pydantic_core import CoreSchema, PydanticCustomError, ValidationError

from toolrt._arguments.core_schema import compile_validator, has_decimals
from toolrt._arguments.effort import can_be_costly, estimate_effort
from toolrt._arguments.faults import MAX_FAULTS, InvalidArguments, fault
from toolrt._arguments.flat import with_flat_shortcut
from toolrt._arguments.parse import parse_object, refuse_rounding
from toolrt._arguments.records import with_records_shortcut
from toolrt._arguments.repair import repair
from toolrt._arguments.shape import Outline, Schema

__all__ = ["TypedParameters"]

# Past either, there may be so many faults that pydantic would take seconds to list them.
_SHORT_TEXT = 4096
_SMALL_EFFORT = 1000
# With more values than this, even a few faults are dear: each one copies them.
_MANY_VALUES = 20_000
# pydantic puts the name of a union's member in the path. These name only its own machinery.
_MACHINERY = re.compile(r"function-(?:before|after|wrap|plain)\[")


class TypedParameters:
    """A model, dataclass or TypedDict, or the parameters of a function.

    `validate` may take a shortcut for clean arguments. All others go to `validate_in_full`.
    """

    def __init__(self, core: CoreSchema, schema: Schema, *, is_signature: bool) -> None:
        self.schema = schema
        self.outline = Outline(schema)
        self.has_decimals = has_decimals(core)
        self._can_be_costly = can_be_costly(schema)
        self._compile = partial(compile_validator, core, is_signature=is_signature)
        self._thorough = self._compile(faults="all").validate_json
        in_full = self.validate_in_full
        self.validate = with_records_shortcut(core, in_full, is_signature=is_signature)
        if is_signature and (flat := with_flat_shortcut(core, in_full, self.validate, _SHORT_TEXT)):
            self.validate = flat

    def validate_in_full(self, text: str) -> Any:
        data, text = parse_object(text)
        if self.has_decimals:
            refuse_rounding(text)
        for may_repair in (True, False):
            check = self._choose(data, text)
            try:
                return check(text)
            except ValidationError as error:
                repaired = may_repair and repair(data, self.outline, has_decimals=self.has_decimals)
                if not repaired:
                    faults = _faults(error)
                    break
                data, text = repaired
        if check is _too_costly:
            faults = self._explain(data, len(text)) or faults
        elif check is not self._thorough:
            faults = self._explain(data, len(text)) or self._first_faults(text) or faults
        raise InvalidArguments(*faults)

    def _choose(self, data: Any, text: str) -> Callable[[str], Any]:
        """Pick the most informative check that is sure to be quick."""
        is_short = len(text) <= _SHORT_TEXT
        effort: int | None = 0
        if self._can_be_costly or (
            not is_short and _has_many_values(data, text) and self._explain(data, len(text))
        ):
            effort = estimate_effort(data, text, self.schema, self.outline)
        if effort is None:
            return _too_costly
        return self._thorough if is_short and effort <= _SMALL_EFFORT else self._silent

    def _first_faults(self, text: str) -> list[str]:
        """Find what the schema cannot show, such as the complaint of a user's validator."""
        try:
            self._brief(text)
        except ValidationError as error:
            return _faults(error)
        return []

    @cached_property
    def _silent(self) -> Callable[[str], Any]:
        return self._compile(faults="none").validate_json

    @cached_property
    def _brief(self) -> Callable[[str], Any]:
        return self._compile(faults="few").validate_json

    @cached_property
    def _explain(self) -> Callable[[Any, int], list[str]]:
        from toolrt._arguments.raw import RawParameters

        try:
            return RawParameters(self.schema).explain
        except ValueError:  # A model may put anything in its schema.
            return lambda data, size: []


def _has_many_values(data: dict[str, Any], text: str) -> bool:
    nests = len(data) > _MANY_VALUES or any(type(value) in (list, dict) for value in data.values())
    return nests and text.count(",") > _MANY_VALUES


def _too_costly(text: str) -> Any:
    problem = PydanticCustomError("effort", "Too complex to check. Send less, or nest it less")
    raise ValidationError.from_exception_data("", [{"type": problem, "input": None}])


def _faults(error: ValidationError) -> list[str]:
    errors = error.errors(include_url=False, include_context=False, include_input=False)
    return [
        fault((step for step in each["loc"] if not _MACHINERY.search(str(step))), each["msg"])
        for each in errors[:MAX_FAULTS]
    ]
