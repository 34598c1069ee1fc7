"""Tightens the validator that pydantic would build, without touching the user's own."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic_core import CoreSchema, PydanticCustomError, SchemaValidator, core_schema, to_json

__all__ = ["compile_validator", "has_decimals"]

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
_NUMBER = re.compile(r"\s*[-+]?[\d.]+(?:[eE][-+]?\d+)?\s*")


def compile_validator(
    core: CoreSchema,
    *,
    is_signature: bool,
    faults: Literal["all", "few", "none"],
    unknown_keys: Literal["forbid", "ignore"] = "forbid",
) -> SchemaValidator:
    """Give the validator of some parameters.

    `faults` is how much its errors tell. From JSON text, each fault holds a copy of the input.
    `unknown_keys` applies to a signature.
    """

    def tighten(node: Any, exact: bool, in_union: bool = False) -> Any:
        """Copy a node. `exact` says that it is the signature's own, so nothing is converted."""
        if isinstance(node, list | tuple):
            return type(node)(tighten(item, exact, in_union) for item in node)
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if not isinstance(kind, str):  # Fields by name, or a union's members by tag.
            return {key: tighten(item, exact, in_union) for key, item in node.items()}
        is_root = is_signature and node is root
        below = exact and (is_root or kind not in _USERS_OWN)
        in_union = in_union or kind == "union"
        node = {k: tighten(v, below, in_union) if k in _CHILDREN else v for k, v in node.items()}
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
        if is_root:
            node["extra_behavior"] = unknown_keys
        if exact and (guard := _guard(node)):
            return _guarded(node, guard, keep_json=in_union or node.get("strict", False))
        return node

    root: Any = core["schema"] if core["type"] == "definitions" else core
    tightened = tighten(core, is_signature)
    if faults == "none":
        tightened = core_schema.custom_error_schema(
            tightened, "any", custom_error_message="Invalid"
        )
    # A model's prebuilt validator would stand in for the tightened schema.
    return SchemaValidator(tightened, _use_prebuilt=False)


def has_decimals(node: Any) -> bool:
    """Whether a core schema has a `Decimal` anywhere."""
    if isinstance(node, dict):
        kind = node.get("type")
        below = [item for key, item in node.items() if key in _CHILDREN or type(kind) is not str]
        return kind == "decimal" or has_decimals(below)
    return isinstance(node, list | tuple) and any(map(has_decimals, node))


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
