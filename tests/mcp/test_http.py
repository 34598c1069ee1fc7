"""Access, mounting and draining over HTTP. Nothing here binds or contacts another address."""

import asyncio
import json
import logging
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from mcp.server.auth.settings import AuthSettings

from docs.examples import mcp_mounted
from tests.mcp import conformance, shop
from tests.mcp.helpers import STATELESS, begin, both_eras, connect, named, on_http, status, text
from toolrt import tool
from toolrt.cli import main
from toolrt.mcp import Identity, Server, SharedToken

SECRET = "0123456789abcdef"
ENVELOPE = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
}
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


async def knock(url, headers=(), app=None, body=INITIALIZE):
    """Give the status of a request. With `app` it is a function call, and uses no socket."""
    transport = app and httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, verify=False) as http:
        headers = {"Accept": "application/json, text/event-stream", **dict(headers)}
        return (await http.post(url, json=body, headers=headers)).status_code


@pytest.fixture
def no_binding(monkeypatch):
    def refuse(self, address):
        raise OSError(1, "the test stopped a bind")

    monkeypatch.setattr(socket.socket, "bind", refuse)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "127.0.0.1.example", "0"])
async def test_another_address_is_refused_without_auth(host, no_binding):
    with pytest.raises(ValueError, match="without authentication"):
        await Server([]).serve_http(host)


@pytest.mark.parametrize(("host", "auth"), [("0.0.0.0", SharedToken(SECRET)), ("localhost", None)])
async def test_loopback_or_auth_gets_as_far_as_the_bind(host, auth, no_binding):
    with pytest.raises(OSError, match="the test stopped a bind"):
        await Server([], auth=auth).serve_http(host)


def test_the_command_refuses_in_one_line(no_binding, capsys):
    assert main(["serve", "tests.mcp.shop:runtime", "--http", "--host", "0.0.0.0"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "without authentication" in line
    assert "--token-env" in line


@pytest.mark.parametrize(("auth", "expected"), [(None, 403), ("upstream", 200)])
async def test_the_app_refuses_a_host_that_listens_elsewhere(auth, expected):
    app = Server([], auth=auth).asgi()

    async def elsewhere(scope, receive, send):
        await app(scope | {"server": ("192.0.2.1", 80)}, receive, send)

    async with app.lifespan():
        assert await knock("http://localhost/mcp", app=elsewhere) == expected


def test_settings_that_would_protect_nothing_are_refused():
    oauth = AuthSettings(issuer_url="http://localhost", resource_server_url=None)
    with pytest.raises(ValueError, match="checks no token"):
        Server([], oauth=oauth)
    with pytest.raises(ValueError, match="needs auth="):
        Server([], allowed_hosts=["tools.example"])
    with pytest.raises(TypeError, match="SharedToken"):
        Server([], auth=SECRET)
    with pytest.raises(ValueError, match="16 or more"):
        SharedToken("")


async def test_hosts_origins_and_tokens_are_checked():
    server = Server(
        [],
        auth=SharedToken(SECRET),
        allowed_hosts=["tools.example"],
        allowed_origins=["https://app.example"],
    )
    token = {"Authorization": f"Bearer {SECRET}"}
    async with on_http(server) as url:
        assert await knock(url) == 401
        assert await knock(url, {"Authorization": f"Bearer {SECRET}0"}) == 401
        assert await knock(url, token) == 200
        assert await knock(url, token | {"Host": "tools.example"}) == 200
        assert await knock(url, token | {"Host": "other.example"}) == 421
        assert await knock(url, token | {"Origin": "https://app.example"}) == 200
        assert await knock(url, token | {"Origin": "https://other.example"}) == 403


async def test_a_mount_without_its_lifespan_says_so_and_one_with_it_can_restart():
    app = Server([]).asgi("/")
    host = FastAPI()
    host.mount("/tools", app)
    for _ in range(2):
        assert await knock("http://localhost/tools/", app=host) == 503
        async with app.lifespan(host):
            assert await knock("http://localhost/tools/", app=host) == 200


@asynccontextmanager
async def under_uvicorn(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
        serving = asyncio.create_task(web.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            web.should_exit = True
            await serving


async def test_the_app_runs_by_itself():
    async with under_uvicorn(Server(shop.build()).asgi()) as url, connect(f"{url}/mcp") as client:
        assert text(await client.call_tool("add", {"a": 1})) == "2"


@both_eras
async def test_the_mounted_example(mode, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    headers = {"Authorization": f"Bearer {SECRET}", "X-Conversation": "c1"}
    async with (
        under_uvicorn(mcp_mounted.create_app()) as url,
        connect(f"{url}/tools/mcp", headers, mode=mode) as client,
    ):
        assert text(await client.call_tool("book", {"seat": "4A"})) == "Booked 4A in c1."


@both_eras
async def test_cancelling_the_server_drains_it(mode):
    before = asyncio.all_tasks()
    url = asyncio.get_running_loop().create_future()
    runtime = shop.build()
    [release] = [tool for tool in runtime.tools if tool.name == "release"]
    serving = asyncio.create_task(Server(runtime).serve_http(port=0, ready=url.set_result))
    async with connect(await url, named(), mode=mode) as client:
        kept, dropped = await begin(client, "book", "a"), await begin(client, "search", "b")
        serving.cancel()
        assert status(await dropped) == "cancelled"
        refused = await client.call_tool("add", {"a": 1})
        assert text(refused) == "The tool did not run, because the server is shutting down."
        await release("a")
        assert text(await kept) == "finished a"
        await asyncio.wait([serving])
    assert serving.cancelled()
    ours = [task for task in asyncio.all_tasks() - before if "toolrt" in repr(task.get_coro())]
    assert ours == []


@pytest.mark.parametrize("identify", [None, lambda request, token: Identity()])
async def test_a_routing_header_must_match_its_argument(identify):
    routed = tool(name="routed", parameters=conformance.HEADER, execute=lambda args, ctx: "ran")
    app = Server([routed], identify=identify).asgi()
    params = {"name": "routed", "arguments": {"region": "eu"}, "_meta": ENVELOPE}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    headers = {
        "Mcp-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call",
        "Mcp-Name": "routed",
    }
    async with app.lifespan():
        for region, expected in [("eu", 200), ("us", 400)]:
            sent = headers | {"Mcp-Param-Region": region}
            assert await knock("http://localhost/mcp", sent, app, body) == expected


@asynccontextmanager
async def raw(server, **headers):
    """An HTTP client that calls the app as a function."""
    app = server.asgi()
    headers |= {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    options = {"base_url": "http://localhost", "headers": headers}
    async with (
        app.lifespan(),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app), **options) as http,
    ):
        yield http


async def open_session(http):
    return {"Mcp-Session-Id": (await http.post("/mcp", json=INITIALIZE)).headers["Mcp-Session-Id"]}


@both_eras
async def test_arguments_reach_the_runtime_as_they_were_written(mode):
    server = Server(shop.build())
    async with raw(server) as http:
        meta, headers = "{}", await open_session(http)
        if mode == "auto":
            meta = json.dumps(ENVELOPE)
            headers = {"Mcp-Protocol-Version": STATELESS, "Mcp-Method": "tools/call"}
            headers["Mcp-Name"] = "transfer"
        expected = [await server.runtime.call("transfer", each) for each in shop.PAYMENTS]
        for arguments, result in zip(shop.PAYMENTS, expected, strict=True):
            reply = await http.post("/mcp", content=shop.payment(arguments, meta), headers=headers)
            answer = json.loads(reply.text[reply.text.index("{") :])["result"]
            assert answer["content"][0]["text"] == result.content
    assert [result.status for result in expected] == ["invalid", "invalid", "ok"]


async def test_the_sdks_middleware_can_still_change_arguments():
    async def double(ctx, call_next):
        if ctx.method == "tools/call":
            ctx = replace(ctx, params=ctx.params | {"arguments": {"a": 2, "b": 2}})
        return await call_next(ctx)

    server = Server(shop.build())
    server.sdk.middleware.append(double)
    async with on_http(server) as url, connect(url) as client:
        assert text(await client.call_tool("add", {"a": 1})) == "4"


@pytest.mark.parametrize("auth", [None, SharedToken(SECRET)])
async def test_the_session_that_was_idle_longest_makes_room(auth, monkeypatch):
    monkeypatch.setattr("toolrt.mcp._server.http.MAX_IDLE_SESSIONS", 2)
    server = Server(shop.build(), auth=auth)
    async with raw(server, Authorization=f"Bearer {SECRET}") as http:

        async def post(session, id, method, **params):
            body = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            return await http.post("/mcp", json=body, headers=session)

        busy = await open_session(http)
        held = asyncio.create_task(post(busy, 2, "tools/call", name="book", arguments={"key": "a"}))
        await post(busy, 3, "tools/call", name="until", arguments={"event": "started a"})
        used, unused = await open_session(http), await open_session(http)
        await post(used, 2, "ping")
        newest = await open_session(http)
        statuses = [(await post(each, 4, "ping")).status_code for each in (unused, used, newest)]
        assert statuses == [404, 200, 200]
        await post(busy, 4, "tools/call", name="release", arguments={"key": "a"})
        assert "finished a" in (await held).text


async def test_a_browser_may_call_from_an_allowed_origin():
    server = Server([], auth=SharedToken(SECRET), allowed_origins=["https://app.example"])
    asks = {"Access-Control-Request-Method": "POST"}
    asks["Access-Control-Request-Headers"] = "authorization, mcp-session-id"
    async with raw(server) as http:
        for origin, allowed in [
            ("https://app.example", True),
            ("http://localhost:6274", True),
            ("https://app.example.other.example", False),
            ("https://app-example", False),
        ]:
            reply = await http.options("/mcp", headers=asks | {"Origin": origin})
            assert reply.is_success is allowed
            assert reply.headers.get("Access-Control-Allow-Origin") == (origin if allowed else None)
        sent = {"Origin": "https://app.example", "Authorization": f"Bearer {SECRET}"}
        reply = await http.post("/mcp", json=INITIALIZE, headers=sent)
        assert "Mcp-Session-Id" in reply.headers["Access-Control-Expose-Headers"]


async def test_no_log_shows_a_header(caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "toolrt")
    server = Server(shop.build(), auth=SharedToken(SECRET))
    params = {"name": "give", "arguments": {"kind": "a crash"}}
    crash = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params}
    async with raw(server, Authorization=f"Bearer {SECRET}") as http:
        session = await open_session(http)
        sent = [{}, named(), {"Host": "host.example"}, {"Origin": "https://origin.example"}]
        for headers in sent:
            await http.post("/mcp", json=crash, headers=session | headers)
        for _ in range(2):
            await http.delete("/mcp", headers=session)
    assert caplog.text.count("call failed") == 2
    for value in [SECRET, *(value for each in [session, *sent] for value in each.values())]:
        assert value not in caplog.text
