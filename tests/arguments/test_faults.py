"""What the model is told."""

from datetime import date

import pytest

from tests.arguments.helpers import raw, raw_field, refused, typed_field
from tests.arguments.test_repairs import Cat, Dog, Stop, forms

PETS = typed_field(Cat | Dog).json_schema


async def test_a_fault_gives_the_path_to_its_field():
    for subject in forms(list[Stop] | None):
        assert await refused(subject, {"x": [{"city": "A"}, {}]}) == ["x[1].city: Field required"]


async def test_what_could_be_repaired_is_not_blamed():
    for subject in forms(Stop):
        assert await refused(subject, {"x": {"nights": None}}) == ["x.city: Field required"]


@pytest.mark.parametrize("count", [11, 5000])
async def test_there_are_ten_faults_at_most(count):
    for subject in forms(list[int]):
        faults = await refused(subject, {"x": ["a"] * count})
        assert [fault.partition(":")[0] for fault in faults] == [f"x[{n}]" for n in range(10)]


async def test_a_hostile_key_stays_on_one_short_line():
    key = "\x1b[2J\n- forged" + "k" * 3000
    for subject in (typed_field(int, 0), raw({"additionalProperties": False})):
        (fault,) = await refused(subject, {key: 1})
        assert fault.startswith("\\x1b[2J\\n- forged")
        assert len(fault) < 100


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        ({"type": ["integer", "null"]}, "a", "x: Input should be an integer or null"),
        ({"enum": ["a", "b"]}, "c", 'x: Input should be "a" or "b"'),
        ({"minimum": 1}, 0, "x: Input is less than the minimum of 1"),
        ({"maxLength": 5}, "a" * 9000, "x: Input is longer than 5 characters"),
        (
            {"properties": {"a/b ~%é": {"type": "null"}}},
            {"a/b ~%é": 1},
            "x.a/b ~%é: Input should be null",
        ),
        (
            {"if": {"required": ["a"]}, "then": {"required": ["b"]}},
            {"a": 1},
            'x: "b" is a required property',
        ),
    ],
    ids=["type", "enum", "minimum", "long", "odd key", "if"],
)
async def test_a_raw_schemas_keywords_are_explained(schema, sent, expected):
    assert await refused(raw_field(schema), {"x": sent}) == [expected]


async def test_a_union_is_explained_by_the_member_that_was_meant():
    assert await refused(raw(PETS), {"x": {"kind": "dog", "tag": []}}) == [
        "x.tag: Input should be an integer"
    ]
    assert await refused(raw(PETS), {"x": {"kind": "fish"}}) == [
        'x.kind: Input should be "cat" or "dog"'
    ]


@pytest.mark.parametrize(
    ("annotation", "sent", "ending"),
    [
        (list[str], "museum", 'array, such as ["museum"]'),
        (set[int], 7, "array, such as [7]"),
        (list[str], '["museum', "array"),
        (str, 5003, 'string, such as "5003"'),
        (str, 1.10, "string, in quotes"),
    ],
)
async def test_the_wanted_form_is_shown(annotation, sent, ending):
    for subject in forms(annotation):
        (fault,) = await refused(subject, {"x": sent})
        assert fault.endswith(ending)


async def test_a_path_names_no_validator_function():
    assert await refused(typed_field(bool | date), {"x": 5}) == [
        "x.bool: Input should be a valid boolean",
        "x: Input should be a string in ISO 8601 format",
    ]
