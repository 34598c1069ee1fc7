"""Writes out a schema's references, for a framework that has no place for `$defs`."""

from typing import Any
from urllib.parse import unquote

_MAX_INLINED = 1000  # Definitions that share definitions can otherwise grow exponentially.
_DATA = frozenset({"const", "default", "enum", "examples"})
_BY_NAME = frozenset({"properties", "patternProperties", "dependentSchemas"})


def inlined_properties(root: dict[str, Any]) -> dict[str, Any]:
    """Give the root's properties. A recursive reference keeps only its type.

    The runtime still checks arguments against the whole schema.
    """
    budget = _MAX_INLINED

    def inline(node: Any, within: tuple[str, ...]) -> Any:
        nonlocal budget
        if isinstance(node, list):
            return [inline(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        written: dict[str, Any] = {}
        for key, value in node.items():
            if key in _BY_NAME:
                written[key] = {name: inline(sub, within) for name, sub in value.items()}
            elif key not in ("$ref", "$defs", "definitions", "discriminator"):
                written[key] = value if key in _DATA else inline(value, within)
        ref = node.get("$ref")
        if not isinstance(ref, str):
            return written
        target = _resolve(root, ref)
        budget -= 1
        if ref in within or budget < 0:
            return ({"type": target["type"]} if "type" in target else {}) | written
        return inline(target, (*within, ref)) | written

    return {name: inline(sub, ("#",)) for name, sub in root.get("properties", {}).items()}


def _resolve(root: dict[str, Any], ref: str) -> dict[str, Any]:
    """Follow a JSON pointer. Any other reference stands for "anything"."""
    if ref != "#" and not ref.startswith("#/"):
        return {}
    node: Any = root
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return {}
    return node if isinstance(node, dict) else {}
