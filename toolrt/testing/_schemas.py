"""Arguments from a tool's schema.

hypothesis-jsonschema reads draft 7 without recursion, so the schema is first put in that form.
"""

from __future__ import annotations

import math
from datetime import timedelta
from functools import reduce
from typing import Any
from urllib.parse import unquote

from pydantic_core import to_jsonable_python

from toolrt._extras import requires_extra
from toolrt.testing._scenario import AnyTool

with requires_extra("testing"):
    from hypothesis import strategies as st
    from hypothesis_jsonschema import from_schema

_MAX_RECURSION = 2
_SPARE_ITEMS = 4  # Long lists cost time, and make no race likelier.
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_ONE = {
    "items", "additionalItems", "contains", "additionalProperties", "propertyNames",
    "not", "if", "then", "else",
}  # fmt: skip
_SEVERAL = {"allOf", "anyOf", "oneOf", "items"}
_BY_NAME = {"properties", "patternProperties"}
_DROPPED = {"$defs", "definitions", "$schema", "$id", "default", "examples", "discriminator"}
_FORMATS: dict[str, st.SearchStrategy[Any]] = {
    "uuid": st.uuids(),
    "uuid4": st.uuids(version=4),
    "duration": st.timedeltas(timedelta(0), timedelta(days=999)),
}


def from_parameters(tool: AnyTool) -> st.SearchStrategy[Any]:
    root = tool.json_schema
    if tool.on_duplicate == "confirm":  # The scenario decides when to confirm.
        del root["properties"]["confirm_duplicate"]
    return _strategy(_draft7(root, root, ()))


def _strategy(schema: Any) -> st.SearchStrategy[Any]:
    """Build plain containers once.

    hypothesis-jsonschema works out an object's fields anew on every draw, which for a nested
    model is slow enough to fail Hypothesis's health check.
    """
    keywords = schema.keys() - {"title", "description"} if isinstance(schema, dict) else None
    match schema:
        case {"type": "object", "properties": fields, "additionalProperties": False} if (
            keywords and keywords <= _OBJECT and set(schema.get("required", ())) <= fields.keys()
        ):
            optional = {name: _strategy(each) for name, each in fields.items()}
            required = {name: optional.pop(name) for name in schema.get("required", ())}
            return st.fixed_dictionaries(required, optional=optional)
        case {"type": "array", "items": dict(item)} if keywords and keywords <= _ARRAY:
            if not (items := _strategy(item)).is_empty:
                least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
                return st.lists(items, min_size=least, max_size=min(most, least + _SPARE_ITEMS))
        case {"anyOf": branches} if keywords == {"anyOf"}:
            return st.one_of([_strategy(each) for each in branches])
    formats = {name: values.map(to_jsonable_python) for name, values in _FORMATS.items()}
    return from_schema(schema, custom_formats=formats)


def _draft7(schema: Any, root: dict[str, Any], within: tuple[str, ...], close: bool = True) -> Any:
    """`within` lists the references being expanded. `close` forbids keys that are not declared."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: value for key, value in schema.items() if key not in _DROPPED}
    if isinstance(reference := schema.pop("$ref", None), str):
        if within.count(reference) >= _MAX_RECURSION:
            return False
        target = _resolve(reference, root)
        merged = target | schema if isinstance(target, dict) else target
        return _draft7(merged, root, (*within, reference), close)
    if "prefixItems" in schema:
        schema["additionalItems"] = schema.get("items", True)
        schema["items"] = schema.pop("prefixItems")
    if {"type": "string"} in (branches := schema.get("anyOf", ())) and any(
        map(_is_number, branches)
    ):
        # How pydantic describes a `Decimal`. Next to no text is one.
        others = [each for each in branches if each != {"type": "string"}]
        schema["anyOf"] = [_amount(each) if _is_number(each) else each for each in others]
    combined = not schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "if"})
    declared = schema.get("properties")
    if close and not combined and declared is not None:  # noqa: SIM102
        if set(schema.get("required", ())) <= declared.keys():
            schema.setdefault("additionalProperties", False)
    for key, value in schema.items():
        if key in _BY_NAME:
            schema[key] = {name: _draft7(each, root, within) for name, each in value.items()}
        elif key in _SEVERAL and isinstance(value, list):
            alone = key != "allOf" and declared is None
            schema[key] = [_draft7(each, root, within, alone) for each in value]
        elif key in _ONE:
            schema[key] = _draft7(value, root, within, key in ("items", "additionalProperties"))
    return schema


def _is_number(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "number"


def _amount(number: dict[str, Any]) -> dict[str, Any]:
    """Keep to few digits, as a schema does not show `max_digits` or `decimal_places`."""
    low = number.get("minimum", number.get("exclusiveMinimum", -math.inf))
    high = number.get("maximum", number.get("exclusiveMaximum", math.inf))
    if high - low < 1:
        return number
    middle = min(max(low, 0), high)
    near = {"minimum": max(low, middle - 999), "maximum": min(high, middle + 999)}
    return number if "multipleOf" in number else number | near | {"multipleOf": 0.25}


def _resolve(reference: str, root: dict[str, Any]) -> Any:
    if reference != "#" and not reference.startswith("#/"):
        raise ValueError(f"Cannot follow $ref {reference!r}. Pass a strategy in `arguments`.")
    path = (
        unquote(part).replace("~1", "/").replace("~0", "~") for part in reference.split("/")[1:]
    )
    return reduce(lambda node, key: node[int(key) if isinstance(node, list) else key], path, root)
