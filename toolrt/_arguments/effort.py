"""Estimates beforehand whether arguments would keep pydantic busy for seconds.

pydantic tries every member of an untagged union in full, so a recursive one doubles the work at
each level, valid or not. And each fault carries its own copies of the path and of the input.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic_core import to_json

from toolrt._arguments.shape import Outline, Schema, listed, narrow

__all__ = ["can_be_costly", "estimate_effort"]

_REFERENCE = re.compile(r'"\$ref":"#/\$defs/([^"]+)"')
# The unit of effort is one step of a fault's path. These weights come from measurement.
_ALLOWANCE = 500_000
_ALLOWANCE_PER_CHARACTER = 3
_TRY = 4


def can_be_costly(schema: Schema) -> bool:
    """Whether the model, and not the schema, decides how long a path to an object gets."""
    definitions = schema.get("$defs", {})
    uses = {name: _REFERENCE.findall(to_json(body).decode()) for name, body in definitions.items()}
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    is_closed = any(body.get("additionalProperties") is False for body in definitions.values())
    return is_closed and b'"additionalProperties":{' in to_json(schema)


def estimate_effort(data: Any, text: str, schema: Schema, outline: Outline) -> int | None:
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
