"""The text around the arguments: wrappers, syntax and limits, for each kind of parameters."""

import json
from collections import UserList
from types import MappingProxyType
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr

from tests.arguments.helpers import accepted, raw, raw_field, refused, send, typed_field
from toolrt import Runtime, ToolCall
from toolrt._arguments import identity


class Model(BaseModel):
    x: Any = None


TOOLS = {
    "signature": typed_field(Any, None),
    "flat signature": typed_field(str, ""),
    "model": raw(Model),
    "raw": raw_field({}),
    "none": raw(None),
    "confirm": raw_field({}).replace(on_duplicate="confirm"),
}
every_kind = pytest.mark.parametrize("subject", TOOLS.values(), ids=TOOLS)
CLEAN = '{"x": "é ``` y"}'
EMPTY = [None, "", b"", " \n\t", "null", " null ", '"null"', '""', '"{}"', {}, "\ufeff"]
WRAPPED = [
    CLEAN.encode(),
    bytearray(CLEAN.encode()),
    json.loads(CLEAN),
    MappingProxyType(json.loads(CLEAN)),
    json.dumps(json.loads(CLEAN), indent=2).replace("\n", "\r\n"),
    json.dumps(CLEAN),
    json.dumps(json.dumps(CLEAN)),
    f"```json\n{CLEAN}\n```",
    f" ```JSON\r\n{CLEAN}\r\n```\n",
    f"```{CLEAN}```",
    f"~~~~\n{CLEAN}\n~~~~",
    json.dumps(f"```json\n{CLEAN}\n```"),
    f"\ufeff{CLEAN}",
    CLEAN.encode("utf-8-sig"),
    repr(json.loads(CLEAN)),
    json.dumps(repr(json.loads(CLEAN))),
    '{"x": "é ``` y",\n}',
    '{"x": "é ``` y", "x": "é ``` y"}',
]


@every_kind
async def test_nothing_is_an_empty_object(subject):
    expected = await accepted(subject, "{}")
    for arguments in EMPTY:
        assert await accepted(subject, arguments) == expected


@every_kind
async def test_wrappers_are_removed(subject):
    expected = await accepted(subject, CLEAN)
    for arguments in WRAPPED:
        assert await accepted(subject, arguments) == expected


@every_kind
async def test_no_prefix_of_an_object_runs(subject):
    for whole in (CLEAN, "{'x': 'a\n}',}", json.dumps(CLEAN), f"```json\n{CLEAN}\n```"):
        for end in range(1, len(whole)):
            assert await refused(subject, whole[:end])


@every_kind
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"x": "a', "cut off"),
        ('{"x": "a"}{"x": "b"}', "one object"),
        ('{"x": "a"} Done!', "one object"),
        ("{x: 'a'}", "key must be a string"),
        ("{'x': 'it's'}", "expected `,` or `}`"),
        ("{'x': ['a' 'b']}", "expected `,` or `]`"),
        ("{'x': 'a',", "cut off"),
        ("{'x': 'a\\'}", "cut off"),
        (r"""{"x": "echo 'it'\''s'"}""", "invalid escape"),
        (r"{'x': 's/a\/b/c/'}", "invalid escape"),
        ('{"x": [,]}', "expected value"),
        ('{"x": [1,,]}', "Invalid JSON"),
        ('{"x": "a\x00b"}', "control character"),
        ("{'x': 'a', \"x\": 'b'}", "x: Sent twice"),
        ("{'x': 1e999,}", "x: Input should be a finite number"),
        ("{'x': " + "[" * 200 + "]" * 200 + "}", "200 levels"),
        ("```true```", "Invalid JSON"),
        ("[]", "not an array"),
        ([{"x": "a"}], "not an array"),
        ('"[1]"', "not a string"),
        ('"Oslo"', "not a string"),
        ("0", "not a number"),
        ("false", "not a boolean"),
        (object(), "no JSON form"),
        ({"x": SecretStr("would arrive as asterisks")}, "no JSON form"),
        ('{"x": NaN}', "x: Input should be a finite number"),
        ('{"x": 1e999}', "x: Input should be a finite number"),
        ('{"x": [-1e999]}', "x[0]: Input should be a finite number"),
        ('{"x": {"y": -Infinity}}', "x.y: Input should be a finite number"),
        ({"x": float("nan")}, "x: Input should be a finite number"),
        ('{"x": ' + "1" * 5000 + "}", "out of range"),
        ('{"x": "a", "x": "b"}', "x: Sent twice"),
        ('{"x": 1, "x": true}', "x: Sent twice"),
        ('{"x": "a", "x": "12:30"}', "x: Sent twice"),
        ('{"x": "a", "\\u0078": "b"}', "x: Sent twice"),
        ('{"x": "a", "x": "\\u003a"}', "x: Sent twice"),
        ('{"x": [{"y": 1, "y": 2}]}', "y: Sent twice"),
        ('{"x": "\\ud800"}', "lone surrogate"),
        ('{"x": "\ud800"}', "lone surrogate"),
        (b'{"x": "\xff"}', "UTF-8"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "object",
)
async def test_a_refusal_names_its_cause(subject, arguments, cause):
    (fault,) = await refused(subject, arguments)
    assert cause in fault


async def test_words_in_strings_are_only_words():
    sent = {"x": "NaN: -Infinity, [] {} 1e999 **********" * 20}
    assert await accepted(TOOLS["raw"], sent) == sent


async def test_a_host_may_pass_its_own_containers():
    sent = {"x": UserList([MappingProxyType({"y": (1, 2)})])}
    assert await accepted(TOOLS["raw"], sent) == {"x": [{"y": [1, 2]}]}


async def test_a_mapping_that_holds_itself_is_refused():
    loop = {}
    loop["x"] = loop
    assert "holds itself" in (await refused(TOOLS["raw"], loop))[0]


async def test_the_body_cannot_change_the_hosts_mapping():
    sent = {"x": [1]}
    (await accepted(TOOLS["raw"], sent))["x"].append(2)
    assert sent == {"x": [1]}


async def test_a_call_marked_incomplete_never_runs():
    async with Runtime([TOOLS["none"]]) as rt:
        assert (await rt.call(ToolCall("subject", "{}", incomplete=True))).status == "invalid"


@pytest.mark.parametrize("form", [str, str.encode, json.loads])
async def test_the_size_limit_is_in_utf8_bytes(form):
    text = '{"x":"' + "😀" * 100 + '"}'
    assert (await send(TOOLS["raw"], form(text), max_argument_bytes=408)).status == "ok"
    assert "407 bytes" in (await refused(TOOLS["raw"], form(text), max_argument_bytes=407))[0]


@pytest.mark.parametrize("kind", ["signature", "model", "raw", "none"])
@pytest.mark.parametrize("core", ["[]", "{}", "[1]", '{"y":1}'])
async def test_the_depth_limit_is_exact(kind, core):
    def nested(depth):
        return '{"x":' + "[" * (depth - 2) + core + "]" * (depth - 2) + "}"

    assert (await send(TOOLS[kind], nested(200))).status == "ok"
    assert "200 levels" in (await refused(TOOLS[kind], nested(201)))[0]


async def test_decoding_a_field_cannot_pass_the_depth_limit():
    faults = await refused(raw_field({"type": "array"}), {"x": "[" * 200 + "]" * 200})
    assert "200 levels" in faults[0]


def test_identity_ignores_only_the_form():
    for forms in (EMPTY, WRAPPED):
        assert len({identity(text) for text in forms if isinstance(text, str)}) == 1
    assert identity('{"a": 1, "b": 2}') == identity('{"b":2,"a":1}')
    texts = ["{}", '{"a":1}', '{"a":true}', '{"a":"1"}', '{"a":', '{"b":', "\ud800", "[]"]
    assert len(set(map(identity, texts))) == len(texts)
