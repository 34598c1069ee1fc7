"""A shortcut gives exactly what the full validation does, for any text."""

import dataclasses
import datetime as dt
import enum
import itertools
import json
from typing import Annotated, Literal, NotRequired
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AliasPath, BaseModel, ConfigDict, Field, OnErrorOmit, create_model
from typing_extensions import TypedDict

from tests.arguments.helpers import accepted, echo, refused, same, typed_field
from toolrt import tool
from toolrt._arguments import InvalidArguments, parse

Word = enum.Enum("Word", {"A": "a", "ONE": "1"})
Number = enum.Enum("Number", {"ZERO": 0, "ONE": 1})
Level = enum.IntEnum("Level", {"ZERO": 0, "ONE": 1})
Ratio = enum.Enum("Ratio", {"HALF": 1.5, "ONE": 1.0}, type=float)
Bound = enum.Enum("Bound", {"ONE": 1.0, "NONE": float("inf")})
Answer = enum.Enum("Answer", {"YES": True, "NONE": None})

TYPES = [
    str, int, float, bool, dt.date, dt.datetime, dt.time, UUID, Word, Number, Level, Ratio, Answer,
    Literal["a", "1"], Literal[0, 1], Literal[True], Literal["a", 1, None], list[int], int | None,
    list[str] | None, Annotated[int, Field(gt=0)], Annotated[float, Field(strict=True)],
    Annotated[dt.date, Field(strict=True)], Annotated[str, Field(coerce_numbers_to_str=True)],
    Annotated[float, Field(allow_inf_nan=True)], list[OnErrorOmit[int]], Bound,
]  # fmt: skip
VALUES = [
    "0", "1", "-0", "1.0", "1.5", "1e3", "1e20", "1e999", "-1e999", "NaN", "9007199254740993",
    "1" + "0" * 30, "1" + "0" * 400, "20270102", "86400", "true", "false", "null", '""', '"a"',
    '"1"', '" 1 "', '"1.0"', '"1_0"', '"true"', '"yes"', '"NaN"', '"a:b"', '"\\":"', '"\\u003a"',
    '"\\ud800"', '"2027-01-02"', '"2027-01-02T00:00:00Z"', '"12:30"', f'"{UUID(int=7)}"',
    f'"{UUID(int=7).hex}"', "[]", "[1]", '["1"]', "[1e999]", '"[1]"', "{}", '{"a":1,"a":2}',
]  # fmt: skip


class Stop(BaseModel):
    a: int
    b: str | None = None


@dataclasses.dataclass
class Point:
    a: float
    b: list[int] = dataclasses.field(default_factory=list)


class Note(TypedDict):
    a: NotRequired[int]
    b: NotRequired[Stop]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    a: int = 0
    b: list[Stop] = []


def flat(a: int, b: str = "", c: bool | None = None):
    pass


def nested(a: list[Stop], b: Stop | None = None, c: list[Point | None] = ()):
    pass


def of_class(kind):
    return tool(name="subject", parameters=kind, execute=echo)


SUBJECTS = [tool(flat), tool(nested), *map(of_class, (Stop, Point, Note, Open))]


def outcome(validate, text):
    try:
        return validate(text)
    except InvalidArguments as error:
        return error.faults


def assert_no_difference(subject, text):
    parameters = subject._parameters
    for padded in text, text + " " * 5000:
        quick, full = (
            outcome(v, padded) for v in (parameters.validate, parameters.validate_in_full)
        )
        assert same(quick, full), text


def written(members):
    return "{" + ",".join(f"{key}:{value}" for key, value in members) + "}"


def objects(values):
    keys = st.sampled_from(['"a"', '"a"', '"b"', '"c"', '"a" ', '"\\u0061"', '"other"'])
    return st.lists(st.tuples(keys, values), max_size=3).map(written)


def containers(values):
    return objects(values) | st.lists(values, max_size=2).map(lambda each: f"[{','.join(each)}]")


leaves = st.sampled_from(["1", "1", "2", '"1"', '"x:y"', "null", "1e999", '{"a":1}', '[{"a":1}]'])


def test_these_subjects_have_a_shortcut():
    assert all(s._plan.validate != s._parameters.validate_in_full for s in SUBJECTS)


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_each_type_reads_each_value_alike(kind):
    subjects = [typed_field(kind), of_class(TypedDict("Holder", {"x": NotRequired[kind]}))]
    for config in {}, {"strict": True}, {"use_enum_values": True}:
        subjects.append(of_class(create_model("Holder", x=(kind, ...), __config__=config)))
    for subject, value in itertools.product(subjects, VALUES):
        assert_no_difference(subject, f'{{"x":{value}}}')


@settings(max_examples=500)
@given(objects(st.recursive(leaves, containers, max_leaves=5)))
def test_each_structure_is_read_alike(text):
    for subject in SUBJECTS:
        assert_no_difference(subject, text)


@given(objects(st.sampled_from(VALUES)), st.sampled_from([0, 5000]))
def test_the_parser_s_shortcut_changes_nothing(text, padding):
    text += " " * padding
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parse, "_is_flat_and_clear", lambda text, data: False)
        expected = outcome(parse.parse_object, text)
    assert same(outcome(parse.parse_object, text), expected)


@pytest.mark.parametrize(
    ("last", "problem"),
    [
        ('{"a":1,"a":2}', "Sent twice"),
        ('{"a":1,"b":"x","b":"y"}', "Sent twice"),
        ('{"a":1,"other":1}', "x[1000].other: Extra"),
        ('{"a":1,"b":"x:y","other":1}', "x[1000].other: Extra"),
        ('{"a":1,"other":1e999}', "finite"),
        ('{"a":1,"other":' + "[" * 198 + "]" * 198 + "}", "too deep"),
    ],
    ids=["required", "optional", "unknown", "unknown and a colon", "infinite", "deep"],
)
async def test_a_fault_in_the_last_of_many_records(last, problem):
    text = '{"x":[' + '{"a":1},' * 1000 + last + "]}"
    assert problem in (await refused(typed_field(list[Stop]), text))[0]


async def test_a_key_repeated_after_a_long_string():
    long = json.dumps("o" * 10_000)
    assert await accepted(typed_field(str), f'{{"x":{long}}}') == {"x": "o" * 10_000}
    assert "Sent twice" in (await refused(typed_field(str), f'{{"x":{long},"x":""}}'))[0]


async def test_two_parameters_that_read_one_key_do_not_hide_its_repeat():
    def body(
        low: Annotated[int, Field(validation_alias=AliasPath("range", 0))],
        high: Annotated[int, Field(validation_alias=AliasPath("range", 1))],
    ):
        pass

    assert "Sent twice" in (await refused(tool(body), '{"range":[1,2],"range":[3,4]}'))[0]


async def test_a_default_factory_runs_once_for_valid_arguments():
    serials = itertools.count(1)

    class Order(BaseModel):
        number: int = Field(default_factory=lambda: next(serials))
        at: Annotated[dt.time, Field(strict=True)]

    order = await accepted(tool(name="subject", parameters=Order, execute=echo), {"at": "12:30"})
    assert order.number == 1
