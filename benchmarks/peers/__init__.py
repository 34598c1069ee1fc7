"""The engines under test, toolrt among them, behind one shape.

Each module here imports one project, and is loaded only if that project is installed.
"""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

from benchmarks.harness import Bench
from benchmarks.results import Peer, ranked
from benchmarks.work import Dispatch

# Set before any peer is imported, and inherited by the processes that a section starts.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)


@dataclass(frozen=True)
class Driver:
    """One engine, set up with one tool. `batch` is its own way to run a turn, if it has one."""

    dispatch: Dispatch
    batch: Callable[[list[tuple[str, str]]], Awaitable[list[str]]] | None = None


@dataclass(frozen=True)
class Engine:
    name: str
    kind: str
    distribution: str
    entry: str

    def open(self, *args: Any, **options: Any) -> AbstractAsyncContextManager[Driver]:
        module, _, function = self.entry.partition(":")
        return getattr(import_module(f"{__name__}.{module}"), function)(*args, **options)


TOOLRT = Engine("toolrt", "scheduled", "toolrt", "toolrt:call")
FLOOR = Engine("validate_json + create_task", "floor", "pydantic", "floor:spawn")
LIVEKIT = Engine("livekit-agents", "scheduled", "livekit-agents", "livekit:executor")
PEERS = [
    Engine("langgraph", "scheduled", "langgraph", "langgraph:tool_node"),
    Engine("openai-agents", "scheduled", "openai-agents", "openai_agents:executor"),
    LIVEKIT,
    Engine("mcp", "inline", "mcp", "mcp:call_tool"),
    Engine("openai-agents", "inline", "openai-agents", "openai_agents:invoke"),
    Engine("pydantic-ai", "inline", "pydantic-ai-slim", "pydantic_ai:tool_manager"),
]


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def has(bench: Bench, distribution: str) -> bool:
    """Whether to use an optional package. If not, the section's notes say so."""
    if bench.with_peers and version_of(distribution):
        return True
    why = "is not installed" if bench.with_peers else "was left out by --no-peers"
    bench.note(f"Skipped: {distribution} {why}.")
    return False


def installed(bench: Bench, engines: list[Engine] = PEERS) -> list[Engine]:
    return [engine for engine in engines if has(bench, engine.distribution)]


def peers_of(figures: Mapping[Engine, float], **targets: float) -> list[Peer]:
    """Give the peers' figures, with a target for the fastest of each kind named."""
    peers = (Peer(e.name, value, e.kind) for e, value in figures.items() if e in PEERS)
    return ranked(peers, **targets)
