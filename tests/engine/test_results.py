import asyncio
import datetime
import json
from dataclasses import dataclass
from types import MappingProxyType

import pytest
from pydantic import BaseModel, Field, field_validator

from toolrt import (
    Audio,
    Cancelled,
    File,
    Image,
    Messages,
    Runtime,
    Status,
    ToolCall,
    ToolError,
    ToolResult,
    tool,
)

PNG = Image(b"\x89PNG", "image/png")


class Route(BaseModel):
    to_city: str = Field(alias="toCity")


@dataclass
class Shot:
    picture: Image


def returning(value):
    async def give():
        return value

    return tool(give)


def raising(error, plain=False):
    def fail():
        raise error

    async def fail_async():
        fail()

    return tool(fail if plain else fail_async, name="fail")


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("as it is", "as it is"),
        ("", ""),
        (0, "0"),
        (False, "false"),
        (None, "null"),
        ([], "[]"),
        ({"by": "Tromsø 🚂"}, '{"by":"Tromsø 🚂"}'),
        (Route(toCity="Oslo"), '{"toCity":"Oslo"}'),
        (datetime.date(2020, 1, 2), '"2020-01-02"'),
        ([float("nan")], '["NaN"]'),
        (MappingProxyType({"a": 1}), '{"a":1}'),
        (Status.OK, "ok"),
    ],
)
async def test_a_returned_value_becomes_content(start, value, content):
    result = await (await start(returning(value))).call("give")
    assert (result.status, result.content, result.is_error) == ("ok", content, False)
    assert result.output is value
    assert (result.first, result.final, type(result.content)) == (True, True, str)


@pytest.mark.parametrize("value", [object(), b"\xff"])
async def test_a_value_without_a_json_form_is_still_ok(start, caplog, value):
    result = await (await start(returning(value))).call("give")
    assert result.status == "ok"
    assert "ran successfully" in result.content
    assert result.output is value
    assert "cannot be serialised" in caplog.text
    assert ToolResult.from_json(result.to_json()).output is None


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "error",
    [
        ValueError("secret"),
        SystemExit("secret"),
        KeyboardInterrupt("secret"),
        GeneratorExit("secret"),
        asyncio.CancelledError("secret"),
        Cancelled("secret"),
        ExceptionGroup("secret", [ToolError("secret"), ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
async def test_what_a_body_raises_is_masked_logged_and_kept(start, caplog, error, plain):
    rt = await start(raising(error, plain), returning(1))
    failed, other = await rt.call_all([ToolCall("fail"), ToolCall("give")])
    assert (failed.status, failed.is_error, other.status) == ("error", True, "ok")
    assert failed.exception is error
    assert failed.content == "fail failed with an internal error."
    assert "secret" in caplog.text


@pytest.mark.parametrize(
    ("error", "content"),
    [
        (ToolError("No seats."), "No seats."),
        (ExceptionGroup("", [ExceptionGroup("", [ToolError("No seats.")])]), "No seats."),
        (ToolError(" "), "fail failed with an internal error."),
    ],
)
async def test_a_tool_error_reaches_the_model(start, error, content):
    result = await (await start(raising(error))).call("fail")
    assert (result.status, result.content) == ("error", content)


async def test_a_crash_in_a_validator_is_masked(start):
    class Args(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def crash(cls, n):
            raise KeyError("secret")

    rt = await start(tool(name="t", description="", parameters=Args, execute=lambda a, c: 1))
    result = await rt.call("t", {"n": 1})
    assert (result.status, type(result.exception)) == ("error", KeyError)
    assert "secret" not in result.content


async def test_an_unknown_tool_names_the_nearest(start):
    names = ["get_weather", "book_flight", *(f"other_{i}" for i in range(50))]
    rt = await start(*(returning(1).replace(name=name) for name in names))
    result = await rt.call("functions.getWeather")
    assert (result.status, result.name) == ("unknown_tool", "functions.getWeather")
    assert "are: get_weather" in result.content


@pytest.mark.parametrize(
    "name", ["", None, 7, "x" * 1_000_000, "{name}\x1b[2J\n\ud800"], ids=range(5)
)
async def test_any_name_gets_a_short_printable_answer(start, name):
    result = await (await start()).call(ToolCall(name))
    assert result.status == "unknown_tool"
    assert result.content.isprintable()
    assert len(result.content) < 300


async def test_missing_ids_are_generated(start):
    rt = await start(returning(1))
    replies = await rt.call_all([ToolCall("give"), ToolCall("give", None, "")] * 2)
    assert len({reply.call_id for reply in replies if reply.call_id}) == 4


async def test_long_content_is_cut_and_says_so(start):
    rt = await start(returning("x" * 5000), raising(ToolError("y" * 5000)), max_content_chars=200)
    long, failed = await rt.call_all([ToolCall("give"), ToolCall("fail")])
    assert len(long.content) == len(failed.content) == 200
    assert "x\n[Cut off: the full content has 5000 characters.]\nx" in long.content
    assert len(long.output) == 5000
    assert (await (await start(returning("x" * 9), max_content_chars=9)).call("give")).content == (
        "x" * 9
    )


@pytest.mark.parametrize(
    ("value", "content"),
    [
        (PNG, "[image: image/png]"),
        (["The map:", PNG], "The map:\n[image: image/png]"),
        ({"n": 1, "map": PNG}, '{"n":1,"map":"[image: image/png]"}'),
        (Shot(PNG), '{"picture":"[image: image/png]"}'),
    ],
)
async def test_media_become_parts_beside_the_text(start, value, content):
    result = await (await start(returning(value))).call("give")
    assert (result.content, result.parts) == (content, (PNG,))


def test_media_refuse_text_for_bytes():
    with pytest.raises(TypeError, match="raw bytes"):
        Image("aGk=", "image/png")
    with pytest.raises(ValueError, match="image/png"):
        Image(b"", "png")


STORED_V1 = (
    '{"version":1,"call_id":"c","name":"t","content":"\\u00f8","first":false,"final":true,'
    '"reused_from":"b","parent":"a","status":"ok","output":{"k":[1]},"parts":'
    '[{"kind":"audio","mime_type":"audio/wav","name":null,"data":"AAE="},'
    '{"kind":"file","mime_type":"text/csv","name":"a.csv","data":"YQ=="}]}'
)


def test_version_1_json_opens_whole_and_is_what_is_written():
    parts = Audio(b"\0\1", "audio/wav"), File(b"a", "text/csv", "a.csv")
    result = ToolResult("c", "t", Status.OK, "ø", {"k": [1]}, parts, False, True, None, "b", "a")
    assert ToolResult.from_json(STORED_V1) == result
    assert result.to_json() == STORED_V1


async def test_stored_json_holds_no_exception_and_survives_any_text(start):
    rt = await start(raising(ValueError("secret")), returning("lone \ud800"))
    for result in await rt.call_all([ToolCall("fail"), ToolCall("give")]):
        assert "secret" not in result.to_json()
        assert ToolResult.from_json(result.to_json().encode()) == result


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version":1}', json.dumps({"version": 2})])
def test_other_json_is_refused(text):
    with pytest.raises(ValueError, match=r"ToolResult|Expecting"):
        ToolResult.from_json(text)


async def test_messages_can_be_replaced(start):
    messages = {"error": "{name} feilet.", "invalid": lambda faults, **_: faults.upper()}
    rt = await start(raising(ValueError()), messages=messages)
    assert (await rt.call("fail")).content == "fail feilet."
    assert "EXTRA" in (await rt.call("fail", {"extra": 1})).content


async def test_a_message_function_that_fails_falls_back_to_the_default(start, caplog):
    rt = await start(raising(ValueError()), messages=Messages(error=lambda **_: 1 / 0))
    assert (await rt.call("fail")).content == "fail failed with an internal error."
    assert "message failed" in caplog.text


@pytest.mark.parametrize("messages", [{"eror": "x"}, {"error": "{oops}"}, {"error": ""}])
def test_a_wrong_message_fails_at_once(messages):
    with pytest.raises((TypeError, ValueError), match=next(iter(messages))):
        Runtime(messages=messages)
