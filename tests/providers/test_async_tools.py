"""The two places where a provider's protocol acts on the runtime: waiting, and cancelling."""

import asyncio
import json

import pytest
from google import genai
from google.genai import types as google
from google.genai.live import AsyncSession
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

from tests.providers import wire
from toolrt import (
    CancelUnknownError,
    RunContext,
    Runtime,
    Status,
    ToolCall,
    ToolFlag,
    ToolResult,
    tool,
)
from toolrt.providers import ShapeError, anthropic, gemini_live


@tool
async def export(ctx: RunContext[asyncio.Event]) -> str:
    """Export in the background."""
    await ctx.update("started")
    await ctx.userdata.wait()
    return "exported"


@pytest.fixture
async def rt():
    async with Runtime([export], userdata=asyncio.Event()) as runtime:
        yield runtime
        runtime.userdata.set()


def statuses(results, **options):
    [message] = anthropic.render(results, native_async=True, **options)
    return {block["tool_use_id"]: block["status"] for block in message["content"]}


async def test_wait_is_answered_when_a_result_is_ready(rt):
    started = await anthropic.answer(rt, [ToolCall("export", None, "a")])
    assert statuses(started) == {"a": "running"}
    waiting = asyncio.create_task(anthropic.answer(rt, [ToolCall("wait", {}, "w")]))
    for _ in range(20):
        await asyncio.sleep(0)
    assert not waiting.done()
    rt.userdata.set()
    assert statuses(await waiting) == {"a": "completed", "w": "completed"}


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ({"timeout_seconds": 0}, 600),
        ('{"timeout_seconds": 0}', 600),
        ({"timeout_seconds": 600}, 0),
        ({"timeout_seconds": "soon"}, 0),
        ('{"timeout_seconds": NaN}', 0),
        (None, 0),
        ("[", 0),
    ],
)
async def test_wait_ends_at_the_earlier_limit(rt, arguments, limit):
    await rt.call("export")
    results = await anthropic.answer(rt, [ToolCall("wait", arguments, "w")], max_wait_seconds=limit)
    assert statuses(results) == {"w": "completed"}


async def test_wait_with_nothing_running_is_answered_at_once(rt):
    results = await anthropic.answer(rt, [ToolCall("wait", {}, "w")], max_wait_seconds=600)
    assert statuses(results) == {"w": "completed"}


def test_a_wait_that_the_user_interrupted_is_never_left_running():
    assert statuses([], calls=[ToolCall("wait", {}, "w")]) == {"w": "completed"}


@pytest.mark.parametrize("convert", [dict, google.LiveServerMessage.model_validate])
async def test_a_live_cancellation_stops_all_that_can_be_stopped_at_once(convert):
    started, cleanups, release = asyncio.Barrier(4), asyncio.Barrier(2), asyncio.Event()

    @tool(flags=ToolFlag.CANCELLABLE)
    async def search() -> None:
        """Search."""
        try:
            await started.wait()
            await asyncio.Event().wait()
        finally:
            await cleanups.wait()  # One at a time, the first would wait here for good.

    @tool
    async def pay() -> str:
        """Pay."""
        await started.wait()
        await release.wait()
        return "paid"

    async with Runtime([search, pay]) as rt:
        made = [("a", "search", {}), ("b", "pay", {}), ("c", "search", {})]
        message = convert(wire.response("gemini_live", made))
        handles = [rt.submit(call) for call in gemini_live.parse(message)]
        assert await gemini_live.cancel(rt, message) == []
        await started.wait()
        message = convert({"toolCallCancellation": {"ids": ["a", "b", "c", "gone"]}})
        assert gemini_live.parse(message) == []
        assert await gemini_live.cancel(rt, message) == ["a", "c"]
        release.set()
        assert [(await h.reply()).status for h in handles] == ["cancelled", "ok", "cancelled"]


async def test_a_cancel_that_no_worker_acknowledges_does_not_end_the_hosts_loop():
    class Unreachable:
        async def cancel(self, call_id):
            if call_id == "elsewhere":
                raise CancelUnknownError
            return True

    message = {"toolCallCancellation": {"ids": ["elsewhere", "here"]}}
    assert await gemini_live.cancel(Unreachable(), message) == ["here"]


async def test_a_malformed_cancellation_is_an_error(rt):
    with pytest.raises(ShapeError, match="'ids' is not a list"):
        await gemini_live.cancel(rt, {"toolCallCancellation": {"ids": "abc"}})


async def test_send_goes_through_googles_own_session():
    received = asyncio.Queue()

    async def listen(socket):
        async for text in socket:
            received.put_nowait(json.loads(text))

    results = [
        ToolResult("a", "export", Status.RUNNING, "started", final=False),
        ToolResult("b", "inner", Status.OK, "nested", parent="a"),
    ]
    messages = gemini_live.render(results, native_async=True)
    async with serve(listen, "127.0.0.1", 0) as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with connect(url, proxy=None) as socket:
            with genai.Client(api_key="unused") as client:
                await gemini_live.send(AsyncSession(client._api_client, socket), messages)
            arrived = [await received.get() for _ in messages]
    assert [google.LiveClientMessage(**m) for m in arrived] == [
        google.LiveClientMessage(**m) for m in messages
    ]
