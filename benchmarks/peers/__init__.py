"""The engines under test, toolrt among them, behind one shape.

Each module here imports one project, and is loaded only if that project is installed.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from benchmarks.harness import Bench, load
from benchmarks.results import Peer
from benchmarks.work import Body, Dispatch

# Set before any peer is imported, and inherited by the processes that a section starts.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)


@dataclass(frozen=True)
class Driver:
    """One engine, set up with one tool. It has None for what it cannot do.

    Attributes:
        batch: Runs a turn, given each call's arguments and id.
        new_session: Opens another conversation, which lasts as long as the engine.
        cancel_all: Stops every call in flight.
        statuses: Counts the calls that have ended, by status.
    """

    dispatch: Dispatch
    batch: Callable[[list[tuple[str, str]]], Awaitable[list[str]]] | None = None
    new_session: Callable[[], Awaitable[Dispatch]] | None = None
    cancel: Callable[[str], Awaitable[bool]] | None = None
    cancel_all: Callable[[], Awaitable[None]] | None = None
    statuses: Callable[[], Mapping[str, int]] | None = None


@dataclass(frozen=True)
class Recorder:
    """One system that records calls in a store, set up with one tool.

    Attributes:
        recorded: Counts the results that are in the store.
        blocking: As `dispatch`, for a thread.
    """

    recorded: Callable[[], Awaitable[int]]
    dispatch: Dispatch | None = None
    blocking: Callable[[str, str], str] | None = None


@dataclass(frozen=True)
class Engine:
    name: str
    kind: str
    distribution: str
    entry: str

    @property
    def label(self) -> str:
        return f"{self.name} (inline)" if self.kind == "inline" else self.name

    def open(self, *args: Any, **options: Any) -> AbstractAsyncContextManager[Any]:
        module, _, function = self.entry.partition(":")
        return getattr(load(f"{__name__}.{module}"), function)(*args, **options)


TOOLRT = Engine("toolrt", "scheduled", "toolrt", "toolrt:call")
FLOOR = Engine("validate_json + create_task", "floor", "pydantic", "floor:spawn")
NO_ENGINE = Engine("no engine", "floor", "pydantic", "floor:inline")
LIVEKIT = Engine("livekit-agents", "scheduled", "livekit-agents", "livekit:executor")
PEERS = [
    Engine("langgraph", "scheduled", "langgraph", "langgraph:tool_node"),
    Engine("openai-agents", "scheduled", "openai-agents", "openai_agents:executor"),
    LIVEKIT,
    Engine("mcp", "inline", "mcp", "mcp:call_tool"),
    Engine("openai-agents", "inline", "openai-agents", "openai_agents:invoke"),
    Engine("pydantic-ai", "inline", "pydantic-ai-slim", "pydantic_ai:tool_manager"),
]
TOOLRT_RECORDER = Engine("toolrt", "recorder", "toolrt", "toolrt_store:coordinated")
_DBOS = Engine("DBOS", "recorder", "dbos", "dbos:workflow")
RECORDERS = {
    "sqlite": [
        _DBOS,
        Engine("LangGraph", "recorder", "langgraph-checkpoint-sqlite", "langgraph_saver:graph"),
    ],
    "postgres": [_DBOS],
    "redis": [Engine("Powertools", "recorder", "aws-lambda-powertools", "powertools:idempotent")],
}


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def has(bench: Bench, distribution: str, *, peer: bool = True) -> bool:
    """Whether to use an optional package. If not, the section's notes say so."""
    if peer and not bench.with_peers:
        bench.note("Skipped: the peers, because of `--no-peers`.")
    elif version_of(distribution) is None:
        bench.note(f"Skipped: {distribution} is not installed.")
    else:
        return True
    return False


def installed(bench: Bench, engines: list[Engine] = PEERS) -> list[Engine]:
    return [engine for engine in engines if has(bench, engine.distribution)]


@asynccontextmanager
async def opened(
    engines: list[Engine], body: Body, **options: Any
) -> AsyncIterator[dict[Engine, Driver]]:
    """Set engines up with one body. Those that have no policies are not given the options."""
    async with AsyncExitStack() as stack:
        yield {
            engine: await stack.enter_async_context(
                engine.open(body, **(options if engine in (TOOLRT, LIVEKIT) else {}))
            )
            for engine in engines
        }


def peers_of(figures: Mapping[Engine, float], **targets: float) -> list[Peer]:
    """Give the peers' figures, with a target for the fastest of each kind named."""
    engines = sorted(figures.keys() & PEERS, key=lambda e: (e.kind != "scheduled", figures[e]))
    return [Peer(e.name, figures[e], e.kind, targets.pop(e.kind, None)) for e in engines]
