"""What JSON Schema's keywords are: which hold subschemas, and which types they apply to."""

from collections.abc import Callable
from typing import Any, TypeAlias

Schema: TypeAlias = dict[str, Any]

_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "contentEncoding", "contentMediaType"},
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "array": {
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "required", "additionalProperties", "unevaluatedProperties"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("dependentRequired", "dependentSchemas"),
    },
}
TYPE_BOUND = set().union(*BY_TYPE.values())
UNIONS = ("anyOf", "oneOf")
ASSERTIONS = TYPE_BOUND | {*UNIONS, "allOf", "not", "if", "then", "else", "type", "enum", "const"}
# Annotations that tell the model something. Any other is dropped where it is not known.
HINTS = {"default", "format", "examples", "deprecated"}

_ONE = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "not", "if", "then", "else", "contentSchema"),
}
_MANY = {*UNIONS, "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def map_subschemas(node: Schema, change: Callable[[Any, str], Any]) -> Schema:
    """Copy a node, passing each subschema and its relative path through `change`.

    Going by position is what keeps a property called `type` or a default with a `$ref` intact.
    """
    copy = {}
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            value = {name: change(sub, f"/{key}/{name}") for name, sub in value.items()}
        elif (key in _MANY or key == "items") and isinstance(value, list):
            value = [change(sub, f"/{key}/{index}") for index, sub in enumerate(value)]
        elif key in _ONE:
            value = change(value, f"/{key}")
        copy[key] = value
    return copy


def types_of(node: Schema) -> list[str]:
    """Give the types that a node names, or that its values or its structure imply."""
    if "type" in node:
        return [node["type"]] if isinstance(node["type"], str) else list(node["type"])
    if values := values_of(node):
        names = list(dict.fromkeys(_TYPE_NAMES[type(value)] for value in values))
        return [name for name in names if name != "integer" or "number" not in names]
    if "properties" in node:
        return ["object"]
    return ["array"] if "items" in node or "prefixItems" in node else []


def values_of(node: Schema) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def take_types(node: Schema) -> list[Schema]:
    """Take a node's types and values out of it, as one alternative for each type."""
    types, values = types_of(node), values_of(node)
    for key in ("type", "enum", "const"):
        node.pop(key, None)
    branches: list[Schema] = []
    for name in types:
        kinds = ("integer", "number") if name == "number" else (name,)
        listed = [value for value in values or () if _TYPE_NAMES[type(value)] in kinds]
        if listed or values is None:
            branches.append({"type": name} | ({"enum": listed} if listed else {}))
    return branches
