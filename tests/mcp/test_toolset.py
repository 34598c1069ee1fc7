"""`MCPToolset` against servers that page, change and misbehave."""

import asyncio
import json
import socket
import sys
import traceback

import mcp.server
import mcp_types as types
import pytest
from mcp import MCPError

from tests.mcp import shop
from tests.mcp.held import pid
from tests.mcp.helpers import ROOT, both_eras, named, on_http
from tests.mcp.test_http import SECRET
from toolrt import Audio, CallProgress, File, Image, Runtime, ToolFlag
from toolrt.mcp import MCPToolset, Server, SharedToken

ROUGH = [sys.executable, "-S", ROOT / "tests/mcp/rough.py"]


def rough(*arguments, **options):
    return MCPToolset([*ROUGH, *arguments], client_options={"mode": "legacy"}, **options)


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
            assert reports[:4] == [(0, None), (5, 10), (5.001, 10), (5.002, 10)]
            # In 2026 its update makes the call a task, whose progress is only a message.
            assert reports[4:] == [(10, 10) if mode == "legacy" else (None, None)]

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
    with pytest.raises(ConnectionError, match=r"Connection closed|has exited"):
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
            '{"name":"n","type":"resource_link","uri":"a://b"}',
        ),
        (MCPError(types.INVALID_PARAMS, "No."), "error", "it failed. Its server said: No."),
        (
            MCPError(types.INTERNAL_ERROR, "Oops."),
            "error",
            "it failed. Its server said: Oops.",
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


async def test_what_a_server_says_of_itself_is_shown(start):
    toolset = MCPToolset(Server([pid], name="clerk", instructions="Be brief.").sdk, label="desk")
    assert (toolset.instructions, repr(toolset)) == (None, "<MCPToolset desk>")
    await start(toolset)
    assert (toolset.instructions, repr(toolset)) == ("Be brief.", "<MCPToolset desk (clerk)>")


async def test_a_function_gives_options_and_configure_has_the_last_word(start, caplog):
    def approve_writes(tool):
        assert tool.name != "odd"
        return {"needs_approval": not tool.read_only}

    hints = types.ToolAnnotations(read_only_hint=True)
    look = types.Tool(name="look", input_schema={"type": "object"}, annotations=hints)
    toolset = MCPToolset(
        remote([[look, "write", "peek", "log", "odd"]]),
        trust_annotations=True,
        options_for=approve_writes,
        configure={"peek": {"read_only": True}, "log": {"needs_approval": False}},
    )
    rt = await start(toolset)
    assert {t.name: t.needs_approval for t in rt.tools} == {
        "look": False,
        "write": True,
        "peek": False,
        "log": False,
    }
    assert "'odd'" in caplog.messages[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: MCPToolset({"command": "npx", "env": {"KEY": SECRET}}),
        lambda: MCPToolset("http://127.0.0.1/", headers={"Key": f"{SECRET}\nMore: x"}),
        lambda: MCPToolset("http://127.0.0.1/", headers={f"Key: {SECRET}": ""}),
        lambda: MCPToolset(f"http://127.0.0.1:{SECRET}/"),
    ],
)
def test_a_mistake_is_reported_without_its_secret(make):
    with pytest.raises((TypeError, ValueError)) as raised:
        make()
    assert SECRET not in "".join(traceback.format_exception(raised.value))


async def test_lists_as_servers_really_send_them(start, caplog):
    pages = {
        "first": {
            "tools": [{"name": "none"}, {"name": "empty", "inputSchema": {}}],
            "nextCursor": "",
        },
        "": {
            "tools": [
                {"name": "nulls", "inputSchema": {"type": "object", "required": None}},
                {"name": "any", "inputSchema": {"type": "object", "properties": {"a": True}}},
                {"name": "odd", "inputSchema": {}, "annotations": [], "outputSchema": {}},
                {"name": "array", "inputSchema": {"type": "array"}},
                "junk",
            ],
            "nextCursor": "",
        },
    }
    rt = await start(rough("pages", json.dumps(pages)))
    assert names(rt) == ["none", "empty", "nulls", "any", "odd"]
    assert ["left out" in line for line in caplog.messages] == [True, True]
