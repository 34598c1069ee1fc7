"""A call that succeeded looks so to the official client, whatever its result."""

import json
from datetime import datetime

import pytest
from mcp import Client
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from tests.mcp.helpers import both_eras, connect, on_http, status, text
from tests.mcp.test_relay import LOOKUP, answering
from tests.mcp.test_toolset import said
from toolrt import Image, RunContext, Runtime, tool
from toolrt.mcp import MCPToolset, Server, declare


class Reading(TypedDict):
    value: float
    notes: list[int]


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    planted: datetime
    branches: list["Tree"] = []


def returning(kind, value, **options):
    async def it():
        return value

    it.__annotations__["return"] = kind
    return tool(it, **options)


FITS = {
    "a TypedDict": returning(Reading, {"value": 1.5, "notes": []}),
    "a naive time": returning(Tree, Tree(planted=datetime(2020, 1, 1))),
    "a mapping": returning(dict[str, int], {"a": 1}),
}
MISFITS = {
    "NaN": returning(Reading, {"value": float("nan"), "notes": []}),
    "a replaced piece": returning(Reading, {"value": 1, "notes": [object()]}),
    "a cut": returning(Reading, {"value": 1, "notes": [1] * 500}, max_content_chars=200),
    "no value": returning(Tree, None),
    "prose": returning(dict[str, int], "Nothing found."),
    "a list": returning(dict, [1]),
    "a union": returning(Tree | Reading, {}),
}


@both_eras
async def test_structured_content_is_the_result_or_else_its_text(mode):
    tools = {name.replace(" ", "_"): each for name, each in (FITS | MISFITS).items()}
    server = Server([each.replace(name=name) for name, each in tools.items()])
    async with Client(server.sdk, mode=mode) as client:
        assert all(each.output_schema for each in (await client.list_tools()).tools)
        for name, each in tools.items():
            result = await client.call_tool(name)  # It raises if the schema is broken.
            fits = each in FITS.values()
            expected = json.loads(text(result)) if fits else {"toolrt/text": text(result)}
            assert (status(result), result.structured_content) == ("ok", expected), name


def test_a_schema_keeps_its_properties_and_its_rules():
    [declared, loose] = declare([FITS["a TypedDict"], MISFITS["a list"]])
    own, schema = FITS["a TypedDict"].output_schema, declared["outputSchema"]
    assert schema["properties"].items() >= own["properties"].items()
    assert schema["anyOf"][0] == {"required": ["value", "notes"]}
    assert loose["outputSchema"] == MISFITS["a list"].output_schema


@both_eras
@pytest.mark.parametrize(("schema", "value"), [("array", [1]), ("string", "a")])
async def test_only_2026_has_schemas_for_other_values(mode, schema, value):
    server = Server([returning(object, value, output_schema={"type": schema})])
    async with Client(server.sdk, mode=mode) as client:
        [declared] = (await client.list_tools()).tools
        result = await client.call_tool("it")
    assert (declared.output_schema is None) is (mode == "legacy")
    assert result.structured_content == (None if mode == "legacy" else value)


STRICT = LOOKUP.model_copy(update={"output_schema": {"type": "object", "required": ["a"]}})


async def test_a_relayed_result_that_middleware_has_changed_is_still_a_success():
    async def redact(ctx, args, run):
        await run(args)
        return "Hidden."

    theirs = answering({"content": [said("One.")], "structuredContent": {"a": 1}}, STRICT)
    async with Client(Server(Runtime(MCPToolset(theirs), middleware=[redact])).sdk) as client:
        result = await client.call_tool("it")
    assert (status(result), result.structured_content) == ("ok", {"toolrt/text": "Hidden."})


async def test_another_servers_result_is_checked_against_a_schema_of_the_hosts():
    @tool
    async def outer(ctx: RunContext) -> Reading:
        return (await ctx.session.call("it")).output

    theirs = answering({"content": [said("One.")], "structuredContent": {"a": 1}})
    toolset = MCPToolset(theirs, output_schema={"type": "object", "required": ["b"]})
    async with Client(Server([outer, toolset]).sdk) as client:
        for name in ("outer", "it"):
            assert (await client.call_tool(name)).structured_content == {"toolrt/text": "One."}


async def test_a_server_that_breaks_its_own_schema_has_still_succeeded(start):
    gateway = Server(MCPToolset(answering({"content": [said("One.")]}, STRICT)))
    async with Client(gateway.sdk) as client:
        result = await client.call_tool("it")
    assert (result.meta["toolrt/status"], result.structured_content) == ("ok", None)
    assert text(result).startswith("it succeeded")
    assert (await (await start(MCPToolset(gateway.sdk))).call("it")).status == "ok"


@tool
async def large(ctx: RunContext, picture: bool = False) -> dict[str, object]:
    ctx.progress("working")
    return {"it": Image(bytes(1 << 20), "image/png") if picture else '"å' * 300_000}


@both_eras
async def test_content_near_the_default_limit_arrives_over_http(mode):
    async def heard(*report):
        pass

    whole = {"it": '"å' * 300_000}
    async with on_http(Server([large])) as url, connect(url, mode=mode) as client:
        assert (await client.call_tool("large")).structured_content == whole
        # After progress it has to go in the stream, where this client takes only 1 MiB.
        for picture in (False, True):
            cut = await client.call_tool("large", {"picture": picture}, progress_callback=heard)
            assert (status(cut), len(cut.content)) == ("ok", 1)
            assert "Cut off, as the client takes no more" in text(cut)
        async with Runtime(MCPToolset(url, client_options={"mode": mode})) as rt:
            assert (await rt.call("large", on_progress=lambda event: None)).output == whole
