"""Public schemas through every dialect: the rules hold, and valid calls stay possible."""

import functools
import json
import re
from collections import Counter

import jsonschema
import pytest

from tests.corpus import bfcl_cases, corpus
from tests.providers.rules import DIALECTS, accepts, check_rules, schema_in, with_nulls
from tests.providers.sdk import APIS, check_tools
from toolrt import Runtime, tool
from toolrt.providers import SchemaError


async def echo(args, ctx):
    return args


@functools.cache
def bfcl():
    """Give each distinct function as a tool, with the ground-truth calls that are valid."""
    found = {}
    for functions, calls in bfcl_cases():
        for function in functions:
            key = json.dumps(function)
            if key not in found:
                fields = {k: function[k] for k in ("name", "description", "parameters")}
                found[key] = tool(**fields, execute=echo), []
            is_valid = jsonschema.Draft202012Validator(function["parameters"]).is_valid
            found[key][1].extend(a for name, a in calls if name == function["name"] and is_valid(a))
    return list(found.values())


def mcp_tools():
    return [
        tool(
            name=t["name"], description=t["description"], parameters=t["inputSchema"], execute=echo
        )
        for path in sorted(corpus("mcp-servers").glob("*.tools.json"))
        for t in json.loads(path.read_text())["tools"]
    ]


def export(dialect, subject, counts):
    api, strict = DIALECTS[dialect]
    try:
        declared = APIS[api].declare([subject], strict=strict)
    except SchemaError as error:
        counts[error.keyword] += 1
        fault = error
    else:
        counts["exported"] += 1
        check_tools(api, declared)
        check_rules(dialect, schema_in(declared))
        return schema_in(declared)
    assert repr(subject.name) in str(fault)
    assert repr(fault.keyword) in str(fault)
    return None


# The impossible call has a key that its function does not declare, and strict objects are closed.
STRICT_COUNTS = {
    "exported": 1360,
    "possible": 2075,
    "impossible": 1,
    "additionalProperties": 8,
    "type": 6,
}


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        ("plain", {"exported": 1374, "possible": 2092}),
        ("openai", STRICT_COUNTS),
        ("anthropic", STRICT_COUNTS | {"exported": 1359, "possible": 2074, "properties": 1}),
        ("gemini", {"exported": 1374, "possible": 2092}),
        ("live", {"exported": 1366, "possible": 2083, "type": 6, "properties": 1, "required": 1}),
    ],
)
def test_bfcl_functions_export_and_their_calls_stay_possible(dialect, expected):
    counts = Counter()
    for subject, calls in bfcl():
        schema = export(dialect, subject, counts)
        for call in calls if schema else ():
            spelled = with_nulls(schema, call) if dialect == "openai" else call
            counts["possible" if accepts(dialect, schema, spelled) else "impossible"] += 1
    assert counts == expected


async def test_strict_nulls_come_back_as_left_out():
    checked = 0
    for subject, calls in bfcl():
        if calls and (schema := export("openai", subject, Counter())):
            async with Runtime([subject]) as rt:
                for call in calls:
                    result = await rt.call(subject.name, with_nulls(schema, call))
                    assert result.output == call, (subject.name, result.content)
                    checked += 1
    assert checked == 2076


@pytest.mark.parametrize("dialect", DIALECTS)
def test_mcp_server_tools_export(dialect):
    counts = Counter()
    for subject in mcp_tools():
        export(dialect, subject, counts)
    assert counts == {"exported": 38}


@pytest.mark.parametrize("api", APIS)
def test_each_api_wraps_the_schemas_as_its_sdk_expects(api):
    for subject in mcp_tools():
        for strict in (False, True):
            check_tools(api, APIS[api].declare([subject], strict=strict))


def suite_tools():
    """Give each schema of the JSON Schema Test Suite as a tool's one parameter."""
    for draft in ("draft2020-12", "draft7"):
        for path in sorted((corpus("json-schema-test-suite") / "tests" / draft).glob("*.json")):
            for group in json.loads(path.read_text()):
                text = json.dumps(group["schema"])
                if "localhost:1234" in text or '"enum": [{"$ref"' in text:
                    continue
                inner = json.loads(text.replace('"$ref": "#/', '"$ref": "#/properties/x/'))
                inner = json.loads(json.dumps(inner).replace('"#"', '"#/properties/x"'))
                schema = {"type": "object", "properties": {"x": inner}, "required": ["x"]}
                if draft == "draft7":
                    schema["$schema"] = "http://json-schema.org/draft-07/schema#"
                try:
                    subject = tool(name="t", description="T.", parameters=schema, execute=echo)
                except ValueError:
                    continue  # Moving it under a property broke its references.
                yield f"{draft}/{path.name}: {group['description']}", subject, group["tests"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_json_schema_test_suite_keeps_its_meaning(dialect):
    counts, changed = Counter(), set()
    for title, subject, cases in suite_tools():
        schema = export(dialect, subject, counts)
        if schema is None or dialect not in ("plain", "gemini") or r"\\p{" in json.dumps(schema):
            continue  # Python's re has no \p.
        implied = not re.search(
            '"type": "(object|array)"', json.dumps(subject.json_schema["properties"])
        )
        for case in cases:
            verdict = accepts(dialect, schema, {"x": case["data"]})
            # A subset may allow more, and gives a type to a schema that only implies one.
            if verdict != case["valid"] and (dialect == "plain" or not (verdict or implied)):
                changed.add(title)
    assert counts["exported"] > (500 if dialect in ("plain", "gemini") else 100)
    assert changed == set()
