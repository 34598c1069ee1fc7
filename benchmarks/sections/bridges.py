"""A toolrt tool inside each framework, against that framework's own tool, by the same entry."""

from benchmarks.harness import Bench, load
from benchmarks.peers import has
from benchmarks.results import Peer, Row
from benchmarks.work import Work
from toolrt import Runtime, tool

# The packages that each needs, its module in `benchmarks.peers`, and the native entry there.
_FRAMEWORKS = {
    "LangGraph": (["langgraph", "langchain"], "langgraph", "tool_node"),
    "LiveKit": (["livekit-agents"], "livekit", "executor"),
    "OpenAI Agents": (["openai-agents"], "openai_agents", "executor"),
    "Pipecat": (["pipecat-ai"], "pipecat", "native"),
    "pydantic-ai": (["pydantic-ai-slim"], "pydantic_ai", "tool_manager"),
}
# Level with the framework's own tool. pydantic-ai's is awaited inline, with no task to pay for.
_TARGETS = dict.fromkeys(_FRAMEWORKS, 1) | {"pydantic-ai": 1 / 1.5}


async def measure(bench: Bench):
    work = Work()
    for name, (needs, module, entry) in _FRAMEWORKS.items():
        if not all(has(bench, distribution) for distribution in needs):
            continue
        framework = load(f"benchmarks.peers.{module}")
        async with (
            Runtime([tool(work.body)]) as runtime,
            framework.bridged(runtime) as ours,
            getattr(framework, entry)(work.body) as theirs,
        ):
            times = await bench.race(
                {"ours": work.one_by_one(ours.dispatch), "theirs": work.one_by_one(theirs.dispatch)}
            )
        peer = Peer("its own tool", times["theirs"], target=_TARGETS[name])
        yield Row(f"Through {name}", "µs", times["ours"], [peer])
