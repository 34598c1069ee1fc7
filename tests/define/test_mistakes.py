"""A wrong definition fails at once, naming the tool and the remedy."""

import math
import socket
import threading
from collections.abc import Callable

import pytest
from pydantic import BaseModel, Field, RootModel

from tests.arguments.helpers import echo, raw
from tests.define.test_forms import Model, Shop, greet
from toolrt import Runtime, tool


async def decide(args):
    return False


class Unfinished(BaseModel):
    part: "Nowhere"  # noqa: F821


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        *(("timeout", value, ValueError) for value in (0, -1, math.nan)),
        *(("timeout", value, TypeError) for value in ("5", True)),
        *(("remember", value, ValueError) for value in (-1, math.nan, math.inf)),
        *(("remember", value, TypeError) for value in (None, True)),
        *(("max_concurrency", value, ValueError) for value in (0, -1)),
        *(("max_concurrency", value, TypeError) for value in (1.5, True)),
        *(("flags", value, ValueError) for value in (8, -1)),
        *(("flags", value, TypeError) for value in ("CANCELLABLE", True)),
        *((hook, decide, TypeError) for hook in ("duplicate_key", "needs_approval", "enabled")),
        ("needs_approval", lambda: True, TypeError),
        ("needs_approval", lambda args: (yield), TypeError),
        ("needs_approval", "no", TypeError),
        ("enabled", 0, TypeError),
        ("sequential", 1, TypeError),
        ("description", 5, TypeError),
        ("on_duplicate", "ignore", ValueError),
        ("duplicate_key", "city", ValueError),
        ("duplicate_within", "user", ValueError),
        ("retries", 3, TypeError),
    ],
)
def test_a_wrong_option(option, value, error):
    for define in (
        lambda **options: tool(name="greet", execute=echo, **options),
        lambda **options: tool(**options)(greet.__wrapped__),
        greet.replace,
    ):
        with pytest.raises(error, match=f"^Tool 'greet': .*{option}"):
            define(**{option: value})


@pytest.mark.parametrize("name", ["", " ", "a\nb"])
def test_a_wrong_name(name):
    with pytest.raises(ValueError, match="name must be"):
        tool(name=name, execute=echo)


def test_enabled_is_a_function_or_none():
    assert greet.replace(enabled=True).enabled is None
    assert greet.replace(enabled=False).enabled("anyone") is False


def star(*values: int): ...
def stars(**values: int): ...
def bare_context(ctx): ...
def their_context(ctx: type("RunContext", (list,), {})[str]): ...
def foreign(lock: threading.Event): ...
def callback(then: Callable[[], None]): ...
def unfinished(value: Unfinished): ...
def bad_pattern(text: str = Field(pattern="(")): ...
def collides(confirm_duplicate: bool): ...
def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (star, r"\*values. Name each parameter"),
        (stars, r"\*\*values. Name each parameter"),
        (bare_context, "annotate 'ctx' as RunContext"),
        (their_context, r"another library's RunContext.*adopt\(\)"),
        (foreign, "read from JSON.*threading.Event"),
        (callback, "read from JSON"),
        (unfinished, "Nowhere"),
        (bad_pattern, "wrong constraint"),
        (collides, "Rename yours"),
        (generator, r"ctx.update\(\)"),
        (async_generator, r"ctx.update\(\)"),
        (lambda: None, "Pass name="),
        (greet, r"replace\(\)"),
        (Model, "parameters="),
    ],
)
def test_a_wrong_function(function, remedy):
    with pytest.raises((TypeError, ValueError), match=f"^Tool '{function.__name__}': .*{remedy}"):
        tool(function, on_duplicate="confirm")


@pytest.mark.parametrize(
    ("parameters", "remedy"),
    [
        (int, "must be a pydantic model"),
        (Model(city="A"), "must be a pydantic model"),
        (Unfinished, "Nowhere"),
        (RootModel[list[int]], "describe an object"),
        ({"type": "array"}, "describe an object"),
        ({"city": {"type": "string"}}, "describe an object"),
        ({"city": str}, "plain JSON"),
        ({"type": "object", "default": math.nan}, "plain JSON"),
        ({"properties": {"a": {"type": "text"}}}, "properties.a.type"),
        ({"properties": {"a": {"pattern": "("}}}, "valid JSON Schema"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "gone"),
    ],
)
def test_wrong_parameters(parameters, remedy):
    with pytest.raises((TypeError, ValueError), match=f"^Tool 'subject': .*{remedy}"):
        raw(parameters)


@pytest.mark.parametrize(
    ("define", "remedy"),
    [
        (lambda: tool("search"), "name='search'"),
        (lambda: tool(execute=None), "must be a function"),
        (lambda: tool(execute=lambda args: None), r"must take \(args, ctx\)"),
        (lambda: tool(parameters=Model), "needs execute="),
        (lambda: tool(star, execute=echo), "not both"),
        (lambda: Runtime([Shop.count]), "from an instance"),
        (lambda: Shop.count.replace(timeout=1), "from an instance"),
    ],
)
def test_a_wrong_form(define, remedy):
    with pytest.raises(TypeError, match=remedy):
        define()


@pytest.mark.parametrize("keyword", ["$ref", "$schema"])
def test_a_schema_fetches_nothing(keyword, tmp_path):
    file = tmp_path / "schema.json"
    file.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/schema.json", file.as_uri()):
            with pytest.raises(ValueError, match="nothing is fetched"):
                raw({"type": "object", keyword: address})
        with pytest.raises(BlockingIOError):
            server.accept()
