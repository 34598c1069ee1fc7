"""What the older revisions ask of a server, in their own messages."""

import json

import httpx2
import pytest

from tests.mcp import conformance, shop
from tests.mcp.helpers import on_http
from tests.mcp.test_http import INITIALIZE, raw
from tests.mcp.test_process import call, said
from toolrt import Runtime, tool
from toolrt.mcp import MCPToolset, Server

INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}


def hello(version):
    return INITIALIZE | {"params": INITIALIZE["params"] | {"protocolVersion": version}}


async def join(http, version):
    opened = await http.post("/mcp", json=hello(version))
    http.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]


def streamed(response):
    events = [line[5:] for line in response.text.splitlines() if line.startswith("data:")]
    return {message["id"]: message for message in map(json.loads, events)}


async def test_a_batch_over_http_is_answered_in_full():
    big = tool(lambda: '"' * 900_000, name="big")
    accept = {"Accept": "application/json, text/event-stream"}
    async with (
        on_http(Server([*shop.build().tools, big])) as url,
        httpx2.AsyncClient(base_url=url.removesuffix("/mcp"), headers=accept, verify=False) as http,
    ):
        await join(http, "2025-03-26")
        assert (await http.post("/mcp", json=[INITIALIZED])).status_code == 202
        batch = [call(2, "big"), INITIALIZED, call(3, "add", a=1), call("x", "add", a=2)]
        received = streamed(await http.post("/mcp", json=batch))
        assert [len(said(received[2])), said(received[3]), said(received["x"])] == [
            900_000,
            "2",
            "3",
        ]
        for wrong in ([], [1], [hello("2025-03-26")], [INITIALIZED] * 101):
            assert (await http.post("/mcp", json=wrong)).status_code == 400
        for header, value, status in (
            ("MCP-Protocol-Version", "2025-06-18", 400),
            ("Mcp-Session-Id", "0" * 32, 404),
            ("Origin", "https://example.com", 403),
        ):
            assert (
                await http.post("/mcp", json=batch, headers={header: value})
            ).status_code == status


async def test_a_server_that_may_have_only_the_older_transport_gets_a_hint():
    async with on_http(Server([])) as url:
        with pytest.raises(ConnectionError, match=r"HTTP 404.*sse=True"):
            await Runtime(MCPToolset(url + "/elsewhere")).start()


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-11-25"])
async def test_a_client_is_sent_no_question_that_it_has_not_offered_to_take(version):
    @tool
    async def interview() -> object:
        return await conformance.ask("Who?", "name")

    async with raw(Server([interview])) as http:
        await join(http, version)
        [answer] = streamed(await http.post("/mcp", json=call(2, "interview"))).values()
    assert "it does not support elicitation" in said(answer)
