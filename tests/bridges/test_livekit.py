import asyncio

import pytest
from livekit.agents import Agent, llm
from livekit.agents.voice import speech_handle

from tests.bridges.hosts import call
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.tools import Gate, finishing, settle, snap
from toolrt import ToolCall, ToolFlag, tool
from toolrt.bridges.livekit import run_context


@pytest.fixture
def host_type():
    return LiveKit


@pytest.mark.parametrize("while_speaking", [False, True])
async def test_a_result_outlives_livekits_wait_after_an_interruption(
    serve, monkeypatch, while_speaking
):
    monkeypatch.setattr(speech_handle, "INTERRUPTION_TIMEOUT", 0.1)
    book = Gate()
    host = await serve(book.tool)
    await host.begin(call("book"))
    await book.started.wait()
    if not while_speaking:
        await host.voice.wait_for_idle()
    await host.interrupt()
    await host.chat()
    recorded = asyncio.Event()
    host.voice.on("tool_execution_updated", lambda _: recorded.set())
    book.open.set()
    await recorded.wait()
    await host.hears("book got seat 1")


async def test_livekits_cancel_tool_stops_a_call(serve):
    search = Gate("search", updates=["looking"], flags=ToolFlag.CANCELLABLE)
    host = await serve(search.tool)
    await host.ask(call("search", "a"))
    outputs = await host.ask(call("lk_agents_cancel_task", "b", call_id="a"))
    assert not outputs["b"].is_error
    assert search.stopped.is_set()
    assert host.session.take_updates() == []


async def test_closing_records_the_real_result_of_a_committed_call(serve):
    book = Gate(flags=ToolFlag.CANCELLABLE, commit=True, updates=["paying"])
    host = await serve(book.tool)
    await host.ask(call("book"))
    await host.idle()
    closing = asyncio.create_task(host.close())
    await settle()
    assert not closing.done()
    book.open.set()
    await closing
    outputs = [item for item in host.voice.history.items if item.type == "function_call_output"]
    assert (outputs[-1].call_id, outputs[-1].output) == ("c1_final", "book got seat 1")


async def test_ignore_on_enter(serve):
    class Greeter(Agent):
        async def on_enter(self):
            self.session.generate_reply()

    hidden = Gate("hang_up", flags=ToolFlag.IGNORE_ON_ENTER)
    host = await serve(Gate().tool, hidden.tool, agent_type=Greeter)
    assert list((await host.until(bool)).tools) == ["book"]
    assert list((await host.chat()).tools) == ["book", "hang_up"]


@pytest.mark.parametrize("with_text", [False, True])
async def test_returning_an_agent_hands_off(serve, with_text):
    entered = asyncio.Event()

    class Billing(Agent):
        async def on_enter(self):
            entered.set()

    @tool
    async def transfer():
        billing = Billing(instructions="Bill.")
        return (billing, "One moment.") if with_text else billing

    host = await serve(transfer)
    await host.begin(call("transfer"))
    await entered.wait()
    assert isinstance(host.voice.current_agent, Billing)


@pytest.mark.parametrize(
    "value", [None, llm.StopResponse(), llm.ToolResult("x", reply_required=False)]
)
async def test_livekits_ways_to_ask_for_no_reply(serve, value):
    @tool
    async def mute():
        if isinstance(value, Exception):
            raise value
        return value

    host = await serve(mute)
    await host.begin(call("mute"))
    await host.idle()
    assert len(host.requests) == 1
    assert not host.agent.chat_ctx.items[-1].is_error


async def test_a_body_can_use_livekits_context_and_error(serve):
    @tool
    async def who():
        raise llm.ToolError(run_context().function_call.call_id)

    host = await serve(who)
    assert await host.ask(call("who", "c9")) == {"c9": ("c9", True)}
    with pytest.raises(RuntimeError, match="only in a tool that LiveKit called"):
        run_context()


async def test_a_speech_that_forbids_interruptions_keeps_its_call(serve):
    started, release = asyncio.Event(), asyncio.Event()

    @tool(flags=ToolFlag.CANCELLABLE)
    async def pay():
        run_context().disallow_interruptions()
        started.set()
        await release.wait()
        return "paid"

    host = await serve(pay)
    finished = finishing(host.session, "c1")
    await host.begin(call("pay"))
    await started.wait()
    with pytest.raises(RuntimeError):
        host.speech.interrupt()
    release.set()
    await finished.wait()
    assert await host.outputs("c1") == {"c1": ("paid", False)}


async def test_the_model_is_told_that_media_was_left_out(serve):
    host = await serve(snap)
    text = (await host.ask(call("snap")))["c1"].text
    assert text.startswith("the lobby")
    assert "left out" in text


@pytest.mark.parametrize(
    "text",
    ['{"seat": 1', '{"seat": 1, "note": "' + "x" * 600, '{"seat": 1}{"seat": 2}', "{seat: 1}"],
    ids=["cut off", "long", "two objects", "not JSON"],
)
async def test_what_livekit_would_repair_by_guessing_does_not_run(serve, text):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    assert (await host.ask(ToolCall("book", text, "c1")))["c1"].is_error
    assert book.calls == []


async def test_fenced_json_runs_and_livekits_own_tools_keep_their_repair(serve):
    @llm.function_tool
    async def own(seat: int) -> int:
        return seat

    host = await serve(Gate(is_open=True).tool)
    await host.agent.update_tools([*host.agent.tools, own])
    fenced = ToolCall("book", '```json\n{"seat": 2}\n```', "a")
    outputs = await host.ask(fenced, ToolCall("own", '{"seat": 1', "b"))
    assert outputs == {"a": ("book got seat 2", False), "b": ("1", False)}
