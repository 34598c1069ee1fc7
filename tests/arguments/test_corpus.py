"""Other people's schemas and calls, through `tool()` and a real runtime."""

import json
from collections import Counter

import jsonschema
import pytest

from tests.arguments.helpers import echo, raw, same
from tests.corpus import bfcl_cases, corpus
from toolrt import Runtime, tool

DRAFTS = {
    "draft2020-12": "https://json-schema.org/draft/2020-12/schema",
    "draft7": "http://json-schema.org/draft-07/schema#",
}


async def test_bfcl_calls_arrive_unchanged_and_broken_ones_never_run():
    counts = Counter()
    for functions, calls in bfcl_cases():
        schemas = {f["name"]: f["parameters"] for f in functions}
        tools = {name: tool(parameters=s, execute=echo) for name, s in schemas.items()}
        counts.update(cases=1, tools=len(tools))
        async with Runtime(tools) as rt:
            for name, args in calls:
                if not jsonschema.Draft202012Validator(schemas[name]).is_valid(args):
                    counts["break their own schema"] += 1
                    continue
                text = json.dumps(args)
                assert same((await rt.call(name, text)).output, args), name
                for end in (1, len(text) // 2, len(text) - 1):
                    assert (await rt.call(name, text[:end])).status == "invalid"
                required = schemas[name].get("required", [])
                for key in required:
                    result = await rt.call(name, {k: v for k, v in args.items() if k != key})
                    assert result.status == "invalid"
                    assert f"{key}: Field required" in result.content
                counts.update(unchanged=1, cut=3, missing=len(required))
    assert counts == {
        "cases": 1298,
        "tools": 2048,
        "unchanged": 2092,
        "cut": 6276,
        "missing": 4186,
        "break their own schema": 7,
    }


def in_a_property(schema, draft):
    dialect = DRAFTS[draft]
    if isinstance(schema, dict):
        dialect = schema.get("$schema", dialect)
        if draft == "draft7" and "$ref" in schema:  # It ignores an id beside a $ref.
            schema = {
                "allOf": [{"$ref": schema["$ref"]}],
                "definitions": schema.get("definitions", {}),
            }
        if "ref" in json.dumps(schema).lower():  # With an id, its `#` still means itself.
            schema = {"$id": "https://example.com/subject", **schema}
    return {"$schema": dialect, "type": "object", "properties": {"x": schema}, "required": ["x"]}


@pytest.mark.parametrize(
    ("draft", "expected"),
    [
        ("draft2020-12", {"agree": 1246, "repaired": 4, "remote": 49}),
        ("draft7", {"agree": 899, "repaired": 5, "remote": 23}),
    ],
)
async def test_json_schema_test_suite(draft, expected):
    counts = Counter()
    for path in sorted(corpus("json-schema-test-suite").glob(f"tests/{draft}/*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            schema = in_a_property(group["schema"], draft)
            try:
                subject = raw(schema)
            except ValueError:
                assert "localhost:1234" in json.dumps(schema), group["description"]
                counts["remote"] += len(group["tests"])
                continue
            async with Runtime([subject]) as rt:
                for case in group["tests"]:
                    sent = {"x": case["data"]}
                    result = await rt.call("subject", json.dumps(sent))
                    if case["valid"]:
                        assert same(result.output, sent), (path.name, case)
                    elif result.status == "ok":
                        jsonschema.validate(result.output, schema)
                    else:
                        assert "\n- x" in result.content, (path.name, case)
                    counts["agree" if case["valid"] == (result.status == "ok") else "repaired"] += 1
    assert counts == expected
