"""The official client against the server, over real stdio and HTTP, in both eras."""

import asyncio
import base64
import json

import mcp_types as types
import pytest
from mcp import Client, MCPError

from tests.mcp import shop
from tests.mcp.helpers import (
    ERAS,
    SERVE,
    begin,
    both_eras,
    command,
    connect,
    give_up,
    named,
    on_http,
    status,
    text,
)
from toolrt import tool
from toolrt.mcp import Server


class Person:
    """Answers the client's questions, and hears its notifications."""

    def __init__(self):
        self.questions = []
        self.reply = None
        self.changed = asyncio.Event()

    async def elicit(self, context, params):
        self.questions.append(params.message)
        return self.reply

    async def hear(self, message):
        if isinstance(message, types.ToolListChangedNotification):
            self.changed.set()


async def check_listing(client, person):
    [add] = [tool for tool in (await client.list_tools()).tools if tool.name == "add"]
    assert add.description == "Add two numbers."
    assert add.input_schema["required"] == ["a"]
    assert client.server_capabilities.tools.list_changed


async def check_validation(client, person):
    assert text(await client.call_tool("add", {"a": "2"})) == "3"
    wrong = await client.call_tool("add", {"a": "two"})
    assert status(wrong) == "invalid"
    assert "- a: " in text(wrong)
    assert status(await client.call_tool("add")) == "invalid"
    with pytest.raises(MCPError, match="nearest tools are: add") as unknown:
        await client.call_tool("ad")
    assert unknown.value.code == types.INVALID_PARAMS


async def check_results(client, person):
    async def give(kind):
        return await client.call_tool("give", {"kind": kind})

    result = await give("object")
    assert result.structured_content == json.loads(text(result)) == {"city": "Tromsø", "gate": None}
    result = await give("list")
    assert text(result) == "[1,2]"
    assert result.structured_content == ([1, 2] if client.mode == "auto" else None)
    assert (await give("json text")).structured_content is None
    assert text(await give("surrogate")) == "caf\\udce9"

    [image] = (await give("image")).content
    assert (base64.b64decode(image.data), image.mime_type) == (b"png", "image/png")
    caption, audio, file = (await give("mixed")).content
    assert caption.text.startswith("Here:")
    assert (audio.type, file.resource.uri) == ("audio", "attachment:///a%20b.pdf")
    assert (await give("note")).content[0].resource.text == "blå"

    result = await give("complaint")
    assert (status(result), text(result)) == ("error", "Sold out.")
    result = await give("a secret key")
    assert (status(result), text(result)) == ("error", "give failed with an internal error.")


async def check_progress(client, person):
    reports = []

    async def heard(*report):
        reports.append(report)

    assert text(await client.call_tool("export", progress_callback=heard)) == "exported"
    assert reports == [
        (0, None, "starting"),
        (5, 10, None),
        (5.001, 10, "again"),
        (5.002, 10, "nearly"),
        (10, 10, None),
    ]
    assert text(await client.call_tool("export")) == "exported"


async def check_duplicates(client, person):
    first = await begin(client, "book", "seat")
    assert status(await client.call_tool("book", {"key": "seat"})) == "rejected"
    await client.call_tool("release", {"key": "seat"})
    assert text(await first) == "finished seat"
    assert text(await client.call_tool("runs", {"key": "seat"})) == "1"


async def check_cancels(client, person):
    await give_up(await begin(client, "book", "kept"))
    await give_up(await begin(client, "search", "dropped"))
    await client.call_tool("until", {"event": "cancelled dropped"})
    assert status(await client.call_tool("book", {"key": "kept"})) == "rejected"
    await client.call_tool("release", {"key": "kept"})
    await client.call_tool("until", {"event": "finished kept"})


async def check_timeout(client, person):
    result = await client.call_tool("overrun", {"key": "late"})
    assert status(result) == "timed_out"
    assert text(result).endswith("may still take effect. Do not retry.")
    await client.call_tool("release", {"key": "late"})
    await client.call_tool("until", {"event": "finished late"})


async def check_approval(client, person):
    for action, content, expected in [
        ("decline", None, "denied"),
        ("cancel", None, "needs_approval"),
        ("accept", {"approve": False}, "denied"),
        ("accept", {"approve": "no"}, "denied"),
        ("accept", None, "denied"),
        ("accept", {"approve": True}, "ok"),
    ]:
        person.reply = types.ElicitResult(action=action, content=content)
        assert status(await client.call_tool("refund", {"key": "r\u202e1"})) == expected
    assert person.questions == ['Run refund with {"key": "r\\u202e1"}?'] * 6
    assert text(await client.call_tool("runs", {"key": "r\u202e1"})) == "1"


async def check_changes(client, person):
    if client.mode == "legacy":
        await client.call_tool("grow", {"name": "sum"})
        await person.changed.wait()
    else:
        async with client.listen(tools_list_changed=True) as changes:
            await client.call_tool("grow", {"name": "sum"})
            await anext(changes)
    assert "sum" in [tool.name for tool in (await client.list_tools()).tools]


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def options(person, mode):
    return {"mode": mode, "elicitation_callback": person.elicit, "message_handler": person.hear}


@both_eras
async def test_over_stdio(mode, subtests):
    person = Person()
    # One process serves every check, because it takes a second to start.
    async with Client(command(*SERVE, "tests.mcp.shop:runtime"), **options(person, mode)) as client:
        assert client.protocol_version == ERAS[mode]
        for check in CHECKS:
            with subtests.test(check.__name__):
                await check(client, person)


@both_eras
async def test_over_http(mode, subtests):
    person = Person()
    async with (
        on_http(Server(shop.build())) as url,
        connect(url, named() if mode == "auto" else None, **options(person, mode)) as client,
    ):
        assert client.protocol_version == ERAS[mode]
        for check in CHECKS:
            with subtests.test(check.__name__):
                await check(client, person)


@both_eras
async def test_a_result_too_deep_for_the_client_still_arrives_as_text(mode):
    def nested(depth: int):
        return json.loads('{"a":' * depth + "1" + "}" * depth)

    async with on_http(Server([tool(nested)])) as url, connect(url, mode=mode) as client:
        for depth in range(197, 203):
            result = await client.call_tool("nested", {"depth": depth})
            assert json.loads(text(result)) == nested(depth)
            assert result.structured_content == (nested(depth) if depth <= 198 else None)
