"""MCP over stdio: the server and client against the SDK's, and the gateway against FastMCP's."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, expect, medians
from benchmarks.peers import has
from benchmarks.results import Peer, Row
from benchmarks.work import NAME, numbered
from toolrt import Runtime, Status

_ROOT = Path(__file__).parents[2]
_ARGUMENTS = ["-m", "benchmarks.mcp_server"]
_WINDOWS = ("one call at a time", 1), ("50 calls in flight", 50)
_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}


async def measure(bench: Bench):
    if not has(bench, "mcp"):
        return
    count, rounds = bench.size((4, 1), (100, 3), (300, 15))

    async def rate(case):
        # By the wall clock, because most of the work is in another process.
        start = asyncio.get_running_loop().time()
        await case(count)
        return count / (asyncio.get_running_loop().time() - start)

    async def row(name, peer, ours, theirs, target=None):
        await ours(count), await theirs(count)
        trials = {"ours": partial(rate, ours), "theirs": partial(rate, theirs)}
        rates = await medians(trials, rounds=rounds)
        return Row(name, "calls/s", rates["ours"], [Peer(peer, rates["theirs"], target=target)])

    async with _wire("toolrt") as ours, _wire("sdk") as theirs:
        for name, window in _WINDOWS:
            cases = (partial(server, window=window) for server in (ours, theirs))
            yield await row(f"Server, {name}", "the SDK's MCPServer", *cases, target=1)
    if bench.effort != "quick":
        async with _clients() as cases:
            yield await row("MCPToolset, one call at a time", "the SDK's Client", *cases)
    if bench.effort != "quick" and has(bench, "fastmcp"):
        async with _wire("gateway") as ours, _wire("fastmcp") as theirs:
            for name, window in _WINDOWS:
                cases = (partial(server, window=window) for server in (ours, theirs))
                yield await row(f"Gateway, {name}", "FastMCP's proxy", *cases, target=5)


@asynccontextmanager
async def _wire(server):
    """Speak JSON-RPC directly. The SDK's client costs as much as a server, and would hide it."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, *_ARGUMENTS, server, stdin=pipe, stdout=pipe, cwd=_ROOT
    )
    last_id = 0

    def send(method, **fields):
        message = {"jsonrpc": "2.0", "method": method, **fields}
        process.stdin.write(json.dumps(message).encode() + b"\n")

    def request():
        nonlocal last_id
        last_id += 1
        arguments = {"city": "Oslo", "days": last_id, "metric": True}
        send("tools/call", id=last_id, params={"name": NAME, "arguments": arguments})

    async def calls(count, window):
        for _ in range(min(window, count)):
            request()
        for left in range(count, 0, -1):
            reply = json.loads(await process.stdout.readline())
            content = [{"type": "text", "text": f"Oslo {reply['id']}"}]
            expect("content", reply["result"]["content"], content)
            expect("isError", reply["result"].get("isError", False), False)
            if left > window:
                request()

    try:
        send("initialize", id=0, params=_HELLO)
        await process.stdout.readline()
        send("notifications/initialized")
        yield calls
    finally:
        process.stdin.close()
        await process.communicate()


@asynccontextmanager
async def _clients():
    from mcp import Client, StdioServerParameters

    from toolrt.mcp import MCPToolset

    server = StdioServerParameters(command=sys.executable, args=[*_ARGUMENTS, "sdk"], cwd=_ROOT)

    async def ours(count):
        for number in range(count):
            result = await runtime.call(NAME, numbered(number))
            expect("result", (result.status, result.content), (Status.OK, f"Oslo {number}"))

    async def theirs(count):
        for number in range(count):
            result = await client.call_tool(NAME, json.loads(numbered(number)))
            expect("result", (result.is_error, result.content[0].text), (False, f"Oslo {number}"))

    async with Runtime(MCPToolset(server)) as runtime, Client(server) as client:
        yield ours, theirs
