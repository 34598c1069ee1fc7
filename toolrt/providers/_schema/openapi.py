"""The last step to Google's subset of OpenAPI 3.0, which is all that Gemini Live takes."""

import re

from toolrt.providers._schema.keywords import Schema
from toolrt.providers._schema.source import Inexpressible

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")


def to_openapi(shape: Schema) -> Schema:
    """Respell one node, whose subschemas are done: types are capitals, and null is a flag."""
    if "type" in shape:
        return shape | {"type": shape["type"].upper()}
    branches = shape.pop("anyOf")
    others = [branch for branch in branches if branch.get("type") != "NULL"] or branches
    if len(others) < len(branches):
        shape["nullable"] = True
    if len(others) > 1:
        return {"anyOf": others} | shape
    if "description" in shape and "description" in others[0]:
        shape["description"] += f"\n\n{others[0]['description']}"
    return dict(others[0]) | shape


def check_names(root: Schema) -> None:
    for name in root.get("properties", ()):
        if not _NAME.fullmatch(name):
            raise Inexpressible(
                "properties", "#", f"has {name!r}, but a name must match {_NAME.pattern}"
            )
