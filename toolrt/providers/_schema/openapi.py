"""The last step to Google's subset of OpenAPI 3.0, which is all that Gemini Live takes."""

from toolrt.providers._schema.keywords import Schema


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
