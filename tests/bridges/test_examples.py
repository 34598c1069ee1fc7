import asyncio
import runpy
from pathlib import Path

from tests.bridges.hosts import call
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.pipecat import Pipecat

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


async def books_once(host):
    host.script.append([call("book", id, flight="SK1") for id in "ab"])
    outputs = await host.outputs("a", "b")
    assert outputs["a"] == ("Booked SK1.", False)
    assert outputs["b"].is_error


async def test_livekit(start):
    example = runpy.run_path(str(EXAMPLES / "bridge_livekit.py"))
    runtime = await start(example["book"])
    host = LiveKit(runtime)
    talk = asyncio.create_task(example["converse"](runtime, "caller", host.voice, record=False))
    await books_once(host)
    await host.close()
    assert await talk == []


async def test_pipecat(start):
    example = runpy.run_path(str(EXAMPLES / "bridge_pipecat.py"))
    runtime = await start(example["book"])
    host = Pipecat(runtime, attached=False)
    parts = host.llm, host.context, host.worker
    talk = asyncio.create_task(example["converse"](runtime, "caller", *parts))
    await books_once(host)
    await host.worker.stop_when_done()
    assert await talk == []
