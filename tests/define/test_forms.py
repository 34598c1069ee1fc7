"""Each way to define a tool gives one that runs."""

import copy
import dataclasses
import functools
import inspect
import json
import math
import subprocess
import sys
import threading
import typing
import weakref
from typing import Annotated, Generic, NotRequired, TypeVar

import pytest
from pydantic import BaseModel, Field

from tests.arguments.helpers import accepted, echo, raw, refused
from toolrt import RunContext, Runtime, ToolFlag, tool

T = TypeVar("T")


class Model(BaseModel):
    city: str


class GenericModel(BaseModel, Generic[T]):
    city: T


@dataclasses.dataclass
class Data:
    city: str


class Keys(typing.TypedDict):
    city: str
    days: NotRequired[int]


class Node(BaseModel):
    children: list["Node"] = []


@tool(flags=ToolFlag.CANCELLABLE, timeout=3)
async def greet(name: str, ctx: RunContext[str], mark: str = "!") -> str:
    """Greet someone."""
    return f"{ctx and ctx.userdata} {name}{mark}"


class Shop:
    def __init__(self, stock):
        self.stock = stock

    @tool(on_duplicate="reject")
    async def count(self, item: str):
        return self.stock[item]

    @tool
    @classmethod
    def kind(cls):
        return cls.__name__

    @tool
    @staticmethod
    def double(n: int):
        return 2 * n

    async def __call__(self, item: str):
        """Say whether it is in stock."""
        return item in self.stock


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (Model, Model(city="Oslo")),
        (GenericModel[str], GenericModel[str](city="Oslo")),
        (Data, Data("Oslo")),
        (Keys, {"city": "Oslo"}),
        ({"properties": {"city": {"type": "string"}}, "required": ["city"]}, {"city": "Oslo"}),
    ],
)
async def test_each_kind_of_parameters(parameters, expected):
    subject = raw(parameters)
    assert await accepted(subject, '{"city": "Oslo"}') == expected
    assert await refused(subject, "{}") == ["city: Field required"]
    assert (subject.json_schema["type"], subject.json_schema["required"]) == ("object", ["city"])


async def test_without_parameters_the_arguments_are_a_fresh_empty_dict():
    subject = raw(None)
    (await accepted(subject, "{}"))["left"] = "over"
    assert await accepted(subject, "{}") == await accepted(subject, '{"a": 1}') == {}
    assert subject.json_schema == {"type": "object", "properties": {}}


async def test_a_recursive_model_is_an_object_at_the_top():
    subject = raw(Node)
    assert "$ref" not in subject.json_schema
    assert list(subject.json_schema["properties"]) == ["children"]
    assert await accepted(subject, {"children": [{"children": None}]}) == Node(children=[Node()])


async def test_an_anonymous_tool_takes_its_key():
    anonymous = tool(execute=echo)
    async with Runtime({"first": anonymous, "second": anonymous}) as rt:
        assert [each.name for each in rt.tools] == ["first", "second"]
    assert anonymous.name == ""


async def test_the_context_is_injected_and_hidden():
    assert greet.json_schema == {
        "type": "object",
        "properties": {"name": {"type": "string"}, "mark": {"type": "string", "default": "!"}},
        "required": ["name"],
        "additionalProperties": False,
    }
    async with Runtime([greet], userdata="Hello") as rt:
        assert (await rt.call("greet", {"name": "A"})).output == "Hello A!"
        assert (await rt.call("greet", {"name": "A", "ctx": "forged"})).status == "invalid"


async def test_a_decorated_function_is_still_itself():
    assert await greet("A", None, mark="?") == "None A?"
    assert (greet.__name__, greet.__doc__) == ("greet", "Greet someone.")
    assert list(inspect.signature(greet).parameters) == ["name", "ctx", "mark"]


async def test_every_kind_of_parameter_and_any_name():
    @tool
    def odd(schema, ctx: RunContext | None, /, _x: int, *, model_config: int, type: int, self=0):
        return schema, ctx.name, _x, model_config, type, self

    sent = {"schema": [1], "_x": 2, "model_config": 3, "type": 4}
    assert await accepted(odd, sent) == ([1], "odd", 2, 3, 4, 0)


async def test_fields_constrain_and_rename():
    @tool
    def page(start: Annotated[int, Field(alias="from", ge=0)] = 1, size: int = Field(5, le=9)):
        return start, size

    assert await accepted(page, {}) == (1, 5)
    assert await accepted(page, {"from": 2}) == (2, 5)
    assert len(await refused(page, {"from": -1, "size": 10})) == 2


async def test_a_default_that_is_not_json_stays_out_of_the_schema():
    sentinel = object()

    @tool(on_duplicate="reject", duplicate_key="args")
    def search(limit: float = math.inf, after: str = sentinel):
        return limit, after is sentinel

    assert "default" not in json.dumps(search.json_schema)
    assert await accepted(search, {}) == (math.inf, True)


async def test_a_method_is_bound_to_its_own_instance():
    first = Shop({"tea": 1})
    assert await accepted(first.count, {"item": "tea"}) == await first.count("tea") == 1
    second = copy.copy(first)
    second.stock = {"tea": 2}
    assert await accepted(second.count, {"item": "tea"}) == await Shop.count(second, "tea") == 2
    assert second.count.on_duplicate == "reject"
    assert list(second.count.json_schema["properties"]) == ["item"]
    assert first.count._plan.validate is second.count._plan.validate


async def test_class_and_static_methods():
    class Kiosk(Shop):
        pass

    assert await accepted(Kiosk.kind, {}) == Kiosk({}).kind() == "Kiosk"
    assert await accepted(Shop.double, {"n": 2}) == Shop({}).double(2) == 4


async def test_a_method_under_any_name_for_its_instance():
    class Counter:
        @tool
        def add(this, n: int):
            return type(this).__name__, n

    assert await accepted(Counter().add, {"n": 1}) == ("Counter", 1)


async def test_bound_arguments_are_hidden_and_cannot_be_overridden():
    async def query(db: "NotDefined", table: str, tenant: object):  # noqa: F821
        """Query a table."""
        return db, table, tenant

    subject = tool(functools.partial(query, "db", tenant="mine"))
    assert (subject.name, subject.description) == ("query", "Query a table.")
    assert await accepted(subject, {"table": "t"}) == ("db", "t", "mine")
    assert await refused(subject, {"table": "t", "tenant": "theirs"})


async def test_callable_objects_and_bound_methods():
    shop = Shop({"tea": 1})
    for subject in (tool(shop), tool(shop.__call__, name="has")):
        assert subject.description == "Say whether it is in stock."
        assert inspect.iscoroutinefunction(subject.execute)
        assert await accepted(subject, {"item": "tea"}) is True


async def test_a_plain_wrapper_around_an_async_function():
    async def inner(n: int):
        return n, threading.current_thread()

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        return inner(*args, **kwargs)

    assert await accepted(tool(wrapper), {"n": "1"}) == (1, threading.current_thread())


async def test_replace_wraps_a_body_and_keeps_the_rest():
    async def shout(args, ctx):
        return (await greet.execute(args, ctx)).upper()

    loud = greet.replace(name="shout", execute=shout)
    assert await accepted(loud, {"name": "a"}) == "NONE A!"
    assert (loud.timeout, loud.flags, loud.description) == (
        3,
        ToolFlag.CANCELLABLE,
        "Greet someone.",
    )
    assert loud._plan.validate is greet._plan.validate
    assert greet.name == "greet"


def test_a_tool_is_immutable_and_has_identity():
    for subject in (greet, raw(None)):
        with pytest.raises(AttributeError, match="replace"):
            subject.timeout = 1
        with pytest.raises(AttributeError):
            del subject.name
        assert weakref.ref(subject)() is copy.deepcopy(subject) is subject
        assert len({subject, subject.replace()}) == 2


async def test_changing_a_schema_does_not_change_the_tool():
    schema = {"type": "object", "required": ["a"]}
    subject = raw(schema)
    schema["required"].clear()
    subject.json_schema["required"].clear()
    assert subject.json_schema["required"] == ["a"]
    assert await refused(subject, {}) == ["a: Field required"]


def test_an_ordinary_tool_imports_nothing_that_it_does_not_need():
    code = (
        "import sys, toolrt\n"
        "@toolrt.tool\n"
        "def f(a: int): 'Do it.'\n"
        "print({'jsonschema_rs', 'docstring_parser'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def lookup(db, query: str, owner: str):
    """Look it up."""
    return db, query, owner


def named_partial():
    bound = functools.partial(lookup, "db", owner="me")
    bound.__name__ = "mine"
    return bound


def decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        functools.update_wrapper(functools.partial(lookup, "db", owner="me"), lookup),
        decorated(functools.update_wrapper(functools.partial(lookup, "db", owner="me"), lookup)),
        functools.partial(decorated(lookup), "db", owner="me"),
        named_partial(),
        functools.partial(named_partial()),
    ],
)
async def test_what_any_layer_has_bound_is_out_of_the_models_reach(function):
    made = tool(function)
    assert (made.description, list(made.json_schema["properties"])) == ("Look it up.", ["query"])
    assert await accepted(made, {"query": "q"}) == ("db", "q", "me")
    assert await refused(made, {"query": "q", "owner": "you"}) == [
        "owner: Extra inputs are not permitted"
    ]


async def test_a_standard_typeddict_works_inside_other_types():
    class Point(typing.TypedDict, total=False):
        x: typing.Required[int]
        y: int

    class Path(typing.TypedDict):
        points: Annotated[list[Point], Field(min_length=1)]

    @tool
    def draw(path: Path, origin: Point | None = None):
        return path, origin

    assert draw.json_schema["$defs"].keys() == {"Path", "Point"}
    sent = {"path": {"points": [{"x": "1"}]}, "origin": {"x": 0, "y": None}}
    assert await accepted(draw, sent) == ({"points": [{"x": 1}]}, {"x": 0})
    assert "at least 1" in (await refused(draw, {"path": {"points": []}}))[0]
