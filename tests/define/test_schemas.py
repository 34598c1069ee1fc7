"""The schema that the model sees."""

import inspect
import json
import math
import subprocess
import sys
from typing import Annotated, Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from tests.arguments.helpers import accepted, echo, raw, typed_field
from toolrt import tool
from toolrt._define.pydantic_types import signature_schemas
from toolrt._define.simple_types import Parameter, simple_schemas

LONE = "a\ud800"

simple = st.recursive(
    st.sampled_from([str, int, float, bool, Literal["a"], Literal["b", "a"]]),
    lambda inner: inner.map(lambda t: list[t]) | inner.map(lambda t: Optional[t]),  # noqa: UP045
    max_leaves=3,
)
parameters = st.builds(
    Parameter,
    type=simple,
    metadata=st.sampled_from([[], ["A note."]]),
    default=st.sampled_from([inspect.Parameter.empty, None, 0, 1.5, True, "", "é"]),
    description=st.sampled_from([None, "", "Two\n  lines."]),
)


def without_notes(core):
    return {name: {**field, "metadata": None} for name, field in core["fields"].items()}


@given(st.dictionaries(st.sampled_from(["b", "a", "_c", "type", "title", "schema"]), parameters))
def test_simple_types_get_the_schemas_that_pydantic_would_give(signature):
    core, schema = simple_schemas(signature)
    their_core, their_schema = signature_schemas(signature, {})
    assert json.dumps(schema) == json.dumps(their_schema)
    assert without_notes(core) == without_notes(their_core)


def test_a_simple_tool_is_defined_and_called_without_pydantics_generator():
    program = """
import asyncio, sys, toolrt

@toolrt.tool(on_duplicate="reject", duplicate_key="args")
async def find(city: str, days: list[int] | None = None): ...

async def main():
    async with toolrt.Runtime([find]) as rt:
        for sent in {"city": "Oslo"}, {"city": "Oslo", "days": "[1]"}, {}:
            print((await rt.call("find", sent)).status)

asyncio.run(main())
print("pydantic" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["ok", "ok", "invalid", "False"]


class Inner(BaseModel):
    text: str = LONE


@pytest.mark.parametrize(
    ("kind", "default"),
    [(str, LONE), (list[str], [LONE]), (dict, {LONE: 1}), (Inner, Inner()), (float, math.inf)],
    ids=["string", "item", "key", "model", "infinity"],
)
async def test_a_default_that_json_cannot_hold_applies_but_is_not_shown(kind, default):
    subject = typed_field(kind, default)
    assert "default" not in json.dumps(subject.json_schema)
    assert await accepted(subject, {}) == {"x": default}


@pytest.mark.parametrize(
    "define",
    [
        lambda: typed_field(Annotated[str, LONE]),
        lambda: typed_field(Literal[LONE]),
        lambda: typed_field(Annotated[str, Field(examples=[LONE])]),
        lambda: raw({"properties": {"x": {"default": LONE}}}),
        lambda: raw({"properties": {LONE: {}}}),
        lambda: tool(name="subject", description=LONE, execute=echo),
    ],
)
def test_a_lone_surrogate_elsewhere_is_a_wrong_definition(define):
    with pytest.raises(ValueError, match=r"Tool 'subject'.*lone surrogate"):
        define()


def test_a_schema_too_deep_to_show_is_a_wrong_definition():
    schema = {}
    for _ in range(110):
        schema = {"properties": {"x": schema}}
    with pytest.raises(ValueError, match=r"Tool 'subject'.*200 deep"):
        raw(schema)
