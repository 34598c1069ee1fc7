"""The agent loops in docs/examples, with the real SDK clients against scripted servers."""

import asyncio
import base64
import contextlib
import json
import os
import runpy
import sys
from pathlib import Path

import pytest
from aiohttp import web
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from tests.providers import wire
from tests.providers.sdk import check_messages, check_tools
from toolrt import CallFinished, Runtime, tool
from toolrt.providers import StreamedTurn, openai_chat

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@contextlib.asynccontextmanager
async def serving(handler):
    """Serve on loopback. A handler's failure is raised here, not lost in a log."""
    failures = []

    async def guarded(request):
        try:
            return await handler(request)
        except Exception as error:
            failures.append(error)
            return web.Response(status=400)

    runner = web.ServerRunner(web.Server(guarded))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        if failures:
            raise failures[0]


@contextlib.asynccontextmanager
async def running(script, *args, **env):
    pipe = asyncio.subprocess.PIPE
    env = os.environ | {"no_proxy": "127.0.0.1", "OPENAI_API_KEY": "unused"} | env
    process = await asyncio.create_subprocess_exec(
        sys.executable, EXAMPLES / script, *args, stdin=pipe, stdout=pipe, env=env
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


@pytest.mark.parametrize("flags", [[], ["--whole"]], ids=["streamed", "whole"])
async def test_the_chat_loop_against_a_server_that_leaves_ids_empty(flags):
    requests = []

    async def complete(request):
        requests.append(await request.json())
        calls = [("", "temperature", {"city": city}) for city in ("Oslo", "Atlantis")]
        whole, chunks = wire.response("openai_chat", calls), wire.events("openai_chat", calls)
        if len(requests) > 1:
            message = {"role": "assistant", "content": "Oslo has 4 degrees."}
            whole = {"choices": [{"message": message, "finish_reason": "stop"}]}
            chunks = [wire.chunk(finish="stop", **message)]
        if not requests[-1].get("stream"):
            return web.json_response(whole)
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=text, content_type="text/event-stream")

    async with (
        serving(complete) as url,
        running("openai_chat_loop.py", "m", "How warm?", "--base-url", url, *flags) as process,
    ):
        output, _ = await process.communicate()
    assert (process.returncode, output.strip()) == (0, b"Oslo has 4 degrees.")
    check_tools("openai_chat", requests[1]["tools"])
    check_messages("openai_chat", requests[1]["messages"])
    _, assistant, good, bad = requests[1]["messages"]
    assert [e["id"] for e in assistant["tool_calls"]] == [good["tool_call_id"], bad["tool_call_id"]]
    assert good["content"] == "4"
    assert bad["content"].startswith("Error: There is no station in Atlantis")


async def test_the_anthropic_loop_runs_a_tool_mid_stream_and_never_a_cut_off_one(
    capsys, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    example = runpy.run_path(str(EXAMPLES / "anthropic_stream_loop.py"))
    requests, first_has_run = [], asyncio.Event()

    async def stream(request):
        requests.append(await request.json())
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)

        async def send(*events):
            for event in events:
                await response.write(
                    f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()
                )

        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": usage}
        await send({"type": "message_start", "message": message})
        if len(requests) == 1:
            await send(*wire.block_events("anthropic", 0, "a", "count_stock", ['{"sku":', '"A1"}']))
            # The SDK reads this one as {"sku": "B2"}, which would pass for whole.
            start, *rest = wire.block_events("anthropic", 1, "b", "count_stock", ['{"sku": "B2"'])
            await send(start)
            await first_has_run.wait()
            await send(*rest, wire.stop_event("anthropic", "max_tokens"))
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Three."}
            await send(
                {"type": "content_block_start", "index": 0, "content_block": block},
                {"type": "content_block_delta", "index": 0, "delta": delta},
                {"type": "content_block_stop", "index": 0},
                wire.stop_event("anthropic", "end_turn"),
            )
        await send({"type": "message_stop"})
        return response

    async with (
        serving(stream) as url,
        AsyncAnthropic(base_url=url, api_key="unused") as client,
        Runtime([example["count_stock"]]) as rt,
    ):
        rt.subscribe(lambda event: isinstance(event, CallFinished) and first_has_run.set())
        history = [{"role": "user", "content": "In stock?"}]
        await example["streamed"](client, rt, history, model="m", max_tokens=9)
    assert capsys.readouterr().out == "Three."
    check_tools("anthropic", requests[1]["tools"])
    check_messages("anthropic", requests[1]["messages"])
    _, assistant, answers = requests[1]["messages"]
    whole, cut_off = answers["content"]
    assert [block["id"] for block in assistant["content"]] == ["a", "b"]
    assert whole == {"type": "tool_result", "tool_use_id": "a", "content": "3"}
    assert (cut_off["tool_use_id"], cut_off["is_error"]) == ("b", True)
    assert "cut off" in cut_off["content"]


async def test_the_voice_loop_survives_a_barge_in():
    outputs, over = {}, asyncio.Event()

    async def talk(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)

        async def send(*events):
            for event in events:
                await socket.send_json(event if isinstance(event, dict) else {"type": event})

        async def expect(kind):
            event = await socket.receive_json()
            assert event["type"] == kind
            return event

        async def expect_output():
            event = await expect("conversation.item.create")
            check_messages("openai_realtime", [event])
            assert outputs.setdefault(event["item"]["call_id"], event["item"]) is event["item"]

        def audio(data):
            return {"type": "response.output_audio.delta", "delta": base64.b64encode(data).decode()}

        try:
            check_tools("openai_realtime", (await expect("session.update"))["session"]["tools"])
            await send("input_audio_buffer.speech_started", "input_audio_buffer.committed")
            await expect("response.create")

            # One call starts, and the user barges in while the model writes a second.
            *events, ending = wire.events(
                "openai_realtime", [("a", "plan_route", {"city": "Oslo"})]
            )
            half = wire.item("b", "plan_route", '{"city": "Be', "incomplete")
            ending["response"]["output"].append(half)
            ending["response"]["status"] = "cancelled"
            await send(*events, "input_audio_buffer.speech_started", audio(b"stale"), ending)
            await expect_output()
            await expect_output()

            # Only once the user has finished is there a new response, and it is served in full.
            await send("input_audio_buffer.committed")
            await expect("response.create")
            await send(*wire.events("openai_realtime", [("c", "plan_route", {"city": "home"})]))
            await expect_output()
            await expect("response.create")
            await send(audio(b"ready"), wire.response("openai_realtime", []))
        finally:
            over.set()
        assert [message async for message in socket] == []
        return socket

    async with (
        serving(talk) as url,
        running("realtime_voice_loop.py", "m", OPENAI_BASE_URL=url) as process,
    ):
        await over.wait()
        assert await process.stdout.readexactly(5) == b"ready"
        rest, _ = await process.communicate(b"")
    assert (process.returncode, rest) == (0, b"")
    assert "was cancelled" in outputs["a"]["output"]
    assert "cut off" in outputs["b"]["output"]
    assert outputs["c"]["output"] == "The route to home is ready."


async def test_the_chat_sdks_stream_helper_is_read_like_its_chunks():
    async def complete(request):
        chunks = [wire.chunk(role="assistant", content="Hm.")]
        chunks += wire.events("openai_chat", [(id, "ping", {}) for id in "ab"])
        chunks = [each | {"object": "chat.completion.chunk"} for each in chunks]
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=text, content_type="text/event-stream")

    history = []
    async with (
        serving(complete) as url,
        AsyncOpenAI(base_url=url, api_key="unused") as client,
        Runtime([tool(lambda: "pong", name="ping")]) as rt,
        StreamedTurn(openai_chat, rt, history) as turn,
        client.chat.completions.stream(model="m", messages=[]) as events,
    ):
        async for event in events:
            turn.feed(event)
    said = [(message.get("tool_call_id"), message["content"]) for message in history]
    assert said == [(None, "Hm."), ("a", "pong"), ("b", "pong")]
