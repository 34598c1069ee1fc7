"""Who shares a conversation with whom, and what is left of one."""

import asyncio
import logging

import pytest
from mcp import Client, MCPError
from mcp.server.auth.provider import AccessToken

from tests.mcp import shop
from tests.mcp.helpers import (
    ERAS,
    STATELESS,
    begin,
    both_eras,
    connect,
    give_up,
    named,
    on_http,
    status,
    text,
)
from toolrt import OutcomeUnknown, RunContext, ToolFlag, tool
from toolrt.mcp import Identity, Server


class Users:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id="app", subject=token, scopes=[])


def bearer(user, **headers):
    return {"Authorization": f"Bearer {user}", **headers}


async def whoami(client):
    return (await client.call_tool("whoami")).structured_content


@pytest.mark.parametrize("auth", [None, Users()], ids=["open", "one token"])
@pytest.mark.parametrize(
    ("mode", "header", "era"),
    [("legacy", dict, "legacy"), ("auto", dict, "legacy"), ("auto", named, "auto")],
)
async def test_a_client_has_duplicates_of_its_own_and_none_of_another(auth, mode, header, era):
    async with (
        on_http(Server(shop.build(), auth=auth)) as url,
        connect(url, bearer("u1", **header()), mode=mode) as one,
        connect(url, bearer("u1", **header()), mode=mode) as other,
    ):
        assert one.protocol_version == ERAS[era]
        # Both use the same JSON-RPC id, name and arguments.
        calls = [asyncio.create_task(each.call_tool("book", {"key": "a"})) for each in (one, other)]
        while text(await one.call_tool("runs", {"key": "a"})) != "2":
            assert not any(call.done() for call in calls)
        assert status(await one.call_tool("book", {"key": "a"})) == "rejected"
        await one.call_tool("release", {"key": "a"})
        assert [status(await call) for call in calls] == ["ok", "ok"]
        assert await whoami(one) == await whoami(one) != await whoami(other)


@both_eras
async def test_each_pair_of_streams_is_a_conversation(mode):
    server = Server(shop.build())
    async with Client(server.sdk, mode=mode) as one, Client(server.sdk, mode=mode) as other:
        assert await whoami(one) == await whoami(one) != await whoami(other)


async def test_a_session_header_means_nothing_without_a_handshake():
    async with (
        on_http(Server(shop.build())) as url,
        connect(url, {"Mcp-Session-Id": "a"}, mode=STATELESS) as one,
    ):
        assert (await whoami(one))["session"] is None  # Each request is a private conversation.


@pytest.mark.parametrize(
    ("options", "auth", "holds"),
    [
        ({}, None, True),
        *(({"on_duplicate": each}, Users(), False) for each in ("reject", "confirm", "queue")),
        ({"on_duplicate": "replace", "flags": ToolFlag.CANCELLABLE}, None, False),
        ({"remember": 60}, Users(), False),
        ({"on_duplicate": "reject", "duplicate_within": "tenant"}, None, False),
        ({"on_duplicate": "reject", "duplicate_within": "tenant"}, Users(), True),
        ({"on_duplicate": "reject", "duplicate_within": "global"}, None, True),
    ],
)
async def test_without_a_session_a_tool_runs_only_if_its_policy_holds(options, auth, holds):
    ran = []
    pay = tool(name="bank.pay", execute=lambda args, ctx: ran.append(1), **options)

    @tool
    async def checkout(ctx: RunContext) -> str:
        return (await ctx.session.call("bank.pay")).status

    async with (
        on_http(Server([pay, checkout], auth=auth)) as url,
        connect(url, bearer("u1")) as flexible,
        connect(url, bearer("u1"), mode=STATELESS) as stateless,
    ):
        assert (flexible.protocol_version == STATELESS) is holds
        assert text(await stateless.call_tool("checkout")) == ("ok" if holds else "unknown_tool")
        for spelling in ("bank.pay", "bank_pay"):
            result = await stateless.call_tool(spelling)
            assert status(result) == ("ok" if holds else "rejected")
            assert holds or "Toolrt-Session" in text(result)
    assert len(ran) == (3 if holds else 0)


async def test_a_client_cannot_name_a_session_carelessly_or_name_a_connection():
    async with on_http(Server(shop.build())) as url, connect(url, mode="legacy") as first:
        taken = (await whoami(first))["session"]
        for name in (taken, taken.removeprefix("mcp_")):
            async with connect(url, {"Toolrt-Session": name}) as second:
                assert (await whoami(second))["session"] != taken
        for name in ("default", "x" * 129):
            async with connect(url, {"Toolrt-Session": name}) as second:
                with pytest.raises(MCPError, match="16 to 128"):
                    await whoami(second)


@pytest.mark.parametrize("mode", ["legacy", STATELESS])
async def test_the_tenant_is_the_user_of_the_token(mode):
    async with (
        on_http(Server(shop.build(), auth=Users())) as url,
        connect(url, bearer("u1"), mode=mode) as one,
        connect(url, bearer("u1"), mode=mode) as same,
        connect(url, bearer("u2"), mode=mode) as other,
    ):
        one, same, other = [await whoami(client) for client in (one, same, other)]
    assert one["tenant"] == same["tenant"] != other["tenant"]
    assert one["session"] != same["session"] if mode == "legacy" else one["session"] is None


@both_eras
async def test_the_hook_names_a_conversation_within_the_tenant(mode):
    async def identify(request, token):
        return Identity(session=request.headers["chat"], userdata=token.subject)

    runtime = shop.build()
    admin = tool(lambda: "ok", name="admin", enabled=lambda user: user == "u2")
    runtime.set_tools([*runtime.tools, admin])
    async with (
        on_http(Server(runtime, auth=Users(), identify=identify)) as url,
        connect(url, bearer("u1", chat="c", **named()), mode=mode) as one,
        connect(url, bearer("u1", chat="c"), mode=mode) as same,
        connect(url, bearer("u2", chat="c"), mode=mode) as other,
    ):
        first = await begin(one, "book", "a")
        assert status(await same.call_tool("book", {"key": "a"})) == "rejected"
        second = asyncio.create_task(other.call_tool("book", {"key": "a"}))
        while text(await one.call_tool("runs", {"key": "a"})) != "2":
            assert not second.done()
        await one.call_tool("release", {"key": "a"})
        assert [status(await first), status(await second)] == ["ok", "ok"]

        assert "admin" in [each.name for each in (await other.list_tools()).tools]
        assert "admin" not in [each.name for each in (await one.list_tools()).tools]
        with pytest.raises(MCPError, match="no tool named admin"):
            await one.call_tool("admin")


@pytest.mark.parametrize("identify", [lambda *_: {}["secret"], lambda *_: None])
async def test_nothing_runs_if_the_hook_fails(identify):
    runtime = shop.build()
    async with on_http(Server(runtime, identify=identify)) as url, connect(url) as client:
        with pytest.raises(MCPError, match=r"^Internal server error$"):
            await client.call_tool("add", {"a": 1})
        events = []
        runtime.subscribe(events.append)
        with pytest.raises(MCPError):
            await client.call_tool("add", {"a": 1})
        assert events == []


async def test_a_result_that_nobody_waits_for_is_logged_and_not_kept(caplog):
    caplog.set_level(logging.WARNING)
    async with shop.build() as runtime:
        async with (
            Client(Server(runtime).sdk, mode="legacy") as client,
            runtime.session((await whoami(client))["session"]) as conversation,
        ):
            await give_up(await begin(client, "book", "a"))
            await client.call_tool("overrun", {"key": "a"})
            await client.call_tool("release", {"key": "a"})
            await client.call_tool("until", {"event": "finished a"})
            await client.call_tool("add", {"a": 1})
            assert conversation.take_updates() == []
        # The host started the runtime, so it is still open.
        assert (await runtime.call("add", {"a": 1})).output == 2
    assert caplog.messages[0].startswith("call timed out")
    assert [line.split(" call_id")[0] for line in caplog.messages[1:]] == [
        "result not delivered tool='book'",
        "result not delivered tool='overrun'",
    ]


async def test_no_repeat_runs_until_the_client_has_been_told_of_an_unknown_outcome(caplog):
    runtime, runs = shop.build(), []

    @tool(on_duplicate="reject", duplicate_key="args")
    async def wire(key: str, ctx: RunContext) -> None:
        runs.append(await ctx.session.call("book", {"key": key}))
        raise OutcomeUnknown

    runtime.set_tools([*runtime.tools, wire])
    async with Client(Server(runtime).sdk) as client:
        await give_up(await begin(client, "wire", "a"))
        await client.call_tool("release", {"key": "a"})
        while "result not delivered" not in caplog.text:
            await asyncio.sleep(0)
        for expected in (1, 2):
            assert status(await client.call_tool("wire", {"key": "a"})) == "unknown"
            assert len(runs) == expected


async def test_a_nested_result_that_its_body_left_is_not_kept():
    @tool
    async def hasty(ctx: RunContext) -> str:
        ctx.session.submit("add", {"a": 1})
        return ctx.session_id

    runtime = shop.build()
    runtime.set_tools([*runtime.tools, hasty])
    async with Client(Server(runtime).sdk) as client:
        assert runtime.session(text(await client.call_tool("hasty"))).take_updates() == []
        assert runtime.stats()["add"].by_status == {"ok": 1}


async def test_a_flood_of_progress_keeps_its_newest_and_a_nested_call_adds_none():
    @tool
    async def inner(ctx: RunContext) -> None:
        ctx.progress("nested")

    @tool
    async def flood(ctx: RunContext) -> None:
        for done in range(50_000):
            ctx.progress(done=done, total=float("inf"))
        await ctx.session.call("inner")

    reports = []

    async def heard(*report):
        reports.append(report)

    async with Client(Server([flood, inner]).sdk, mode="legacy") as client:
        await client.call_tool("flood", progress_callback=heard)
    assert len(reports) <= 101  # An eager loop sends the first at once.
    assert reports[-100:] == [(done, None, None) for done in range(49_900, 50_000)]


async def test_a_call_that_outlives_its_client_can_still_make_nested_calls():
    runtime = shop.build()
    nested = asyncio.get_running_loop().create_future()

    @tool(flags=ToolFlag.CANCELLABLE)
    async def pay(key: str, ctx: RunContext) -> None:
        ctx.commit()
        await ctx.session.call("book", {"key": key})
        nested.set_result(await ctx.session.call("add", {"a": 1}))

    runtime.set_tools([*runtime.tools, pay])
    async with Client(Server(runtime).sdk) as client:
        await give_up(await begin(client, "pay", "a"))
        await client.call_tool("release", {"key": "a"})
        assert (await nested).output == 2


async def test_a_cancel_leaves_a_waiting_call_that_is_not_cancellable():
    runtime = shop.build()
    runtime.set_tools([each.replace(max_concurrency=1) for each in runtime.tools])
    async with Client(Server(runtime).sdk) as client:
        first = await begin(client, "book", "a")
        second = asyncio.create_task(client.call_tool("book", {"key": "b"}))
        while not runtime.stats()["book"].waiting:
            await asyncio.sleep(0)
        await give_up(second)
        for key in "ab":
            await client.call_tool("release", {"key": key})
        await client.call_tool("until", {"event": "finished b"})
        assert status(await first) == "ok"


async def test_a_cancel_reaches_a_call_whose_tool_has_been_removed():
    runtime = shop.build()
    async with Client(Server(runtime).sdk) as client:
        searching = await begin(client, "search", "a")
        runtime.set_tools([each for each in runtime.tools if each.name != "search"])
        await give_up(searching)
        assert status(await client.call_tool("until", {"event": "cancelled a"})) == "ok"


async def test_a_server_that_has_ended_leaves_the_runtime_to_its_host():
    server = Server(shop.build())
    async with Client(server.sdk):
        pass
    async with server.runtime as runtime:
        server.stop()
        for _ in range(3):  # A close would begin in a task.
            assert (await runtime.call("add", {"a": 1})).output == 2
            await asyncio.sleep(0)
