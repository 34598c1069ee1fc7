"""A shortcut for arguments made only of scalars, lists and records, however long they are.

Such types run none of the user's validators, and read parsed data just as they read JSON text.
So the text is parsed once, and a fault refers to the input instead of copying it. The types also
bound the depth and rule out numbers that are not finite. If every colon in the text belongs to a
key that they declare, then no key was repeated and no value went unchecked.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from pydantic_core import from_json

from toolrt._arguments.core_schema import compile_validator
from toolrt._arguments.parse import has_colons, refuse_ambiguity

__all__ = ["is_plain_field", "is_scalar", "with_records_shortcut"]

_KeyCounter: TypeAlias = Callable[[list[Any]], int]
"""Counts the declared keys in some valid values of one type. A whole column at a time is quick."""

_SCALARS = {"bool", "date", "datetime", "enum", "float", "int", "literal", "str", "time", "uuid"}
# With one of these, the user's code runs, or a number that is not finite may get through.
_SPECIAL = (
    "allow_inf_nan", "coerce_numbers_to_str", "custom_init", "extras_keys_schema", "extras_schema",
    "missing", "post_init", "root_model",
)  # fmt: skip


class _NotPlain(Exception):
    pass


def with_records_shortcut(
    core: Any, validate: Callable[[str], Any], *, is_signature: bool
) -> Callable[[str], Any]:
    """Give a function equal to `validate`, and quicker if the types allow."""
    try:
        count_keys = _Counters().of(core)
    except _NotPlain:
        return validate
    assert count_keys is not None
    check = compile_validator(core, is_signature=is_signature, faults="few").validate_python

    def validate_records(text: str) -> Any:
        try:
            data = from_json(text, allow_inf_nan=False)
            args = check(data)
        except (ValueError, TypeError):
            pass  # Handled below, so that this error is not kept as the context of a refusal.
        else:
            if not has_colons(text, count_keys([data])):
                refuse_ambiguity(text, data)
            return args
        return validate(text)

    return validate_records


def is_scalar(node: Any) -> bool:
    infinite = any(member.value in (math.inf, -math.inf) for member in node.get("members", ()))
    return node["type"] in _SCALARS and not infinite and not _is_special(node)


def is_plain_field(field: Any) -> bool:
    """Whether a field is read from the key of its own name, and fails if that value is wrong."""
    recovers = field["schema"].get("on_error", "raise") != "raise"
    return not recovers and "validation_alias" not in field and field.get("init", True)


def _is_special(node: Any) -> bool:
    return any(map(node.get, _SPECIAL)) or any(map(node.get("config", {}).get, _SPECIAL))


class _Counters:
    """Builds the counters of one core schema. A type that holds no keys has None."""

    def __init__(self) -> None:
        self._unvisited: dict[str, Any] = {}
        self._built: dict[str, _KeyCounter | None] = {}

    def of(self, node: Any) -> _KeyCounter | None:
        if is_scalar(node):
            return None
        # A strict class takes an object from JSON text, but only an instance from Python.
        if _is_special(node) or node.get("config", {}).get("strict"):
            raise _NotPlain
        match node["type"]:
            case "definitions":
                self._unvisited = {each["ref"]: each for each in node["definitions"]}
                return self.of(node["schema"])
            case "definition-ref":
                return self._of_reference(node["schema_ref"])
            case "model" | "dataclass":
                return self.of(node["schema"])
            case "nullable":
                inner = self.of(node["schema"])
                return inner and (lambda values: inner(list(filter(None, values))))
            case "list" if "items_schema" in node:
                each = self.of(node["items_schema"])
                return each and (lambda lists: each(list(chain.from_iterable(lists))))
            case "typed-dict" | "model-fields":
                return self._of_record(node["fields"])
            case "dataclass-args":
                return self._of_record({field["name"]: field for field in node["fields"]})
        raise _NotPlain

    def _of_reference(self, ref: str) -> _KeyCounter | None:
        if ref in self._unvisited:
            self._built[ref] = self.of(self._unvisited.pop(ref))
        if ref not in self._built:  # It is recursive, so it does not bound the depth.
            raise _NotPlain
        return self._built[ref]

    def _of_record(self, fields: dict[str, Any]) -> _KeyCounter:
        always = 0
        columns = []
        for name, field in fields.items():
            if not is_plain_field(field):
                raise _NotPlain
            schema = field["schema"]
            if schema.get("default_factory", list) not in (list, dict):  # It would run twice.
                raise _NotPlain
            has_default = schema["type"] == "default"
            below = self.of(schema["schema"] if has_default else schema)
            is_required = field.get("required", field["type"] != "typed-dict-field")
            if below or has_default or not is_required:
                columns.append((name, below))
            else:
                always += 1
        return partial(_count_in_records, always, columns)


def _count_in_records(
    always: int, columns: list[tuple[str, _KeyCounter | None]], records: list[Any]
) -> int:
    count = always * len(records)
    for name, below in columns:
        column = [record[name] for record in records if name in record]
        count += len(column) + (below(column) if below and column else 0)
    return count
