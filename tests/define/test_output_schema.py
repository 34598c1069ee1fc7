"""An output schema is given only where the results really meet it."""

import dataclasses
import datetime as dt
import json
from collections.abc import Awaitable, Iterable
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any

import jsonschema
import pytest
from pydantic import BaseModel, Field, PlainSerializer, RootModel, computed_field
from typing_extensions import TypedDict

from tests.arguments.helpers import send
from toolrt import Image, tool


class Order(BaseModel, extra="forbid"):
    order_id: str = Field(serialization_alias="orderId")
    total: Decimal = Decimal("1.50")
    note: str = Field("", exclude=True)
    parts: "list[Order]" = []

    @computed_field
    def size(self) -> int:
        return len(self.parts)


class RushOrder(Order):
    hours: int = 1


@dataclasses.dataclass
class Entry:
    path: PurePosixPath
    at: dt.datetime


class Page(TypedDict):
    orders: Iterable[Order]


class Renamed(TypedDict):
    order_id: Annotated[str, Field(alias="orderId")]


@dataclasses.dataclass
class Shot:
    picture: Image


def returning(annotation, value=None):
    async def give():
        return value

    give.__annotations__["return"] = annotation
    return tool(give)


ORDER = Order(order_id="A", parts=[Order(order_id="B")])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Order, ORDER),
        ("Order", RushOrder(order_id="A")),
        (Awaitable[Order], ORDER),
        (Entry, Entry(PurePosixPath("a"), dt.datetime(2020, 1, 2))),
        (Page, {"orders": [ORDER]}),
        (Order | Entry, ORDER),
        (dict[str, Order], {"a": ORDER}),
        (dict, {}),
    ],
)
async def test_a_result_meets_its_schema(annotation, value):
    subject = returning(annotation, value)
    schema = subject.output_schema
    assert schema["type"] == "object"
    jsonschema.validate(json.loads((await send(subject, None)).content), schema)


def test_it_describes_what_is_written_not_what_is_read():
    schema = returning(Order).output_schema
    assert list(schema["properties"]) == ["orderId", "total", "parts", "size"]
    assert schema["properties"]["total"]["type"] == "string"


@pytest.mark.parametrize(
    "annotation",
    [
        None, Any, str, list[Order], Order | None, Order | str, RootModel[list[int]], Image, Shot,
        "Undefined", 5, Renamed, dict[str, Annotated[int, PlainSerializer(str, return_type=str)]],
    ],
    ids=str,
)  # fmt: skip
def test_there_is_none_for_anything_else(annotation):
    assert returning(annotation).output_schema is None


def test_it_follows_the_body_through_methods_and_copies():
    class Shop:
        @tool
        def find(self) -> Entry: ...

    async def execute(args, ctx) -> Order: ...

    find = Shop().find
    assert find.replace(name="other").output_schema["title"] == "Entry"
    assert find.replace(execute=execute).output_schema["title"] == "Order"
    assert find.replace(execute=lambda args, ctx: "text").output_schema is None
    assert tool(name="t", execute=execute).output_schema["title"] == "Order"


@pytest.mark.parametrize("given", [None, {"type": "object", "required": ["id"]}])
def test_one_that_is_given_wins_and_is_kept(given):
    subject = returning(Order).replace(output_schema=given)
    assert subject.output_schema == given
    assert subject.replace(execute=lambda args, ctx: {}).output_schema == given


def test_a_reader_cannot_change_it():
    for subject in returning(Order), returning(str).replace(output_schema={"required": ["id"]}):
        subject.output_schema["required"].clear()
        assert subject.output_schema["required"]


@pytest.mark.parametrize("wrong", [Order, "object", {"default": object()}])
def test_a_wrong_one_fails_at_once(wrong):
    with pytest.raises((TypeError, ValueError), match=r"Tool 'give'.*JSON"):
        returning(Order).replace(output_schema=wrong)
