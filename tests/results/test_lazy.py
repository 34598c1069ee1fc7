"""Work that a body leaves in its return value is done as part of the body."""

import asyncio
import concurrent.futures
import dataclasses
import io
import itertools
import json
import sqlite3
import threading
from collections import OrderedDict, deque, namedtuple
from collections.abc import Iterable
from contextlib import closing
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from toolrt import RunContext, ToolError, ToolFlag, ToolResult, tool
from toolrt._results import lazy

either_body = pytest.mark.parametrize("plain", [False, True], ids=["async", "plain"])


def giving(make, plain=False, **options):
    async def give():
        return make()

    return tool(make if plain else give, name="give", description="", **options)


async def pay(euros=5):
    await asyncio.sleep(0)
    return f"paid {euros}"


async def forgets_twice():
    return pay()


async def ticks():
    yield 1
    yield pay()


def done_future():
    future = concurrent.futures.Future()
    future.set_result(iter([1]))
    return future


class Page(BaseModel, frozen=True, extra="allow"):
    items: Iterable[int]
    source: Any = Field(None, exclude=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    items: Any


class Query:
    def __iter__(self):
        yield 1


Pair = namedtuple("Pair", "left right")


@either_body
@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: [pay(1), pay(2)], ["paid 1", "paid 2"]),
        (lambda: {"receipt": forgets_twice()}, {"receipt": "paid 5"}),
        (lambda: map(pay, [1]), ["paid 1"]),
        (lambda: {pay()}, ["paid 5"]),
        (ticks, [1, "paid 5"]),
        (done_future, [1]),
        (Query, [1]),
        (lambda: (zip("a", [1], strict=True) for _ in range(1)), [[["a", 1]]]),
        (lambda: OrderedDict(a=deque([Pair(iter([1]), 2)])), {"a": [[[1], 2]]}),
        (lambda: Page(items=iter([1]), more=iter([2])), {"items": [1], "more": [2]}),
        (lambda: Box(iter([1])), {"items": [1]}),
        (lambda: [iter([1])] * 2, [[1], [1]]),
    ],
)
async def test_lazy_values_give_their_data_everywhere(start, make, data, plain):
    result = await (await start(giving(lambda: make(), plain))).call("give")
    assert (result.status, json.loads(result.content)) == ("ok", data)
    assert ToolResult.from_json(result.to_json()).output == data


@either_body
async def test_a_forgotten_await_is_awaited(start, plain):
    result = await (await start(giving(lambda: pay(), plain))).call("give")
    assert (result.status, result.output) == ("ok", "paid 5")


async def test_middleware_sees_the_finished_value_and_may_forget_to_await(start):
    seen = []

    async def forgetful(ctx, args, run):
        return run(args)

    async def watch(ctx, args, run):
        seen.append(await run(args))
        return seen[0]

    rt = await start(giving(lambda: map(pay, [1])), middleware=[forgetful, watch])
    assert [(await rt.call("give")).output] == seen == [["paid 1"]]


async def test_an_update_is_finished_too(start):
    @tool
    async def report(ctx: RunContext):
        await ctx.update({"so_far": iter([1])})

    assert (await (await start(report)).call("report")).output == {"so_far": [1]}


@either_body
async def test_a_failure_halfway_is_the_body_s_and_nothing_runs_after_it(start, plain):
    sent = []

    def send(order):
        if order == 2:
            raise ToolError("Order 2 is closed.")
        sent.append(order)

    rt = await start(giving(lambda: [map(send, [1, 2, 3]), pay()], plain))
    result = await rt.call("give")
    assert (result.status, result.content, sent) == ("error", "Order 2 is closed.", [1])


async def test_a_cursor_is_read_on_the_thread_that_made_it(start):
    def rows():
        with closing(sqlite3.connect(":memory:")) as db:
            yield from db.execute("select 1")
        yield threading.get_ident()

    def query():
        return {"thread": threading.get_ident(), "rows": rows()}

    output = (await (await start(tool(query))).call("query")).output
    assert output["rows"] == [(1,), output["thread"]]


async def test_the_host_s_own_objects_are_left_as_they_were(start):
    source = iter([9])
    kept = {"page": Page(items=[1], source=source), "same": [1]}
    output = (await (await start(giving(lambda: kept))).call("give")).output
    assert (output["page"].items, output["same"] is kept["same"]) == ([1], True)
    assert kept["page"].items != [1]
    assert list(source) == [9]


def endless_depth():
    yield endless_depth()


@either_body
@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: itertools.count(), "1000 items"),
        (lambda: ({"text": "x" * 2**20} for _ in itertools.count()), "4000000 bytes"),
        (lambda: endless_depth(), "256 levels"),
    ],
)
async def test_an_endless_value_is_stopped(start, monkeypatch, make, limit, plain):
    monkeypatch.setattr(lazy, "MAX_ITEMS", 1000)
    monkeypatch.setattr(lazy, "MAX_BYTES", 4_000_000)
    result = await (await start(giving(make, plain))).call("give")
    assert result.status == "error"
    assert f"grew past {limit}" in result.content


@either_body
async def test_a_cancel_stops_an_iterator_and_lets_it_clean_up(start, plain):
    loop = asyncio.get_running_loop()
    begun = asyncio.Event()
    threads = []

    def endless():
        threads.append(threading.get_ident())
        loop.call_soon_threadsafe(begun.set)
        try:
            yield from itertools.count()
        finally:
            threads.append(threading.get_ident())

    rt = await start(giving(lambda: endless(), plain, flags=ToolFlag.CANCELLABLE))
    handle = rt.submit("give")
    await begun.wait()
    await rt.cancel(handle.call_id)
    assert (await handle.result()).status == "cancelled"
    assert threads == [threads[0]] * 2


async def test_the_timeout_covers_a_forgotten_await(start):
    hangs = giving(lambda: asyncio.Event().wait(), flags=ToolFlag.CANCELLABLE, timeout=0.001)
    assert (await (await start(hangs)).call("give")).status == "timed_out"


@given(
    st.recursive(
        st.sampled_from([1, "a", None, b"", 1j, range(1), bytearray(1), iter([]), Query()]),
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner)
            | st.dictionaries(st.text("ab"), inner)
            | st.builds(Box, inner)
        ),
        max_leaves=6,
    )
)
def test_the_shortcut_changes_nothing(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_is_built_in_data", lambda value: False)
        expected = lazy.is_lazy(value)
    assert lazy.is_lazy(value) == expected


@either_body
@pytest.mark.parametrize(
    ("error", "content"),
    [(ToolError("Declined."), "Declined."), (KeyError("k"), "give failed with an internal error.")],
)
async def test_an_exception_that_is_returned_is_no_success(start, plain, error, content):
    result = await (await start(giving(lambda: error, plain))).call("give")
    assert (result.status, result.content, result.exception) == ("error", content, error)


async def test_a_tool_error_among_results_keeps_its_message(start):
    outcomes = [1, ToolError("Declined."), KeyError("secret")]
    result = await (await start(giving(lambda: outcomes))).call("give")
    assert result.content == '[1,{"error":"Declined."},"[KeyError: not available as text]"]'


@either_body
async def test_a_buffer_gives_all_that_was_written_to_it(start, plain):
    buffer = io.StringIO()
    buffer.write("a,b\n1,2")
    result = await (await start(giving(lambda: buffer, plain))).call("give")
    assert result.content == "a,b\n1,2"
