"""Validates against Python types, through pydantic."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic_core import CoreSchema, ValidationError

from toolrt._arguments.core_schema import compile_validator
from toolrt._arguments.faults import MAX_FAULTS, InvalidArguments, fault
from toolrt._arguments.parse import parse_object
from toolrt._arguments.repair import repair
from toolrt._arguments.shape import Outline, Schema

__all__ = ["TypedParameters"]

# Longer text may hold so many faults that listing them all would take seconds.
_SHORT = 4096


class TypedParameters:
    """A model, dataclass or TypedDict, or the parameters of a function."""

    def __init__(self, core: CoreSchema, schema: Schema, *, is_signature: bool) -> None:
        self.schema = schema
        self.outline = Outline(schema)
        self._core = core
        self._is_signature = is_signature
        self._thorough = compile_validator(core, is_signature=is_signature, fail_fast=False)

    @cached_property
    def _hasty(self) -> Callable[[str], Any]:
        return compile_validator(self._core, is_signature=self._is_signature, fail_fast=True)

    def validate(self, text: str) -> Any:
        data, text = parse_object(text)
        check = self._thorough if len(text) <= _SHORT else self._hasty
        try:
            return check(text)
        except ValidationError as error:
            failure = error
        if repaired := repair(data, self.outline):
            try:
                return check(repaired[1])
            except ValidationError as error:
                failure = error
        errors = failure.errors(include_url=False, include_context=False, include_input=False)
        raise InvalidArguments(*(fault(e["loc"], e["msg"]) for e in errors[:MAX_FAULTS]))
