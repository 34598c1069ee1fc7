"""A shortcut for short arguments to the commonest signatures: scalars, or lists of them.

Their types already rule out deep nesting and numbers that are not finite. That leaves a repeated
key as the one thing to look for, so pydantic can read clean text straight into the arguments.
"""

import re
from collections.abc import Callable
from typing import Any

from pydantic_core import ValidationError

from toolrt._arguments.core_schema import compile_validator
from toolrt._arguments.records import is_plain_field, is_scalar

__all__ = ["with_flat_shortcut"]

_IMMUTABLE = (bool, int, float, str, type(None))
# Every key ends like this, and few of the colons in a string do.
_KEY_END = re.compile(r'"\s*+:')


def with_flat_shortcut(
    core: Any, validate: Callable[[str], Any], validate_long: Callable[[str], Any], max_length: int
) -> Callable[[str], Any] | None:
    """Give a function equal to both of these, or None if the signature is not flat."""
    if core["type"] != "typed-dict":
        return None
    fields = {}
    defaults = dict.fromkeys(core["fields"])  # Every name, to keep the signature's order.
    for name, field in core["fields"].items():
        schema = field["schema"]
        if _has_plain_default(schema):
            defaults[name] = schema["default"]
            field = {**field, "schema": schema["schema"], "required": False}
        if not is_plain_field(field) or not _is_flat(field["schema"]):
            return None
        fields[name] = field
    without_defaults: Any = {**core, "fields": fields}
    # An unknown key shows in the count of colons too, which is cheaper than pydantic's search.
    check = compile_validator(
        without_defaults, is_signature=True, faults="few", unknown_keys="ignore"
    ).validate_json
    total = len(fields)

    def validate_flat(text: str) -> Any:
        if len(text) > max_length:
            return validate_long(text)
        try:
            sent = check(text)
        except ValidationError:
            pass
        else:
            keys = len(sent)
            if keys == text.count(":") or keys == len(_KEY_END.findall(text)):
                return sent if keys == total else defaults | sent
        return validate(text)

    return validate_flat


def _has_plain_default(schema: Any) -> bool:
    plain = schema.keys() - {"metadata"} == {"type", "schema", "default"}
    return bool(plain and type(schema["default"]) in _IMMUTABLE)


def _is_flat(schema: Any) -> bool:
    if schema["type"] == "nullable":
        return _is_flat(schema["schema"])
    if schema["type"] == "list":
        return "items_schema" in schema and _is_flat(schema["items_schema"])
    return is_scalar(schema)
