"""A body never runs on arguments other than those that the model meant and was told of."""

import dataclasses
import re
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, RootModel, WithJsonSchema
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from tests.arguments.helpers import accepted, echo, raw, raw_field, refused, typed_field
from toolrt import tool
from toolrt._arguments import raw as raw_schemas


class Filter(BaseModel):
    status: str = "open"


@dataclasses.dataclass
class PlainFilter:
    status: str = "open"


@pydantic.dataclasses.dataclass
class CheckedFilter:
    status: str = "open"


class DictFilter(TypedDict, total=False):
    status: str


class BuiltFilter(Filter):
    def __init__(self, **fields):
        super().__init__(**fields)


class Ignoring(Filter, extra="ignore"):
    pass


class Keeping(Filter, extra="allow"):
    pass


CLASSES = [Filter, PlainFilter, CheckedFilter, DictFilter, BuiltFilter]
OPEN_SCHEMA = {"type": "object", "properties": {"status": {"type": "string"}}}


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("status", ["x", "x:y", "x" * 5000], ids=["short", "colon", "long"])
async def test_an_unknown_key_is_refused_at_any_depth(kind, status):
    sent = {"status": status, "state": "closed"}
    assert raw(kind).json_schema["additionalProperties"] is False
    for subject, arguments, path in [
        (raw(kind), sent, "state"),
        (typed_field(list[kind] | None), {"x": [{}, sent]}, "x[1].state"),
        (typed_field(dict[str, kind]), {"x": {"a": sent}}, "x.a.state"),
    ]:
        (fault,) = await refused(subject, arguments)
        assert fault.startswith(f"{path}: ")


async def test_a_class_that_sets_extra_decides_for_itself():
    sent = {"state": "closed"}
    assert await accepted(raw(Ignoring), sent) == Ignoring()
    assert await accepted(typed_field(Keeping), {"x": sent}) == {"x": Keeping(state="closed")}
    assert (await accepted(raw(RootModel[dict[str, str]]), sent)).root == sent
    assert "additionalProperties" not in raw(Ignoring).json_schema


async def test_the_class_itself_still_ignores_unknown_keys():
    assert await refused(raw(Filter), {"state": "closed"})
    assert Filter(state="closed") == Filter()
    assert "additionalProperties" not in Filter.model_json_schema()


@pytest.mark.parametrize("parameters", [*CLASSES, Ignoring, OPEN_SCHEMA])
async def test_a_wrapper_is_taken_off_or_refused(parameters):
    meant = {"status": "closed"}
    for sent in (
        {"properties": meant},
        {"properties": '{"status": "closed"}'},
        {"arguments": meant},
    ):
        assert to_jsonable_python(await accepted(raw(parameters), sent)) == meant
    faults = await refused(raw(parameters), {"type": "object", "properties": meant})
    assert any(fault.startswith("properties: ") for fault in faults)


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (OPEN_SCHEMA | {"additionalProperties": True}, {"properties": {"status": "closed"}}),
        ({"properties": {"properties": {}, "status": {}}}, {"properties": {"status": "closed"}}),
        ({"type": "object"}, {"properties": {"status": "closed"}}),
        (OPEN_SCHEMA, {"params": {"page": 2}}),
        (OPEN_SCHEMA, {"status": "open", "input": {"status": "closed"}}),
    ],
)
async def test_a_key_that_may_be_meant_is_no_wrapper(schema, sent):
    assert await accepted(raw(schema), sent) == sent


@pytest.mark.parametrize("extra", [None, "ignore"])
async def test_a_repair_loses_no_digit(extra):
    price = raw(pydantic.create_model("Price", euros=Decimal, __config__={"extra": extra}))
    loose = "{'euros': 0.1234567890123456789}"
    for sent in loose, f"{{'properties': {loose}}}", {"properties": loose}:
        assert "Too many digits" in (await refused(price, sent))[0]


class Code(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return handler(str)

    @classmethod
    def __get_pydantic_json_schema__(cls, core, handler):
        return {"enum": ["a"]}


@pytest.mark.parametrize(
    "kind",
    [
        Annotated[str, Field(json_schema_extra={"enum": ["a"]})],
        Annotated[str, Field(json_schema_extra=lambda schema: schema.update(enum=["a"]))],
        Annotated[str, WithJsonSchema({"type": "string", "enum": ["a"]})],
        Annotated[str, Field(json_schema_extra={"enum": ["a"], "required": True})],
        Code,
    ],
)
async def test_what_is_advertised_is_enforced(kind):
    inner = pydantic.create_model("Inner", y=(kind, Field(alias="Y")))
    for subject, wrap, path in [
        (typed_field(kind), lambda value: {"x": value}, "x"),
        (raw(inner), lambda value: {"Y": value}, "Y"),
        (
            typed_field(tuple[inner, inner] | None),
            lambda v: {"x": [{"Y": "a"}, {"Y": v}]},
            "x[1].Y",
        ),
    ]:
        assert await accepted(subject, wrap("A")) == await accepted(subject, wrap("a"))
        assert await refused(subject, wrap("b")) == [f'{path}: Input should be "a"']


async def test_a_rule_on_a_whole_model_is_enforced():
    class Search(Filter):
        model_config = ConfigDict(json_schema_extra={"minProperties": 1})

    assert await refused(raw(Search), {})
    assert await refused(typed_field(Search), {"x": {}})
    assert await accepted(raw(Search), {"status": "a"}) == Search(status="a")


async def test_an_edited_schema_leaves_the_other_parameters_as_they_were():
    def body(
        code: Code,
        count: Annotated[int, BeforeValidator(lambda text: text.replace(",", ""))],
        note: Annotated[str, Field(json_schema_extra={"required": True})] = "",
    ):
        pass

    subject = tool(body).replace(execute=echo)
    assert (await accepted(subject, {"code": "a", "count": "1,000"}))["count"] == 1000
    assert await refused(subject, {"code": "b", "count": "1"})


@pytest.mark.parametrize("pattern", [r"^\w+$", re.compile("^[é]$", re.I)])
async def test_an_added_rule_does_not_change_what_a_fields_own_pattern_means(pattern):
    field = Field(pattern=pattern, json_schema_extra={"maxLength": 1})
    subject = typed_field(Annotated[str, field])
    assert await accepted(subject, {"x": "É"}) == {"x": "É"}
    assert await refused(subject, {"x": "!"})
    assert await refused(subject, {"x": "ÉÉ"})


PASSWORD = r"(?=.*[A-Z])(?=.*\d).{8,}"
TOO_LONG = "too long to check"


def with_pattern(pattern, **limits):
    typed = typed_field(Annotated[str, Field(pattern=re.compile(pattern), **limits)])
    return typed, raw(typed.json_schema)


@pytest.mark.parametrize(
    ("pattern", "limits", "sent", "cause"),
    [
        (PASSWORD, {"max_length": 64}, "a" * 500_000, "64 characters"),
        (PASSWORD, {}, "A" * 200_000, TOO_LONG),
        (PASSWORD, {}, "no capital and no digit", "match"),
        (r"^((?=.*x).)*$", {}, "a" * 500_000 + "x", TOO_LONG),
        (r"^(a+)+\1b$", {}, "a" * 500, TOO_LONG),
        (r"^(a+)+$", {}, "a" * 500 + "b", "match"),
    ],
    ids=["too long", "quadratic", "short", "repeated", "exponential", "nested"],
)
async def test_a_costly_match_is_cut_short(pattern, limits, sent, cause):
    for subject in with_pattern(pattern, **limits):
        (fault,) = await refused(subject, {"x": sent})
        assert cause in fault


@pytest.mark.parametrize(
    ("pattern", "sent"),
    [
        (PASSWORD, "a long Passw0rd, with spaces"),
        (r"^(?!\s*$).+", "a" * 500_000),
        (r"^(?:(?!secret).)*$", "a" * 100_000),
        (r"(?<![(+*])end", "a" * 100_000 + "end"),
        (r"^(?!\s)(?:\w+ ?)+$", "word " * 20_000),
        (r"\bend\b", "word " * 50_000 + "end"),
    ],
    ids=["password", "not blank", "repeated", "far in", "repeat after", "word"],
)
async def test_a_match_is_still_a_match(pattern, sent):
    for subject in with_pattern(pattern):
        assert await accepted(subject, {"x": sent}) == {"x": sent}


async def test_python_s_own_rules_still_hold():
    subject = typed_field(Annotated[str, Field(pattern=re.compile(r"^(?=\w)[\w ]+end$", re.I))])
    assert await accepted(subject, {"x": "Ørsted went to the END\n"})


async def test_a_string_that_was_not_checked_never_passes(monkeypatch):
    subject = raw_field({"not": {"pattern": PASSWORD}})
    assert TOO_LONG in (await refused(subject, {"x": "A" * 200_000}))[0]
    monkeypatch.setattr(raw_schemas, "_MAX_SECONDS", -1)
    assert TOO_LONG in (await refused(subject, {"x": "a"}))[0]


@pytest.mark.parametrize("pattern", ["(?=a", 5])
def test_a_wrong_pattern_is_a_wrong_definition(pattern):
    with pytest.raises(ValueError, match="valid JSON Schema"):
        raw_field({"pattern": pattern, "description": "(?=a)"})
