"""Tightens the validator that pydantic would build, without touching the user's own."""

from collections.abc import Callable
from typing import Any

from pydantic_core import CoreSchema, SchemaValidator

__all__ = ["compile_validator"]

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


def compile_validator(
    core: CoreSchema, *, is_signature: bool, fail_fast: bool
) -> Callable[[str], Any]:
    """Give a function from JSON text to arguments, which raises pydantic's `ValidationError`."""

    def tighten(node: Any, exact: bool) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(tighten(item, exact) for item in node)
        if not isinstance(node, dict):
            return node
        kind = node.get("type")
        if not isinstance(kind, str):  # Fields by name, or a union's members by tag.
            return {key: tighten(item, exact) for key, item in node.items()}
        below = exact and (kind not in _USERS_OWN or node.get("cls") is signature)
        node = {k: tighten(v, below) if k in _CHILDREN else v for k, v in node.items()}
        if kind == "generator":
            # An Iterable would be validated lazily, after the body has started.
            node["type"] = kind = "list"
        if kind == "float":
            node.setdefault("allow_inf_nan", False)
        if exact and kind in ("int", "float", "bool"):
            node.setdefault("strict", True)
        if fail_fast and kind in _COLLECTIONS:
            node["fail_fast"] = True
        if signature is not None and node.get("cls") is signature:
            node["extra_behavior"] = "forbid"
        return node

    root: Any = core["schema"] if core["type"] == "definitions" else core
    signature = root["cls"] if is_signature else None
    # A model's prebuilt validator would stand in for the tightened schema.
    return SchemaValidator(tighten(core, is_signature), _use_prebuilt=False).validate_json
