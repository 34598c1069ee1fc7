"""Each framework with a coordinator. A copy of the store in mid-run is what a kill would leave."""

import copy
import sqlite3
from contextlib import AsyncExitStack, closing

import pytest
from langgraph.types import Command, interrupt
from pydantic_ai import ApprovalRequired, DeferredToolResults

from tests.bridges.hosts import call
from tests.bridges.hosts.langchain import LangChain, LangGraph, StatelessLangChain
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.openai_agents import OpenAIAgents
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.hosts.pydantic_ai import PydanticAI
from tests.bridges.test_lost_runs import Stall
from tests.bridges.tools import Gate, finishing, settle
from toolrt import Runtime, tool
from toolrt.bridges import langchain, pydantic_ai
from toolrt.sqlite import SQLiteCoordinator

EXPIRE_LEASES = "UPDATE rows SET value = json_set(value, '$[1].until', 0) WHERE key LIKE 'l:%'"


@tool
async def flush() -> None:
    """Its record takes every earlier write to the store with it."""


class Worker:
    def __init__(self, stack, path, host_type, tools):
        self._stack, self._path, self._host_type, self._tools = stack, path, host_type, tools

    async def start(self):
        enter = self._stack.enter_async_context
        coordinator = SQLiteCoordinator(self._path, lease=60, timeout=30)
        self.runtime = await enter(Runtime([*self._tools, flush], coordinator=coordinator))
        self.session = await enter(self.runtime.session("alice"))
        self.host = self._host_type(self.session)
        await self.host.open()
        self._stack.push_async_callback(self.host.close)
        self._stack.push_async_callback(self.session.aclose, timeout=0)
        self._stack.push_async_callback(self.host.interrupt)
        return self

    async def restarted(self, *tools):
        """Give the worker that would follow this one, if it were killed now."""
        await settle()
        await self.runtime.call("flush")
        path = self._path.with_suffix(".copy")
        with closing(sqlite3.connect(self._path)) as old, closing(sqlite3.connect(path)) as new:
            old.backup(new)
            new.execute(EXPIRE_LEASES)
            new.commit()
        after = await Worker(self._stack, path, self._host_type, tools or self._tools).start()
        if isinstance(self.host, LangChain):
            for part in "storage", "writes", "blobs":
                getattr(after.host.saver, part).update(
                    copy.deepcopy(getattr(self.host.saver, part))
                )
        return after


@pytest.fixture
async def worker(tmp_path, host_type):
    async with AsyncExitStack() as stack:
        yield lambda *tools: Worker(stack, tmp_path / "calls.db", host_type, tools).start()


@pytest.mark.parametrize("host_type", [OpenAIAgents, PydanticAI, StatelessLangChain, LangChain])
async def test_a_reply_outlives_a_kill_during_the_next_request(worker):
    stall, first = Stall(), await worker(Gate(is_open=True).tool)
    first.host.script += [call("book")], stall
    await first.host.speak()
    await stall.reached.wait()
    second = await first.restarted()
    for _ in range(2):
        assert (await second.host.chat()).text.count("book got seat 1") == 1


@pytest.mark.parametrize("host_type", [OpenAIAgents, PydanticAI, StatelessLangChain, LangChain])
async def test_a_run_that_has_returned_leaves_nothing_for_the_next_worker(worker):
    first = await worker(Gate(is_open=True).tool)
    await first.host.ask(call("book"))
    await first.host.idle()
    assert (await first.restarted()).session.take_updates() == []


@pytest.mark.parametrize(
    "host_type", [OpenAIAgents, PydanticAI, StatelessLangChain, LiveKit, Pipecat]
)
async def test_a_replayed_turn_repeats_nothing(worker):
    book, pay = Gate(is_open=True), Gate("pay")
    first, turn = await worker(book.tool, pay.tool), [call("book", "a"), call("pay", "b")]
    finished = finishing(first.session, "a")
    await first.host.begin(*turn)
    await pay.started.wait()
    await finished.wait()
    second = await first.restarted()
    outputs = await second.host.ask(*turn)
    assert (book.calls, pay.calls) == (["a"], ["b"])
    assert outputs["a"] == ("book got seat 1", False)
    assert "taken effect" in outputs["b"].text


@pytest.mark.parametrize("host_type", [LangChain, LangGraph])
async def test_a_graph_that_is_resumed_after_a_kill_repeats_nothing(worker):
    book, pay = Gate(is_open=True), Gate("pay")
    first = await worker(book.tool, pay.tool)
    finished = finishing(first.session, "a")
    await first.host.begin(call("book", "a"), call("pay", "b"))
    await pay.started.wait()
    await finished.wait()
    second = await first.restarted()
    await second.host.run(None)
    assert (book.calls, pay.calls) == (["a"], ["b"])
    assert second.host.requests[-1].text.count("book got seat 1") == 1
    assert "taken effect" in second.host.requests[-1].outputs["b"].text


@pytest.mark.parametrize("host_type", [LangChain])
@pytest.mark.parametrize("make", [tool, langchain.adopt])
async def test_a_body_that_paused_its_graph_goes_on_after_a_kill(worker, make):
    async def ask() -> str:
        """Ask a person."""
        return interrupt("Which seat?")

    first = await worker(make(ask))
    await first.host.begin(call("ask"))
    await first.host.idle()
    second = await first.restarted()
    await second.host.run(Command(resume="The window."))
    assert second.host.requests[-1].outputs == {"c1": ("The window.", False)}


@pytest.mark.parametrize("host_type", [PydanticAI])
@pytest.mark.parametrize("make", [tool, pydantic_ai.adopt])
async def test_a_body_that_asked_for_approval_goes_on_after_a_kill(worker, make):
    async def pay() -> str:
        """Pay."""
        if not pydantic_ai.run_context().tool_call_approved:
            raise ApprovalRequired
        return "Paid."

    first = await worker(make(pay))
    await first.host.begin(call("pay"))
    await first.host.idle()
    second, consent = await first.restarted(), DeferredToolResults(approvals={"c1": True})
    await second.host.agent.run(message_history=first.host.history, deferred_tool_results=consent)
    assert second.host.requests[-1].outputs == {"c1": ("Paid.", False)}
