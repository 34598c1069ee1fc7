"""The example loops against a real model.

Set TOOLRT_MODEL_URL to a server that speaks both Chat Completions and Anthropic's Messages, as
llama.cpp's does. TOOLRT_MODEL names the model, if the server has several.
"""

import contextlib
import os
import runpy

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from tests.providers import wire
from tests.providers.sdk import APIS
from tests.providers.test_examples import EXAMPLES
from toolrt import CallFinished, CallStarted
from toolrt.providers import StreamedTurn

URL = os.environ.get("TOOLRT_MODEL_URL", "").rstrip("/").removesuffix("/v1")
MODEL = os.environ.get("TOOLRT_MODEL", "default")
SCRIPTS = {"openai_chat": "openai_chat_loop.py", "anthropic": "anthropic_stream_loop.py"}
CITY = "Rio Grande da Serra"  # Of several tokens, so that a limit can fall inside it.

pytestmark = [
    pytest.mark.skipif(not URL, reason="TOOLRT_MODEL_URL is not set"),
    pytest.mark.parametrize("loop", ["whole", "streamed"]),
    pytest.mark.parametrize("api", SCRIPTS),
]


class Answered(Exception):
    """Ends a loop after its first turn."""


class OneTurn(list):
    def extend(self, messages):
        super().extend(messages)
        if messages:
            raise Answered

    __iadd__ = extend


@pytest.fixture
async def chat(api, loop, start):
    """Gives the runtime, and a function that runs the loop on a history and gives its events."""
    rt = await start(runpy.run_path(str(EXAMPLES / SCRIPTS["openai_chat"]))["temperature"])
    example = runpy.run_path(str(EXAMPLES / SCRIPTS[api]))[loop]
    make, url = (AsyncOpenAI, f"{URL}/v1") if api == "openai_chat" else (AsyncAnthropic, URL)

    async def run(history, max_tokens=200):
        events = []
        stop = rt.subscribe(events.append)
        with contextlib.suppress(Answered):
            await example(client, rt, history, model=MODEL, max_tokens=max_tokens)
        stop()
        started = [dict(e.arguments) for e in events if isinstance(e, CallStarted)]
        return started, [e.result for e in events if isinstance(e, CallFinished)]

    async with make(base_url=url, api_key="unused") as client:
        yield rt, run


def question(city):
    return {"role": "user", "content": f"What is the temperature in {city}?"}


async def test_the_model_calls_a_tool_and_reads_its_result(chat):
    _, run = chat
    history = [question("Lima")]
    started, _ = await run(history)
    assert started == [{"city": "Lima"}]
    assert history[-1]["role"] == "assistant"
    assert "22" in str(history[-1]["content"])


async def test_wherever_the_tokens_run_out_no_cut_off_call_runs(chat):
    _, run = chat
    cut_off = None
    for limit in range(8, 200, 3):
        history = OneTurn([question(CITY)])
        started, results = await run(history, limit)
        if started:
            break
        cut_off = history if results else cut_off
        assert all("cut off" in result.content for result in results)
    assert started == [{"city": CITY}]
    assert cut_off, "no limit fell inside the call"
    await run(OneTurn(cut_off))  # The server takes the history, or its client would raise.


async def test_the_server_takes_a_history_that_holds_a_malformed_call(api, chat):
    rt, run = chat
    text, history = '{"city": Lima!}', [question("Lima")]
    if api == "openai_chat":
        events = [wire.chunk(wire.entry(0, "a", "temperature", text), finish="tool_calls")]
    else:
        events = wire.block_events(api, 0, "a", "temperature", [text])
        events.append(wire.stop_event(api, "tool_use"))
    async with StreamedTurn(APIS[api], rt, history) as turn:
        for event in events:
            turn.feed(event)
    assert [result.status for result in turn.results] == ["invalid"]
    longer = OneTurn(history)
    await run(longer)
    assert longer[len(history)]["role"] == "assistant"
