"""From a fresh interpreter to one defined tool."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from benchmarks.harness import Bench, medians
from benchmarks.peers import has
from benchmarks.results import Peer, Row
from benchmarks.work import NAME

_SCRIPT = '''
import time
start = time.perf_counter()

async def forecast(city: str, days: int, metric: bool) -> str:
    """Forecast the weather."""

{define}
seconds = time.perf_counter() - start
assert name == {name!r}
print(seconds)
'''
_OURS = "from toolrt import tool; name = tool(forecast).name"
_PEERS = {
    "mcp": "from mcp.server.mcpserver import MCPServer; server = MCPServer('bench');"
    "server.add_tool(forecast); name = server._tool_manager.list_tools()[0].name",
    "langgraph": "from langgraph.prebuilt import ToolNode;"
    "[name] = ToolNode([forecast]).tools_by_name",
    "livekit-agents": "from livekit.agents import function_tool;"
    "name = function_tool(forecast).info.name",
    "openai-agents": "from agents import function_tool; name = function_tool(forecast).name",
    "pydantic-ai-slim": "from pydantic_ai import Tool; name = Tool(forecast).name",
}


async def measure(bench: Bench):
    names = bench.size(["mcp"], ["mcp"], list(_PEERS))
    lines = {"toolrt": _OURS} | {name: _PEERS[name] for name in names if has(bench, name)}
    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode, so the first round writes everyone's.
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        trials = {name: partial(_milliseconds, line, env) for name, line in lines.items()}
        await medians(trials, rounds=1)
        times = await medians(trials, rounds=bench.size(1, 3, 9))
    ours = times.pop("toolrt")
    peers = sorted((Peer(*item) for item in times.items()), key=lambda peer: peer.value)
    for lightest in peers[:1]:
        lightest.target = 4
    yield Row("Import, and define one tool", "ms", ours, peers)


async def _milliseconds(define, env):
    script = _SCRIPT.format(define=define, name=NAME)
    return float(subprocess.check_output([sys.executable, "-c", script], env=env)) * 1e3
