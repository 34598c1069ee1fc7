"""Each repair gives the same arguments under a signature, a model and a raw schema."""

import dataclasses
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from enum import IntEnum, StrEnum
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field, create_model, field_validator
from pydantic_core import to_jsonable_python

from tests.arguments.helpers import accepted, raw, raw_field, refused, same, send, typed_field
from toolrt import tool


class Stop(BaseModel):
    city: str
    nights: int = 1
    note: str | None = "none"


class Cat(BaseModel):
    kind: Literal["cat"]
    age: int = 0
    tag: str = ""


class Dog(BaseModel):
    kind: Literal["dog"]
    age: str = "young"
    tag: int = 0


@dataclasses.dataclass
class Aliased:
    from_: Annotated[int, Field(alias="from")] = 7


class Units(StrEnum):
    IMPERIAL = "imperial"


class Level(IntEnum):
    LOW = 1


def forms(annotation):
    signature = typed_field(annotation)
    return signature, raw(create_model("Model", x=(annotation, ...))), raw(signature.json_schema)


@pytest.mark.parametrize(
    ("annotation", "sent", "clean"),
    [
        (int, "3", 3),
        (int, " -3 ", -3),
        (int, "3.0", 3),
        (int, "12345678901234567890123", 12345678901234567890123),
        (int | None, "3", 3),
        (int | Literal["auto"], "3", 3),
        (Literal[1, 2], "2", 2),
        (Level, "1", 1),
        (float, "1.5", 1.5),
        (bool, "true", True),
        (bool, "False", False),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '["1", 2]', [1, 2]),
        (list[str], '["[1]", "2"]', ["[1]", "2"]),
        (tuple[int, str], ["1", "1"], [1, "1"]),
        (dict[str, list[bool]], {"a": '["true"]'}, {"a": [True]}),
        (Stop, '{"city": "7", "nights": "2"}', {"city": "7", "nights": 2}),
        (Stop, {"city": "A", "nights": None, "note": None}, {"city": "A", "note": None}),
        (list[Stop] | None, [{"city": "A", "nights": None}], [{"city": "A"}]),
        (Aliased, {"from": None}, {}),
        (Literal["metric", "imperial"], "IMPERIAL", "imperial"),
        (list[Units] | None, [" Imperial"], ["imperial"]),
        (Literal["none", "all"] | None, "None", "none"),
        (int | None, "null", None),
        (Units | None, "null", None),
        (list[int] | None, "None", None),
        (list[str], "['a', \"it's\",]", ["a", "it's"]),
        (dict[str, bool | None], "{'a': True, 'b': None}", {"a": True, "b": None}),
        (Stop, {"city": "", "nights": "", "note": ""}, {"city": "", "note": ""}),
        (Stop, {"city": "A", "nights": "null"}, {"city": "A"}),
        (Stop, {"properties": {"city": "A", "nights": "2"}}, {"city": "A", "nights": 2}),
        (Cat | Dog, {"kind": "Cat", "age": 3}, {"kind": "cat", "age": 3}),
        (Cat | Dog, {"kind": "cat", "age": "3", "tag": None}, {"kind": "cat", "age": 3}),
        (Cat | Dog, {"kind": "dog", "age": "3", "tag": "4"}, {"kind": "dog", "age": "3", "tag": 4}),
    ],
)
async def test_a_slip_gives_the_same_as_clean_input(annotation, sent, clean):
    for subject in forms(annotation):
        assert same(await accepted(subject, {"x": sent}), await accepted(subject, {"x": clean}))


@pytest.mark.parametrize("annotation", [str, str | int | bool | list[int], Any])
@pytest.mark.parametrize("text", ["3", "true", "[1]", "{}", "null", "NaN", "", "['a']"])
async def test_a_real_string_survives_a_repair_beside_it(annotation, text):
    for subject in forms(tuple[annotation, list[int]]):
        args = to_jsonable_python(await accepted(subject, {"x": [text, "[1]"]}))
        assert args == {"x": [text, [1]]}


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (int, None),
        (int, 3.5),
        (int, "1,000"),
        (int, ""),
        (int, "null"),
        (int | None, ""),
        (int | None, "none"),
        (Literal["mb", "MB"], "Mb"),
        (Literal["metric"], "metrics"),
        (list[str], "['a', 'b'"),
        (Stop, {"city": "A", "properties": {"nights": 2}}),
        (Stop, {"not": {"city": "A"}}),
        (float, "NaN"),
        (float, "-inf"),
        (float, "1e999"),
        (str, 3),
        (str, ["a"]),
        (list[str], "a"),
        (list[int], "[1, 2"),
        (list[int], [1, None]),
        (list[float], "[NaN]"),
        (dict[str, int], {"a": None}),
        (dict[str, int], '{"a": 1, "a": 2}'),
        (Stop, {"city": None}),
        (Iterable[int], [1, "a"]),
    ],
)
async def test_no_meaning_is_guessed(annotation, sent):
    for subject in forms(annotation):
        assert (await refused(subject, {"x": sent}))[0].startswith("x")


@pytest.mark.parametrize(
    ("annotation", "sent"),
    [
        (int, True),
        (int, "1_0"),
        (int, 2.0**60),
        (int | None, False),
        (list[int], [True]),
        (dict[str, float], {"a": True}),
        (Literal[1, 2], True),
        (Level, True),
        (bool, 1),
        (bool, "n"),
        (date, 0),
        (datetime, 20270102),
        (datetime, "20270102"),
        (timedelta, 30),
    ],
)
async def test_a_signature_is_stricter_than_pydantic(annotation, sent):
    assert (await refused(typed_field(annotation), {"x": sent}))[0].startswith("x")


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (int, 3.0, 3),
        (float, 3, 3.0),
        (Level, 1, Level.LOW),
        (dict[int, bool], {"1": True}, {1: True}),
        (datetime, "2027-01-02", datetime(2027, 1, 2)),
        (timedelta, "PT30S", timedelta(seconds=30)),
        (set[int], [1], {1}),
        (Annotated[int, BeforeValidator(lambda text: text.replace(",", ""))], "1,000", 1000),
    ],
)
async def test_a_signature_still_builds_its_types(annotation, sent, expected):
    assert same(await accepted(typed_field(annotation), {"x": sent}), {"x": expected})


@pytest.mark.parametrize(
    "annotation",
    [
        int, bool, Units, list[str], date, int | None, Stop | None,
        Annotated[str, Field(min_length=1)], Annotated[str, Field(pattern="^[A-Z]+$")],
    ],
)  # fmt: skip
async def test_an_empty_string_that_cannot_be_the_value_is_left_out(annotation):
    assert await accepted(typed_field(annotation, "default"), {"x": ""}) == {"x": "default"}


async def test_null_in_quotes_is_no_date():
    assert await accepted(typed_field(date | None), {"x": "null"}) == {"x": None}


async def test_null_for_an_optional_parameter_is_its_default():
    assert await accepted(typed_field(int, 5), {"x": None}) == {"x": 5}
    assert await accepted(typed_field(int | None, 5), {"x": None}) == {"x": None}


@pytest.mark.parametrize("value", [1, None])
async def test_a_signature_names_an_unknown_key(value):
    faults = await refused(typed_field(int, 0), {"y": value})
    assert faults == ["y: Extra inputs are not permitted"]


async def test_a_users_model_decides_for_itself():
    sent = {"city": "A", "nights": True}
    assert await accepted(raw(Stop), sent) == Stop(city="A")
    assert await accepted(typed_field(Stop), {"x": sent}) == {"x": Stop(city="A")}


async def test_a_users_model_is_left_as_it_was():
    model = create_model("Model", x=(float, ...))
    assert await refused(raw(model), {"x": "inf"})
    assert model.model_validate({"x": "inf"}).x == float("inf")


@pytest.mark.parametrize("padding", ["", " " * 5000], ids=["short", "long"])
async def test_a_validators_complaint_is_shown_and_its_crash_is_not(padding):
    class Order(BaseModel):
        count: int

        @field_validator("count")
        @classmethod
        def check(cls, count):
            if count < 0:
                raise ValueError("must not be negative")
            raise KeyError("secret")

    faults = await refused(raw(Order), '{"count": -1}' + padding)
    assert faults == ["count: Value error, must not be negative"]
    crashed = await send(raw(Order), '{"count": 1}' + padding)
    assert (crashed.status, type(crashed.exception)) == ("error", KeyError)
    assert "secret" not in crashed.content


async def test_a_mutable_default_is_fresh_for_each_call():
    @tool
    async def collect(empty: list[int] = [], nested: list[list[int]] = [[]]):  # noqa: B006
        empty.append(1)
        nested[0].append(1)
        return empty, nested

    assert [await accepted(collect, None) for _ in range(2)] == [([1], [[1]])] * 2


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "3", 3),
        ({"type": "array", "items": [{"type": "integer"}]}, ["1", "1"], [1, "1"]),
        (
            {"patternProperties": {"^n": {"type": "integer"}}},
            {"n": "1", "s": "1"},
            {"n": 1, "s": "1"},
        ),
        ({"$ref": "#"}, {"x": {"x": {}}}, {"x": {"x": {}}}),
        ({"enum": [1.0, 2.5]}, "2.5", 2.5),
    ],
)
async def test_raw_keywords_guide_repairs(schema, sent, expected):
    assert same(await accepted(raw_field(schema), {"x": sent}), {"x": expected})


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (datetime | date, "2027-01-02", date(2027, 1, 2)),
        (date | datetime, "2027-01-02T00:00:00", datetime(2027, 1, 2)),
        (date | str, "2027-01-02", date(2027, 1, 2)),
        (list[datetime] | list[date], ["2027-01-02"], [date(2027, 1, 2)]),
        (Annotated[date, Field(strict=True)], "2027-01-02", date(2027, 1, 2)),
    ],
)
async def test_a_date_keeps_the_type_that_its_text_spells(annotation, sent, expected):
    assert same(await accepted(typed_field(annotation), {"x": sent}), {"x": expected})


@pytest.mark.parametrize("annotation", [date | datetime, Annotated[datetime, Field(strict=True)]])
async def test_a_year_is_never_read_as_seconds(annotation):
    [fault] = await refused(typed_field(annotation), {"x": "2027"})
    assert "ISO 8601" in fault
