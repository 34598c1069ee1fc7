"""Validates against Python types, through pydantic.

pydantic tries every member of an untagged union in full, so a recursive one doubles the work at
each level, valid or not. And each fault carries its own copies of the path and of the input. So
where arguments could keep it busy for seconds, the work is estimated first.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic_core import CoreSchema, PydanticCustomError, ValidationError, to_json

from toolrt._arguments.core_schema import compile_validator, has_decimals, unchecked_parameters
from toolrt._arguments.parse import (
    MAX_FAULTS,
    InvalidArguments,
    fault,
    parse_object,
    refuse_rounding,
    wanted_form,
)
from toolrt._arguments.repair import repair, unwrap
from toolrt._arguments.shape import Outline, Schema, listed, narrow
from toolrt._arguments.shortcuts import with_shortcuts

# Past either, there may be so many faults that pydantic would take seconds to list them.
_SHORT_TEXT = 4096
_SMALL_EFFORT = 1000
# With more values than this, even a few faults are dear: each one copies them.
_MANY_VALUES = 20_000
# pydantic puts the name of a union's member in the path. These name only its own machinery.
_MACHINERY = re.compile(r"function-(?:before|after|wrap|plain)\[")
_WANTED = {
    "list_type": list, "set_type": list, "frozen_set_type": list, "tuple_type": list,
    "string_type": str,
}  # fmt: skip
_REFERENCE = re.compile(r'"\$ref":"#/\$defs/([^"]+)"')
# The unit of effort is one step of a fault's path. These weights come from measurement.
_ALLOWANCE = 500_000
_ALLOWANCE_PER_CHARACTER = 3
_TRY = 4


class TypedParameters:
    """A model, dataclass or TypedDict, or the parameters of a function.

    `validate` may take a shortcut for clean arguments. All others go to `validate_in_full`.
    """

    def __init__(self, core: CoreSchema, schema: Schema, *, is_signature: bool) -> None:
        self.schema = schema
        self.outline = Outline(schema, checks_formats=True)
        self.has_decimals = has_decimals(core)
        self._is_recursive = _is_recursive(schema)
        # The model chooses a dict's keys, and so the length of the path in each fault below one.
        self._has_dicts = "$defs" in schema and b'"additionalProperties":{' in to_json(schema)
        self._compile = partial(compile_validator, core, is_signature=is_signature)
        self._thorough = self._compile(faults="all").validate_json
        self._schema_checks = _schema_checks(schema, unchecked_parameters(core))
        self.validate: Callable[[str], Any] = self.validate_in_full
        if not self._schema_checks:
            self.validate = with_shortcuts(core, self.validate, is_signature, _SHORT_TEXT)

    def validate_in_full(self, text: str) -> Any:
        data, text = parse_object(text)
        if self.has_decimals:
            refuse_rounding(text)
        if self.outline.is_silent_on_extras:
            data, text = unwrap(data, text, self.outline, has_decimals=self.has_decimals)
        for may_repair in (True, False):
            faults = self._schema_faults(data, text) if self._schema_checks else []
            error = None
            if not faults:
                check = self._choose(data, text)
                try:
                    return check(text)
                except ValidationError as refusal:
                    error = refusal
            repaired = may_repair and repair(data, self.outline, has_decimals=self.has_decimals)
            if not repaired:
                break
            data, text = repaired
        if error is not None:
            if check is not self._thorough:
                faults = self._explain(data, len(text))
                if not faults and check is not _too_costly:
                    faults = self._first_faults(text)
            faults = faults or _faults(error)
            del error  # Its traceback holds this frame.
        raise InvalidArguments(*faults)

    def _schema_faults(self, data: Any, text: str) -> list[str]:
        return [line for explain in self._schema_checks for line in explain(data, len(text))]

    def _choose(self, data: Any, text: str) -> Callable[[str], Any]:
        """Pick the most informative check that is sure to be quick."""
        is_short = len(text) <= _SHORT_TEXT
        effort: int | None = 0
        if self._is_recursive or (
            not is_short
            and (
                self._has_dicts or (_has_many_values(data, text) and self._explain(data, len(text)))
            )
        ):
            effort = _estimate_effort(data, text, self.schema, self.outline)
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
    return [
        fault(
            (step for step in each["loc"] if not _MACHINERY.search(str(step))),
            each["msg"] + wanted_form(each["input"], _WANTED.get(each["type"], object)),
        )
        for each in error.errors(include_url=False, include_context=False)[:MAX_FAULTS]
    ]


def _schema_checks(schema: Schema, names: set[str] | None) -> list[Callable[[Any, int], list[str]]]:
    """Compile the schemas of these parameters, or the whole schema, to be checked as raw ones."""
    if names == set():
        return []
    from toolrt._arguments.raw import RawParameters

    parts = [schema]
    if names is not None:
        properties, definitions = schema.get("properties", {}), schema.get("$defs", {})
        parts = [
            {"properties": {name: properties[name]}, "$defs": definitions}
            for name in properties
            if name in names
        ]
    checks = []
    for part in parts:
        with suppress(ValueError):  # What is not valid JSON Schema, such as `required=True`.
            checks.append(RawParameters(part).explain)
    return checks


def _is_recursive(schema: Schema) -> bool:
    definitions = schema.get("$defs", {})
    uses = {name: _REFERENCE.findall(to_json(body).decode()) for name, body in definitions.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _estimate_effort(data: Any, text: str, schema: Schema, outline: Outline) -> int | None:
    """Go everywhere that pydantic would, counting. Give None once the count is too high."""
    limit = _ALLOWANCE + _ALLOWANCE_PER_CHARACTER * len(text)
    values = text.count(",")
    effort = 0
    pending: list[tuple[Any, Any, int]] = [(schema, data, 1)]
    while pending:
        node, value, path_length = pending.pop()
        if not isinstance(node, dict):
            continue
        pending += [(branch, value, path_length) for branch in _tried(node, value, outline)]
        effort += _TRY
        if type(value) is list and node.get("type") == "array":
            # A collection stops at its first fault, but an object reports on every field.
            effort += len(value)
            leading, rest = node.get("prefixItems", ()), node.get("items")
            for index, item in enumerate(value):
                if item and type(item) in (dict, list):
                    below = leading[index] if index < len(leading) else rest
                    pending.append((below, item, path_length + 1))
        elif type(value) is dict and node.get("type") == "object":
            fields, rest = node.get("properties", {}), node.get("additionalProperties")
            if "properties" in node:
                missing = sum(key not in value for key in listed(node, "required"))
                effort += (len(value) + missing) * path_length
                effort += missing and missing * len(to_json(value)) // 4
            else:
                effort += len(value)
            for key, item in value.items():
                if item and type(item) in (dict, list):
                    pending.append((fields.get(key, rest), item, path_length + 1 + len(key) // 32))
        # A union's members that fail may each copy all that is below them, at every level.
        if effort > limit or values * path_length // 5 > limit:
            return None
    return effort


def _tried(node: Schema, value: Any, outline: Outline) -> Iterator[Any]:
    if "$ref" in node:
        yield outline.resolve(node["$ref"])
    yield from node.get("anyOf", ())
    if "oneOf" in node and type(value) is dict:  # A tagged union tries one member.
        likely = narrow(outline.choices([node]), value)[0]
        yield from (part for part in likely.parts if "properties" in part)
