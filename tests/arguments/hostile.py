"""Arguments built to exhaust a validator. `python -m tests.arguments.hostile` sends each one.

The process caps its own memory at 1 GB and each call's CPU time. That is not wall time, and the cap
is far above what a call needs, so a slow or busy machine does not fail it and a blow-up does.
Lists reach the size limit if TOOLRT_FULL is set, and an eighth of it otherwise.
"""

import asyncio
import math
import resource
import time
from fractions import Fraction
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model
from typing_extensions import TypeAliasType

from tests.effort import cases
from toolrt import Runtime, tool

MIB = 1 << 20
CPU_SECONDS = 5


class Sum(BaseModel):
    op: Literal["+"]
    of: "Sum | Product | list[int] | int"


class Product(BaseModel):
    op: Literal["*"]
    of: "Sum | Product | list[int] | int"


class Not(BaseModel):
    op: Literal["not"]
    of: "Not | Leaf" = Field(discriminator="op")


class Leaf(BaseModel):
    op: Literal["leaf"]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    n: int = 0


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    a: "Tree | None" = None
    b: "Tree | None" = None
    n: int = 0


class Row(BaseModel):
    a: int
    b: int | None = None
    c: str = ""


Form = create_model("Form", **{f"field_{n}": (int, ...) for n in range(60)})
Json = TypeAliasType("Json", "dict[str, Json] | list[Json] | int")


def takes(annotation):
    async def body(x: annotation):
        pass

    return tool(body, on_duplicate="confirm", duplicate_key="args")


def nest(opening, core, closing, depth):
    return opening * depth + core + closing * depth


def array(item, last=None):
    count = (cases(MIB // 8, full=MIB) - 1000) // (len(item) + 1)
    return "[" + f"{item}," * count + (last or item) + "]"


def keys(count):
    return "{" + ",".join(f'"{n:x}k":0' for n in range(count)) + "}"


def tree(depth, leaf):
    return leaf if not depth else '{{"a":{0},"b":{0}}}'.format(tree(depth - 1, leaf))


SUM = '{"op":"+","of":'
# Name, type, the value sent, and the status under the type and under its raw schema.
CASES = [
    ("wrong list", list[int], array('"x"'), "invalid", "invalid"),
    ("wrong list in a union", list[int] | None, array("[]"), "invalid", "invalid"),
    ("wrong at the end", list[int], array("1", '"x"'), "invalid", "invalid"),
    ("list to repair", list[int], array('"1"'), "ok", "ok"),
    ("list of broken JSON", list[list[int]], array('"[,]"'), "invalid", "invalid"),
    ("list at the limit", list[int], array("1"), "ok", "ok"),
    ("past the limit", str, '"' + "x" * MIB + '"', "invalid", "invalid"),
    ("empty rows", list[Row], array("{}"), "invalid", "invalid"),
    ("rows to repair", list[Row], array('{"a":"1","c":null}'), "ok", "ok"),
    ("missing fields", Form, f'{{"other":{array("[]")}}}', "invalid", "invalid"),
    ("wrong dict", dict[str, str], keys(100_000), "invalid", "invalid"),
    ("unknown keys", Closed, keys(100_000), "invalid", "invalid"),
    ("unknown keys by default", Row, keys(100_000), "invalid", "invalid"),
    ("single quotes", list[str], array("'a'"), "ok", "ok"),
    ("quotes with no end", str, "'" + "\\'\"" * 300_000, "invalid", "invalid"),
    ("long path", dict[str, Closed], f'{{"{"k" * 500_000}":{keys(50_000)}}}', "invalid", "invalid"),
    ("deep path", Tree, nest('{"a":', keys(100_000), "}", 190), "invalid", "invalid"),
    ("wrong tree", Tree, tree(15, '{"n":[]}'), "invalid", "invalid"),
    ("right tree", Tree, tree(14, '{"n":1}'), "ok", "ok"),
    ("union, wrong at 13", Sum, nest(SUM, '"x"', "}", 13), "invalid", "invalid"),
    ("union, wrong at 16", Sum, nest(SUM, '"x"', "}", 16), "invalid", "invalid"),
    ("union, wrong at 199", Sum, nest(SUM, '"x"', "}", 199), "invalid", "invalid"),
    ("union, right at 12", Sum, nest(SUM, "1", "}", 12), "ok", "ok"),
    ("union, right at 199", Sum, nest(SUM, "1", "}", 199), "invalid", "ok"),
    ("union, padded", Sum, nest(SUM, '"x"', "}", 16) + " " * 1_000_000, "invalid", "invalid"),
    ("union over junk", Sum, nest('{"of":', str([[]] * 900), "}", 13), "invalid", "invalid"),
    ("union over a list", Sum, nest(SUM, array("1", "[]"), "}", 12), "invalid", "invalid"),
    ("tagged union", Not, nest('{"op":"not","of":', '{"op":"leaf"}', "}", 198), "ok", "ok"),
    ("deep over a list", Json, nest("[", array("1", '"x"'), "]", 190), "invalid", "invalid"),
    ("not so deep over a list", Json, nest("[", array("1", '"x"'), "]", 25), "invalid", "invalid"),
    ("at the depth limit", Any, nest("[", "", "]", 199), "ok", "ok"),
    ("past the depth limit", Any, nest("[", "", "]", 200), "invalid", "invalid"),
    ("only brackets", Any, "[" * 1_000_000, "invalid", "invalid"),
    ("repeated keys", Any, array('{"a":1,"a":1}'), "ok", "ok"),
    ("deep repeated keys", Any, nest('{"a":1,"a":', array("1"), "}", 50), "invalid", "invalid"),
    ("infinity at the end", Any, array("1", "1e999"), "invalid", "invalid"),
    ("long integer", int, "9" * 1_000_000, "invalid", "invalid"),
    ("long integer in a string", int, f'"{"9" * 1_000_000}"', "invalid", "invalid"),
    ("long integers", list[int], array("9" * 4000), "ok", "ok"),
    ("huge exponent", Fraction, '"1e999999999"', "invalid", "ok"),
]


async def main():
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, ceiling = resource.getrlimit(resource.RLIMIT_CPU)
    for name, annotation, value, *statuses in CASES:
        typed = takes(annotation)
        raw = typed.replace(parameters=typed.replace(on_duplicate="allow").json_schema)
        for form, subject, expected in zip(("typed", "raw"), (typed, raw), statuses, strict=True):
            print(f"{name} ({form})", end=" ", flush=True)
            start = time.process_time()
            resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(start) + CPU_SECONDS, ceiling))
            async with Runtime([subject]) as rt:
                result = await rt.call("body", f'{{"x":{value}}}')
            resource.setrlimit(resource.RLIMIT_CPU, (ceiling, ceiling))
            print(f"{time.process_time() - start:.2f} s: {result.content[-70:]!r}", flush=True)
            assert result.status == expected
            assert len(result.content) < 6000


if __name__ == "__main__":
    asyncio.run(main())
