"""Tightens the validator that pydantic would build, without touching the user's own."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Literal

from pydantic.json_schema import WithJsonSchema
from pydantic_core import CoreSchema, PydanticCustomError, SchemaValidator, core_schema, to_json

# The keys under which a core schema keeps other schemas. The rest may hold user data.
_CHILDREN = {
    "arguments_schema", "choices", "definitions", "extras_keys_schema", "extras_schema", "fields",
    "items_schema", "json_schema", "keys_schema", "lax_schema", "python_schema", "schema", "steps",
    "strict_schema", "values_schema",
}  # fmt: skip
_COLLECTIONS = {
    "counter", "deque", "dict", "frozendict", "frozenset", "list", "ordered-dict", "set", "tuple",
}  # fmt: skip
# Below these, the user's own model or validator decides what to convert.
_USERS_OWN = {"chain", "dataclass", "function-before", "function-wrap", "model", "typed-dict"}
# The keywords of JSON Schema that can make a value invalid.
_DEMANDS = {
    "$ref", "additionalProperties", "allOf", "anyOf", "const", "contains", "dependentRequired",
    "dependentSchemas", "enum", "exclusiveMaximum", "exclusiveMinimum", "if", "items", "maxItems",
    "maxLength", "maxProperties", "maximum", "minItems", "minLength", "minProperties", "minimum",
    "multipleOf", "not", "oneOf", "pattern", "patternProperties", "prefixItems", "properties",
    "propertyNames", "required", "type", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
_NUMBER = re.compile(r"\s*[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*")


def compile_validator(
    core: CoreSchema,
    *,
    is_signature: bool,
    faults: Literal["all", "few", "none"],
    unknown_keys: Literal["forbid", "ignore"] = "forbid",
) -> SchemaValidator:
    """Give the validator of some parameters.

    `faults` is how many faults its errors list: from JSON text, each holds a copy of the input.
    `unknown_keys` applies to every object whose class has not set `extra` itself.
    """

    def tighten(node: Any, exact: bool, in_union: bool, config: dict[str, Any]) -> Any:
        """Copy a node. `exact` says that it is the signature's own, so nothing is converted."""
        if isinstance(node, list | tuple):
            return type(node)(tighten(item, exact, in_union, config) for item in node)
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if not isinstance(kind, str):  # Fields by name, or a union's members by tag.
            return {key: tighten(item, exact, in_union, config) for key, item in node.items()}
        is_root = is_signature and node is root
        below = exact and (is_root or kind not in _USERS_OWN)
        in_union = in_union or kind == "union"
        config = node.get("config", config)
        node = {
            k: tighten(v, below, in_union, config) if k in _CHILDREN else v for k, v in node.items()
        }
        if kind == "generator":
            # An Iterable would be validated lazily, after the body has started.
            node["type"] = kind = "list"
        if kind == "default" and type(node.get("default")) in (list, dict) and not node["default"]:
            # Several times quicker than the deep copy that pydantic would make for each call.
            node["default_factory"] = type(node.pop("default"))
        if kind == "float":
            node.setdefault("allow_inf_nan", False)
        if exact and kind in ("int", "float", "bool"):
            node.setdefault("strict", True)
        if faults != "all" and kind in _COLLECTIONS:
            node["fail_fast"] = True
        if faults != "all" and kind == "union" and "custom_error_type" not in node:
            node["custom_error_type"] = "union"
            node["custom_error_message"] = "Input matches none of the alternatives"
        if unknown_keys == "forbid" and ignores_extras_by_default(node):
            node.pop("extra_behavior", None)
            node["config"] = {**node.get("config", {}), "extra_fields_behavior": "forbid"}
        if kind == "str" and (guard := _pattern_guard(node, config)):
            return _guarded(node, guard, keep_json=False)
        if exact and (guard := _guard(node)):
            return _guarded(node, guard, keep_json=in_union or node.get("strict", False))
        return node

    root: Any = core["schema"] if core["type"] == "definitions" else core
    tightened = tighten(core, is_signature, False, {})
    if faults == "none":
        tightened = core_schema.custom_error_schema(
            tightened, "any", custom_error_message="Invalid"
        )
    # A model's prebuilt validator would stand in for the tightened schema.
    return SchemaValidator(tightened, _use_prebuilt=False)


def ignores_extras_by_default(node: Any) -> bool:
    """Whether a model, dataclass or TypedDict drops unknown keys without having chosen to."""
    return (
        node["type"] in ("model", "dataclass", "typed-dict")
        and not node.get("root_model")
        and node.get("extra_behavior") in (None, "ignore")
        and "extra_fields_behavior" not in node.get("config", {})
    )


def has_decimals(core: Any) -> bool:
    return any(node["type"] == "decimal" for node in walk(core, {}))


def unchecked_parameters(core: Any) -> set[str] | None:
    """Name the parameters whose JSON Schema may demand more than pydantic checks.

    None means the object as a whole.
    """
    definitions = {each["ref"]: each for each in core.get("definitions", ())}
    node = core
    while not _demands_more(node):
        if node["type"] in ("model-fields", "typed-dict", "dataclass-args"):
            fields = node["fields"]
            named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
            keys = [
                field.get("validation_alias", name)
                for name, field in named
                if any(map(_demands_more, walk(field, dict(definitions))))
            ]
            return set(keys) if all(isinstance(key, str) for key in keys) else None
        below = definitions.get(node.get("schema_ref")) or node.get("schema")
        if below is None:  # A root model of a dict or a union.
            return None if any(map(_demands_more, walk(core, {}))) else set()
        node = below
    return None


def _demands_more(node: Any) -> bool:
    """Whether the user has edited a node's JSON Schema, or pydantic will not use our validator."""
    metadata = node.get("metadata", {})
    cls = node.get("cls")
    config = getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", {})
    for extra in metadata.get("pydantic_js_extra"), config.get("json_schema_extra"):
        if extra and (not isinstance(extra, dict) or extra.keys() & _DEMANDS):
            return True
    editors = chain(
        metadata.get("pydantic_js_functions", ()),
        metadata.get("pydantic_js_annotation_functions", ()),
    )
    return node.get("custom_init") or any(
        isinstance(getattr(editor, "__self__", None), WithJsonSchema)
        or not getattr(editor, "__module__", "").startswith("pydantic.")
        for editor in editors
    )


def walk(
    node: Any, unvisited: dict[str, Any], skip: Callable[[Any], bool] | None = None
) -> Iterator[dict[str, Any]]:
    """Go through a core schema, and through those of the definitions that it refers to."""
    below: Any = node if isinstance(node, list | tuple) else ()
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        if skip is not None and skip(node):
            return
        yield node
        below = [node[key] for key in node.keys() & _CHILDREN]
        below.append(unvisited.pop(node.get("schema_ref", ""), None))
    elif isinstance(node, dict):
        below = node.values()
    for item in below:
        yield from walk(item, unvisited, skip)


def _pattern_guard(node: dict[str, Any], config: dict[str, Any]) -> Callable[[Any], Any] | None:
    engine = node.get("regex_engine", config.get("regex_engine"))
    if "pattern" not in node or (engine != "python-re" and isinstance(node["pattern"], str)):
        return None
    from toolrt._arguments.patterns import python_pattern_guard  # It imports jsonschema-rs.

    return python_pattern_guard(node)


def _guard(node: dict[str, Any]) -> Callable[[Any], Any] | None:
    """Choose a check for a type whose own strict mode lets the wrong things through."""
    if node["type"] in ("date", "datetime", "time", "timedelta"):
        return _refuse_number
    if node["type"] in ("literal", "enum"):
        listed = node.get("expected") or node["members"]
        kinds = {type(getattr(member, "value", member)) for member in listed}
        if bool not in kinds and kinds & {int, float}:
            return _refuse_boolean
    return None


def _guarded(node: Any, guard: Callable[[Any], Any], *, keep_json: bool) -> CoreSchema:
    before = partial(core_schema.no_info_before_validator_function, ref=node.pop("ref", None))
    if not keep_json:
        return before(guard, node)
    # A date is an exact match for a string only in JSON, and a union picks its member by that.
    return before(lambda value: to_json(guard(value)), core_schema.json_schema(node))


def _refuse_number(value: Any) -> Any:
    # pydantic would read 20270102 as seconds since 1970.
    if _NUMBER.fullmatch(value) if type(value) is str else isinstance(value, int | float):
        raise PydanticCustomError("iso_8601", "Input should be a string in ISO 8601 format")
    return value


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticCustomError(
            "listed", "Input should be one of the listed values, not a boolean"
        )
    return value
