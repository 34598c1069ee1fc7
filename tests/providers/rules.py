"""The providers' documented schema rules, written apart from the exporter that they check."""

import jsonschema

_COMMON = {"type", "description", "enum", "anyOf", "properties", "required", "items", "format"}
_BOUNDS = {"minimum", "maximum", "minItems", "maxItems"}
_JSON = _COMMON | {"$ref", "$defs", "additionalProperties"}
ALLOWED = {
    "openai": _JSON | _BOUNDS | {"pattern", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "anthropic": _JSON | {"pattern", "default", "minItems"},
    "gemini": _JSON | _BOUNDS | {"prefixItems"},
    "live": _COMMON | _BOUNDS | {"nullable", "default", "pattern", "minLength", "maxLength"},
}
# Each dialect, and one way to ask for it.
DIALECTS = {
    "plain": ("openai_chat", False),
    "openai": ("openai_responses", True),
    "anthropic": ("anthropic", True),
    "gemini": ("gemini", False),
    "live": ("gemini_live", False),
}


def schema_in(declared):
    [entry] = declared
    entry = entry.get("function") or entry.get("toolSpec") or entry
    [entry] = entry.get("functionDeclarations", [entry])
    keys = ("parameters", "input_schema", "parametersJsonSchema")
    found = [entry[key] for key in keys if key in entry]
    return found[0] if found else entry.get("inputSchema", {"json": {"type": "OBJECT"}})["json"]


def check_rules(dialect, schema):
    assert schema["type"].lower() == "object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref", "$schema"}
    if dialect == "plain":
        return
    for node in _nodes(schema):
        assert node.keys() <= ALLOWED[dialect]
        if dialect != "gemini":
            assert len(node.keys() & {"type", "anyOf", "$ref"}) == 1
        if "$ref" in node:
            assert node["$ref"].removeprefix("#/$defs/") in schema["$defs"]
            assert len(node) == 1 or dialect == "anthropic"
        kind = node.get("type", ())
        if "array" in kind or "ARRAY" in kind:
            assert "items" in node
        assert set(node.get("required", ())) <= set(node.get("properties", ()))
        if dialect in ("openai", "anthropic") and "object" in kind:
            assert node["additionalProperties"] is False
            assert dialect != "openai" or node["required"] == list(node["properties"])
        if dialect == "anthropic":
            assert node.get("minItems", 0) <= 1
        if dialect == "live":
            assert "enum" not in node or kind == "STRING"


def accepts(dialect, schema, value):
    """Whether a model that obeys the exported schema could send the value."""
    schema = _from_openapi(schema) if dialect == "live" else schema
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def with_nulls(schema, value, root=None):
    """Spell a value as OpenAI's strict mode makes a model spell it."""
    root = root or schema
    if "$ref" in schema:
        return with_nulls(root["$defs"][schema["$ref"].rpartition("/")[2]], value, root)
    for branch in schema.get("anyOf", ()):
        filled = with_nulls(branch, value, root)
        if accepts("openai", {"$defs": root.get("$defs", {}), **branch}, filled):
            return filled
    if isinstance(value, dict) and "properties" in schema:
        subs = schema["properties"].items()
        return value | {name: with_nulls(sub, value.get(name), root) for name, sub in subs}
    if isinstance(value, list) and "items" in schema:
        return [with_nulls(schema["items"], item, root) for item in value]
    return value


def _children(node):
    named = [*node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    single = [node.get("items"), node.get("additionalProperties")]
    subs = [*named, *node.get("anyOf", ()), *node.get("prefixItems", ()), *single]
    return [sub for sub in subs if isinstance(sub, dict)]


def _nodes(node):
    yield node
    for child in _children(node):
        yield from _nodes(child)


def _from_openapi(node):
    copy = dict(node)
    if "type" in node:
        copy["type"] = node["type"].lower()
    if "items" in node:
        copy["items"] = _from_openapi(node["items"])
    if "anyOf" in node:
        copy["anyOf"] = list(map(_from_openapi, node["anyOf"]))
    copy["properties"] = {k: _from_openapi(sub) for k, sub in node.get("properties", {}).items()}
    return {"anyOf": [copy, {"type": "null"}]} if node.get("nullable") else copy
