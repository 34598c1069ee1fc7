"""What holds in all five frameworks."""

import asyncio
import copy
import subprocess
import sys

import pytest
from pydantic import BaseModel

from tests.bridges.hosts import call
from tests.bridges.hosts.langchain import LangChain, LangGraph
from tests.bridges.hosts.livekit import LiveKit
from tests.bridges.hosts.openai_agents import OpenAIAgents, PlainOpenAIAgents
from tests.bridges.hosts.pipecat import Pipecat
from tests.bridges.hosts.pydantic_ai import PydanticAI
from tests.bridges.tools import Gate, finishing, settle
from toolrt import RunContext, ToolCall, ToolError, ToolFlag, tool

CANCELLABLE = ToolFlag.CANCELLABLE
HOSTS = [LiveKit, Pipecat, OpenAIAgents, PydanticAI, LangChain]
also_fixed_lists = pytest.mark.parametrize(
    "host_type", [*HOSTS, PlainOpenAIAgents, LangGraph], indirect=True
)


@pytest.fixture(params=HOSTS)
def host_type(request):
    return request.param


async def test_the_call_and_its_id_reach_the_body(serve):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    assert await host.ask(call("book", "call_7", seat=3)) == {"call_7": ("book got seat 3", False)}
    assert book.calls == ["call_7"]
    assert host.requests[0].tools["book"]["properties"]["seat"]["type"] == "integer"
    assert host.session.take_updates() == []


@pytest.mark.parametrize(
    ("value", "text"),
    [({"city": "Tromsø", "ok": True}, '{"city":"Tromsø","ok":true}'), (0, "0"), ([], "[]")],
)
async def test_a_value_arrives_as_json(serve, value, text):
    host = await serve(tool(name="get", description="Get.", execute=lambda args, ctx: value))
    assert await host.ask(call("get")) == {"c1": (text, False)}


async def test_a_lone_surrogate_can_be_sent_on(serve):
    host = await serve(tool(name="ls", description="List.", execute=lambda args, ctx: "a\udc80"))
    assert await host.ask(call("ls")) == {"c1": ("a?", False)}


async def test_two_parallel_calls_to_a_reject_tool_run_once(serve):
    book = Gate(on_duplicate="reject")
    host = await serve(book.tool)
    refused = finishing(host.session, "b")
    await host.begin(call("book", "a"), call("book", "b"))
    await refused.wait()
    book.open.set()
    outputs = await host.outputs("a", "b")
    assert book.calls == ["a"]
    assert outputs["a"] == ("book got seat 1", False)
    assert outputs["b"].is_error
    assert "already in progress" in outputs["b"].text


@also_fixed_lists
@pytest.mark.parametrize("is_serial", [False, True])
@pytest.mark.parametrize("options", [{}, {"sequential": True}, {"on_duplicate": "confirm"}])
async def test_an_instant_tool_runs_once_a_turn(serve, is_serial, options):
    book = Gate(is_open=True, **{"on_duplicate": "reject"} | options)
    host = await serve(book.tool, is_serial=is_serial)
    for first, second in ("ab", "cd"):
        outputs = await host.ask(call("book", first), call("book", second))
        assert f"(id {first})" in outputs[second].text
    assert book.calls == ["a", "c"]


@also_fixed_lists
async def test_the_next_turn_of_a_run_may_repeat_a_reject_tool(serve):
    book = Gate(on_duplicate="reject", is_open=True)
    host = await serve(book.tool)
    await host.begin(call("book", "a"))
    host.script.append([call("book", "b")])
    await host.outputs("a", "b")
    assert book.calls == ["a", "b"]


@also_fixed_lists
async def test_a_turns_calls_with_other_keys_all_run(serve):
    book = Gate(on_duplicate="reject", duplicate_key="args", is_open=True)
    host = await serve(book.tool, is_serial=True)
    await host.ask(call("book", "a"), call("book", "b", seat=2), call("book", "c", seat="1"))
    assert book.calls == ["a", "b"]


@pytest.mark.parametrize(
    "host_type", [OpenAIAgents, PlainOpenAIAgents, PydanticAI, LangChain, LangGraph], indirect=True
)
async def test_runs_that_share_a_bridge_do_not_share_a_barrier(serve):
    pay, book = Gate("pay", sequential=True), Gate(is_open=True)
    host = await serve(pay.tool, book.tool)
    await host.begin(call("pay", "a"))
    await pay.started.wait()
    other = copy.copy(host)
    other.history, other.thread = [], {"configurable": {"thread_id": "2"}}
    host.script.append([call("book", "b")])
    async with asyncio.timeout(60):
        await other.run()
    assert (book.finished, pay.finished) == (["b"], [])
    pay.open.set()
    await host.idle()


async def test_calls_are_admitted_in_the_models_order(serve):
    book = Gate(on_duplicate="queue", is_open=True)
    host = await serve(book.tool)
    ids = [f"c{n}" for n in range(50)]
    await host.ask(*(call("book", id) for id in ids))
    assert book.calls == ids


async def test_a_newer_call_replaces_the_older(serve):
    route = Gate("route", on_duplicate="replace", flags=CANCELLABLE)
    host = await serve(route.tool)
    replaced = finishing(host.session, "a")
    await host.begin(call("route", "a", seat=1), call("route", "b", seat=2))
    await replaced.wait()
    route.open.set()
    outputs = await host.outputs("a", "b")
    assert route.finished == ["b"]
    assert "replaced" in outputs["a"].text


@pytest.mark.parametrize("options", [{}, {"flags": CANCELLABLE, "commit": True}])
async def test_an_interruption_spares_what_cannot_stop_and_keeps_its_result(serve, options):
    book, search = Gate(**options), Gate("search", flags=CANCELLABLE)
    host = await serve(book.tool, search.tool)
    finished = finishing(host.session, "a")
    await host.begin(call("book", "a", seat=4), call("search", "b"))
    await book.started.wait()
    await search.started.wait()
    await host.interrupt()
    await search.stopped.wait()
    book.open.set()
    await finished.wait()
    await host.hears("book got seat 4")
    assert "search was cancelled" in host.requests[-1].text
    assert (book.finished, search.finished) == (["a"], [])
    assert host.session.take_updates() == []


@pytest.mark.parametrize("is_serial", [False, True])
async def test_an_interruption_keeps_the_result_of_a_call_that_had_finished(serve, is_serial):
    book, search = Gate(is_open=True), Gate("search", flags=CANCELLABLE)
    host = await serve(book.tool, search.tool, is_serial=is_serial)
    await host.begin(call("book", "a", seat=4), call("search", "b"))
    await search.started.wait()
    await settle()
    await host.interrupt()
    await search.stopped.wait()
    await host.chat()
    await host.hears("book got seat 4")


async def test_a_background_result_follows_its_reply(serve):
    book = Gate(updates=["looking"])
    host = await serve(book.tool)
    finished = finishing(host.session, "c1")
    reply = (await host.ask(call("book", seat=9)))["c1"]
    assert "has not finished" in reply.text
    assert "looking" in reply.text
    assert not reply.is_error
    book.open.set()
    await finished.wait()
    await host.hears("book got seat 9")
    assert host.session.take_updates() == []


@pytest.mark.parametrize("host_type", [PydanticAI, LangChain], indirect=True)
async def test_a_shared_runtime_keeps_a_late_result_from_other_users(start, host_type):
    book = Gate(updates=["looking"])
    runtime = await start(book.tool)
    alice, bob = host_type(runtime), host_type(runtime)
    finished = finishing(runtime, "c1")
    await alice.ask(call("book", seat=9))
    await alice.idle()
    book.open.set()
    await finished.wait()
    assert "seat 9" not in (await bob.chat()).text
    await alice.hears("book got seat 9")
    await alice.close()
    await bob.close()


async def test_a_result_follows_a_timeout_that_could_not_stop_the_body(serve):
    book = Gate(timeout=0.001)
    host = await serve(book.tool)
    finished = finishing(host.session, "c1")
    assert "may still take effect" in (await host.ask(call("book")))["c1"].text
    book.open.set()
    await finished.wait()
    await host.hears("book got seat 1")


async def test_only_a_tool_error_shows_its_message(serve):
    @tool
    async def fail(politely: bool):
        raise ToolError("Sold out.") if politely else KeyError("password")

    host = await serve(fail)
    outputs = await host.ask(call("fail", "a", politely=True), call("fail", "b", politely=False))
    assert outputs["a"].is_error
    assert outputs["a"].text.endswith("Sold out.")
    assert outputs["b"].is_error
    assert "password" not in host.requests[-1].text


async def test_arguments_are_repaired_or_refused_by_the_runtime(serve):
    book = Gate(is_open=True)
    host = await serve(book.tool)
    outputs = await host.ask(call("book", "a", seat="5"), call("book", "b", seat="aisle"))
    assert outputs["a"] == ("book got seat 5", False)
    assert outputs["b"].is_error
    assert "- seat" in outputs["b"].text
    assert book.calls == ["a"]


async def test_arguments_may_have_names_that_frameworks_reserve(serve):
    names = ["self", "ctx", "config", "runtime", "run_manager", "raw_arguments", "tool_call_id"]
    schema = {"type": "object", "properties": {name: {"type": "integer"} for name in names}}
    echo = tool(name="echo", description="", parameters=schema, execute=lambda a, _: len(a))
    host = await serve(echo)
    outputs = await host.ask(ToolCall("echo", dict.fromkeys(names, 1), "c1"))
    assert outputs["c1"] == (str(len(names)), False)
    assert list(host.requests[0].tools["echo"]["properties"]) == names


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


async def test_a_recursive_model_and_a_dotted_name(serve):
    @tool(name="fs.count")
    async def count(root: Folder) -> int:
        return len(root.folders)

    host = await serve(count)
    outputs = await host.ask(call("fs_count", root={"name": "/", "folders": [{"name": "a"}]}))
    assert outputs["c1"] == ("1", False)
    schema = host.requests[0].tools["fs_count"]
    assert "'folders'" in str(schema)
    assert "$ref" not in str(schema) or "$defs" in schema


@also_fixed_lists
async def test_a_sequential_tool_is_a_barrier(serve):
    log = []

    async def work(args, ctx: RunContext):
        log.append(f"{ctx.call_id} starts")
        for _ in range(50):  # Long enough for any framework to hand over the other calls.
            await asyncio.sleep(0)
        log.append(f"{ctx.call_id} ends")
        return "done"

    read = tool(name="read", description="Read.", execute=work)
    host = await serve(read, read.replace(name="write", sequential=True))
    await host.ask(call("read", "a"), call("write", "b"), call("read", "c"))
    assert log == [f"{id} {what}" for id in "abc" for what in ("starts", "ends")]


async def test_the_model_sees_the_tools_of_the_moment(serve):
    @tool(enabled=lambda user: not user)
    async def log_in(ctx: RunContext) -> str:
        ctx.userdata["name"] = "guest"
        return "welcome"

    book, search = Gate(enabled=bool, is_open=True), Gate("search", is_open=True)
    host = await serve(log_in, book.tool, userdata={})
    await host.ask(call("log_in"))
    assert [list(request.tools) for request in host.requests] == [["log_in"], ["book"]]
    assert (await host.ask(call("book", "c2")))["c2"] == ("book got seat 1", False)

    await host.session.set_tools([search.tool])
    assert (await host.ask(call("search", "c3")))["c3"] == ("search got seat 1", False)
    assert list(host.requests[0].tools) == ["search"]


@pytest.mark.parametrize(
    "host_type", [OpenAIAgents, PlainOpenAIAgents, PydanticAI, LangChain, LangGraph], indirect=True
)
async def test_only_some_tools_are_offered(serve, host_type):
    book, pay, look = Gate(is_open=True), Gate("pay"), Gate("fs.look")
    host = await serve(book.tool, pay.tool, look.tool, only=[book.tool, "fs.look"])
    assert await host.ask(call("book")) == {"c1": ("book got seat 1", False)}
    assert list(host.requests[0].tools) == ["book", "fs_look"]
    with pytest.raises(TypeError, match=r"Write only=\['book'\]"):
        host_type(host.session, only="book")


async def test_a_list_of_tools_is_not_a_session(host_type):
    with pytest.raises(TypeError, match="takes a toolrt Runtime or Session, not list"):
        host_type([Gate().tool])


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("livekit", "livekit", "livekit"),
        ("pipecat", "pipecat", "pipecat"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("langchain", "langchain_core", "langchain"),
    ],
)
def test_a_missing_framework_names_its_extra(module, package, extra):
    code = f"import sys; sys.modules[{package!r}] = None; import toolrt.bridges.{module}"
    failure = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install ".[{extra}]"' in failure.stderr
