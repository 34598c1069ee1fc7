"""`MCPToolset` against servers that page, change, misbehave and die."""

import asyncio
import os
import signal
import socket
import sys
from urllib.parse import urlsplit

import mcp.server
import mcp_types as types
import pytest
from mcp import MCPError

from tests.mcp import shop
from tests.mcp.held import pid
from tests.mcp.helpers import ROOT, SERVE, both_eras, command, named, on_http
from tests.mcp.test_http import SECRET
from tests.mcp.test_process import serving
from toolrt import Audio, CallProgress, File, Image, Runtime, ToolFlag
from toolrt.mcp import MCPToolset, Server, SharedToken

ROUGH = ROOT / "tests/mcp/rough.py"


def remote(pages=None, call=None):
    """A bare SDK server. A page is a list of tools or their names."""
    pages = [["it"]] if pages is None else pages

    async def list_tools(ctx, params):
        index = int(params.cursor or 0)
        tools = [
            types.Tool(name=each, input_schema={"type": "object"}) if type(each) is str else each
            for each in pages[index]
        ]
        following = str(index + 1) if index + 1 < len(pages) else None
        return types.ListToolsResult(tools=tools, next_cursor=following)

    return mcp.server.Server("remote", on_list_tools=list_tools, on_call_tool=call)


def names(runtime):
    return [tool.name for tool in runtime.tools]


async def until_offered(runtime, name):
    changed = asyncio.Event()
    stop = runtime.watch_tools(changed.set)
    while name not in names(runtime):
        await changed.wait()
        changed.clear()
    stop()


@both_eras
async def test_policies_cancels_progress_changes_and_media_over_http(mode):
    server = Server(shop.build(), auth=SharedToken(SECRET))
    async with on_http(server) as url:
        with pytest.raises(ConnectionError, match="HTTP 401"):
            await Runtime(MCPToolset(url, client_options={"mode": mode})).start()
        toolset = MCPToolset(
            url,
            headers={"Authorization": f"Bearer {SECRET}", **named()},
            client_options={"mode": mode},
            configure={"search": {"flags": ToolFlag.CANCELLABLE, "on_duplicate": "reject"}},
        )
        async with Runtime(toolset) as rt:
            handle = rt.submit("search", {"key": "a"})
            await rt.call("until", {"event": "started a"})
            assert (await rt.call("search", {"key": "b"})).status == "rejected"
            assert await rt.cancel(handle.call_id)
            await rt.call("until", {"event": "cancelled a"})

            events = []
            rt.subscribe(events.append)
            assert (await rt.call("export")).content == "exported"
            reports = [(e.done, e.total) for e in events if isinstance(e, CallProgress)]
            assert reports == [(0, None), (5, 10), (5.001, 10), (5.002, 10), (10, 10)]

            await rt.call("grow", {"name": "sum"})
            await until_offered(rt, "sum")
            assert (await rt.call("sum", '{"a": "2"}')).content == "3"
            assert (await rt.call("sum", {})).status == "invalid"

            async def give(kind):
                return await rt.call("give", {"kind": kind})

            assert (await give("object")).output == {"city": "Tromsø", "gate": None}
            assert (await give("large")).output == Image(bytes(3 << 20), "image/png")
            assert (await give("mixed")).parts == (
                Audio(b"wav", "audio/wav"),
                File(b"%", "application/pdf", "a b.pdf"),
            )
            result = await give("complaint")
            assert (result.status, result.content) == ("error", "Sold out.")


async def test_pages_are_followed_and_a_bad_tool_costs_only_itself(start, caplog):
    broken = types.Tool(name="broken", input_schema={"type": "object", "minProperties": "x"})
    rt = await start(MCPToolset(remote([["a.b", broken], [], ["a_b", "a.b", "c"]]), prefix="x_"))
    assert names(rt) == ["x_a.b", "x_c"]
    assert "'broken'" in caplog.messages[0]
    assert "'a_b'" in caplog.messages[1]


async def test_options_apply_to_all_or_to_one(start):
    configure = {"b": {"name": "bee", "timeout": 2}}
    toolset = MCPToolset(remote([["a", "b", "c"]]), only=["a", "b"], configure=configure, timeout=1)
    rt = await start(toolset)
    assert [(t.name, t.timeout, t.flags) for t in rt.tools] == [("a", 1, 0), ("bee", 2, 0)]


async def test_mistakes_are_reported_early(start):
    with pytest.raises(ValueError, match="as a list"):
        MCPToolset("npx server")
    with pytest.raises(ValueError, match="on_duplicate must be"):
        MCPToolset(remote(), configure={"it": {"on_duplicate": "refuse"}})
    with pytest.raises(ValueError, match=r"has no tool 'ti'. It has: it"):
        await start(MCPToolset(remote(), configure={"ti": {"needs_approval": True}}))


async def test_a_server_that_cannot_be_reached_fails_the_start(start, tmp_path):
    with pytest.raises(ConnectionError, match="No such file"):
        await start(MCPToolset([tmp_path / "missing"]))
    with pytest.raises(ConnectionError, match="Connection closed"):
        await start(MCPToolset([sys.executable, "-S", "-c", ""]))
    silent = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with pytest.raises(ConnectionError, match=r"no answer within 0\.1 seconds"):
        await start(MCPToolset(silent, connect_timeout=0.1))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/mcp?key=secret"
        with pytest.raises(ConnectionError, match=r"server 127\.0\.0\.1:\d+: ") as raised:
            await start(MCPToolset(url))
    assert "secret" not in str(raised.value)


def said(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize(
    ("sent", "status", "content"),
    [
        ({"content": []}, "ok", ""),
        ({"content": [said("a"), said("b")]}, "ok", "a\nb"),
        ({"content": [], "structuredContent": {"a": 1}}, "ok", '{"a":1}'),
        ({"content": [said("One."), said("Two.")], "isError": True}, "error", "One.\nTwo."),
        (
            {"content": [{"type": "image", "data": "x", "mimeType": "image/png"}]},
            "ok",
            "[The server sent image content that cannot be read.]",
        ),
        (
            {"content": [{"type": "resource_link", "name": "n", "uri": "a://b"}]},
            "ok",
            '{"name":"n","uri":"a://b","type":"resource_link"}',
        ),
        (MCPError(types.INVALID_PARAMS, "No."), "error", "it failed. Its server said: No."),
        (
            MCPError(types.INTERNAL_ERROR, "Oops."),
            "error",
            "it failed. Its server said: Oops.\nIt may have taken effect.",
        ),
    ],
)
async def test_what_a_server_sends_becomes_a_result(start, sent, status, content):
    async def call(ctx, params):
        if isinstance(sent, Exception):
            raise sent
        return sent

    rt = await start(MCPToolset(remote(call=call), client_options={"mode": "legacy"}))
    result = await rt.call("it")
    assert (result.status, result.content) == (status, content)


async def test_a_process_that_dies_is_replaced_and_no_call_is_resent(start, tmp_path):
    ended = asyncio.Event()
    rt = await start(MCPToolset(command(*SERVE, "tests.mcp.held:tools")))
    first = (await rt.call("pid")).output
    bystander = rt.submit("forever")
    result = await rt.call("die", {"log": str(tmp_path / "log")})
    for each in (result, await bystander.result()):
        assert each.status == "error"
        assert each.content.endswith("may have taken effect. Do not retry.")

    [second] = {each.output for each in await asyncio.gather(rt.call("pid"), rt.call("pid"))}
    assert second != first
    assert (tmp_path / "log").read_text() == "ran\n"

    # One that dies between calls costs no call.
    [link] = [task for task in asyncio.all_tasks() if task.get_name() == "toolrt MCP link"]
    link.add_done_callback(lambda _: ended.set())
    os.kill(second, signal.SIGKILL)
    await ended.wait()
    third = (await rt.call("pid")).output
    await rt.aclose()
    with pytest.raises(ProcessLookupError):
        os.kill(third, 0)


@both_eras
async def test_an_http_server_that_dies_is_reconnected(mode, tmp_path):
    async with serving("tests.mcp.held:tools", "--http", "--port=0") as process:
        url = (await process.stderr.readline()).split()[-1].decode()
        async with Runtime(MCPToolset(url, client_options={"mode": mode})) as rt:
            result = await rt.call("die", {"log": str(tmp_path / "log")})
            assert result.content.endswith("may have taken effect. Do not retry.")
            await process.wait()
            assert "did not run" in (await rt.call("pid")).content

            successor = Server([pid, pid.replace(name="newer")])
            async with on_http(successor, urlsplit(url).port):
                assert (await rt.call("pid")).content == str(os.getpid())
                assert names(rt) == ["pid", "newer"]
                await rt.aclose()


async def test_a_forgotten_session_costs_one_call_that_did_not_run():
    async with Runtime() as rt:
        async with on_http(Server(shop.build())) as url:
            await rt.set_tools(MCPToolset(url, client_options={"mode": "legacy"}))
        async with on_http(Server(shop.build()), urlsplit(url).port):
            assert "did not run" in (await rt.call("add", {"a": 1})).content
            assert (await rt.call("add", {"a": 1})).content == "2"
            await rt.aclose()


async def test_a_call_whose_answer_cannot_be_resumed_may_have_taken_effect():
    async with serving("http", program=[sys.executable, ROUGH]) as process:
        url = (await process.stdout.readline()).decode().strip()
        async with Runtime(MCPToolset(url, client_options={"mode": "legacy"})) as rt:
            result = await rt.call("say")
            assert result.content.endswith("may have taken effect. Do not retry.")


async def test_an_answer_that_cannot_be_read_ends_its_call_and_no_other(start):
    rt = await start(MCPToolset([sys.executable, ROUGH], client_options={"mode": "legacy"}))
    too_deep = '{"content": [], "structuredContent": ' + '{"a":' * 300 + "1" + "}" * 301
    for unreadable in (too_deep, "null", '"done"'):
        result = await rt.call("say", {"result": unreadable})
        assert result.content.endswith("may have taken effect. Do not retry.")
    assert (await rt.call("say", {"result": '{"content": []}'})).status == "ok"
