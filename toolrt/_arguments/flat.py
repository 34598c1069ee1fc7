"""A shortcut for the commonest signatures, whose parameters are scalars or lists of them.

Their types already rule out deep nesting and numbers that are not finite. That leaves a repeated
key as the one thing to look for, so clean text needs parsing only once.
"""

from collections.abc import Callable
from typing import Any

from pydantic_core import ValidationError

from toolrt._arguments.core_schema import compile_validator

__all__ = ["with_shortcut"]

_SCALARS = {"bool", "enum", "float", "int", "literal", "str"}
_IMMUTABLE = (bool, int, float, str, type(None))


def with_shortcut(
    core: Any, validate: Callable[[str], Any], max_length: int
) -> Callable[[str], Any]:
    """Give a function equal to `validate`, and quicker if the signature allows."""
    if core["type"] != "typed-dict":
        return validate
    fields = {}
    defaults = dict.fromkeys(core["fields"])
    for name, field in core["fields"].items():
        schema = field["schema"]
        if _has_plain_default(schema):
            defaults[name] = schema["default"]
            field = {**field, "schema": schema["schema"], "required": False}
        if not _is_flat(field["schema"]):
            return validate
        fields[name] = field
    without_defaults: Any = {**core, "fields": fields}
    # An unknown key shows in the count of colons too, which is cheaper than pydantic's search.
    check = compile_validator(
        without_defaults, is_signature=True, faults="few", unknown_keys="ignore"
    )

    def validate_flat(text: str) -> Any:
        if len(text) <= max_length:
            try:
                sent = check(text)
            except ValidationError:
                pass
            else:
                if len(sent) == text.count(":"):
                    return sent if len(sent) == len(defaults) else defaults | sent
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
    # An enum's `_missing_` is the user's code, which may accept anything.
    return (
        schema["type"] in _SCALARS and not schema.get("allow_inf_nan") and not schema.get("missing")
    )
