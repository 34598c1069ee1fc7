import asyncio
import os
import shutil
import sys
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

ROOT = Path(__file__).parents[2]
SERVE = [sys.executable, "-m", "toolrt", "serve"]
ERAS = {"legacy": "2025-11-25", "auto": "2026-07-28"}
STATELESS = ERAS["auto"]  # As a mode, it leaves the client no other revision.
both_eras = pytest.mark.parametrize("mode", ERAS)


def program(name):
    """Find one of the official Node programs. In CI, lacking it is a failure."""
    if (path := shutil.which(name)) is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"{name} is not on PATH: see docs/contributing.md")
    return path


def command(*words):
    return StdioServerParameters(command=words[0], args=list(words[1:]), cwd=ROOT)


@asynccontextmanager
async def on_http(server, port=0):
    """Serve on loopback in this process, and give the URL."""
    url = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(server.serve_http(port=port, ready=url.set_result))
    await asyncio.wait([url, serving], return_when=asyncio.FIRST_COMPLETED)
    try:
        yield url.result() if url.done() else serving.result()
    finally:
        if not serving.done():
            server.stop(0)
        await serving


@asynccontextmanager
async def connect(url, headers=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=30, verify=False) as http,  # Loads no CAs.
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


def named():
    """The header by which a client names a new conversation, and so needs no handshake."""
    return {"Toolrt-Session": str(uuid.uuid4())}


def text(result):
    return "".join(block.text for block in result.content if block.type == "text")


def status(result):
    return result.meta["toolrt/status"] if result.is_error else "ok"


async def begin(client, name, key):
    """Start a call to a held tool, and give its task once the body is running."""
    task = asyncio.create_task(client.call_tool(name, {"key": key}))
    await client.call_tool("until", {"event": f"started {key}"})
    return task


async def give_up(task):
    task.cancel()
    await asyncio.wait([task])
