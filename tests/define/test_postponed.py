"""Annotations that are strings until something resolves them."""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from typing import TYPE_CHECKING, NotRequired, TypedDict

import pytest
from pydantic import BaseModel

from tests.arguments.helpers import accepted, raw
from toolrt import RunContext, tool

if TYPE_CHECKING:
    from decimal import Decimal


async def test_local_names_resolve():
    class Place(BaseModel):
        city: str

    class Agent:
        @tool
        async def go(self, to: Place, ctx: RunContext[Agent]) -> Decimal:
            return to, ctx.name

    assert await accepted(Agent().go, {"to": {"city": "A"}}) == (Place(city="A"), "go")


async def test_local_names_inside_local_classes_resolve():
    class Size(enum.Enum):
        BIG = "big"

    @dataclasses.dataclass
    class Box:
        size: Size

    class Crate(TypedDict):
        size: Size
        label: NotRequired[str]

    class Order(BaseModel):
        line: Line

    class Line(BaseModel):
        size: Size

    @tool
    def pack(box: Box, crate: Crate):
        return box.size, crate["size"]

    big = {"size": "big"}
    assert await accepted(pack, {"box": big, "crate": big}) == (Size.BIG, Size.BIG)
    assert await accepted(raw(Box), big) == Box(Size.BIG)
    assert await accepted(raw(Crate), big) == {"size": Size.BIG}
    assert (await accepted(raw(Order), {"line": big})).line.size is Size.BIG


async def test_a_partial_of_a_tool_sees_the_functions_names():
    @tool
    async def greet(who: str, ctx: RunContext, times: int):
        return who * times

    assert await accepted(tool(functools.partial(greet, times=2)), {"who": "a"}) == "aa"


def test_a_name_for_type_checkers_only_is_an_error():
    def pay(amount: Decimal):
        pass

    with pytest.raises(TypeError, match=r"'pay'.*'amount'.*Decimal.*TYPE_CHECKING"):
        tool(pay)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
async def test_lazy_annotations_and_aliases():
    source = (
        "type Context = RunContext[int]\n"
        "@tool\n"
        "def first(n: int, ctx: RunContext[Later]) -> Later: return ctx.name\n"
        "@tool\n"
        "def second(n: int, context: Context): return context.name\n"
    )
    names = {"tool": tool, "RunContext": RunContext}
    exec(compile(source, "<lazy>", "exec", dont_inherit=True), names)
    for name in ("first", "second"):
        assert await accepted(names[name], {"n": 1}) == name
