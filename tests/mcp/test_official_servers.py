"""`MCPToolset` against the official everything, filesystem and time servers."""

import asyncio
import json
import sys

import jsonschema
import pytest
from mcp import Client

from tests.corpus import corpus
from tests.mcp import shop
from tests.mcp.helpers import ERAS, both_eras, program
from toolrt import CallProgress, ToolFlag, tool
from toolrt.mcp import MCPToolset, Server
from toolrt.mcp._server import wire


async def test_everything(start, caplog):
    slow = "trigger-long-running-operation"
    toolset = MCPToolset(
        [program("mcp-server-everything"), "stdio"],
        configure={slow: {"flags": ToolFlag.CANCELLABLE, "on_duplicate": "replace"}},
    )
    rt = await start(toolset)
    assert (await rt.call("get-sum", {"a": "2", "b": 3})).content == "The sum of 2 and 3 is 5."
    assert (await rt.call("get-sum", {"a": 2})).status == "invalid"
    assert (await rt.call("get-tiny-image")).parts[0].data.startswith(b"\x89PNG")
    weather = await rt.call("get-structured-content", {"location": "Chicago"})
    assert weather.output.keys() == {"temperature", "conditions", "humidity"}
    assert "resource_link" in (await rt.call("get-resource-links", {"count": 1})).content

    reports = asyncio.Queue()
    rt.subscribe(lambda e: isinstance(e, CallProgress) and reports.put_nowait((e.done, e.total)))
    older = rt.submit(slow, {"duration": 0.6, "steps": 3})
    assert await reports.get() == (1, 3)
    assert (await rt.call(slow, {"duration": 0.01, "steps": 1})).status == "ok"
    assert (await older.result()).status == "replaced"
    assert caplog.messages == []


async def test_filesystem(start, tmp_path, caplog):
    (folder := tmp_path / "shared").mkdir()
    toolset = MCPToolset(
        [program("mcp-server-filesystem"), folder],
        configure={"write_file": {"needs_approval": True}, "create_directory": {"remember": 60}},
    )
    rt = await start(toolset)
    note = {"path": str(folder / "note.txt")}
    assert (await rt.call("write_file", note | {"content": "x"})).status == "needs_approval"
    missing = await rt.call("read_text_file", note)
    assert (missing.status, missing.content[:6]) == ("error", "ENOENT")

    (folder / "note.txt").write_text("blå\n", encoding="utf-8")
    result = await rt.call("read_text_file", note | {"head": None})
    assert (result.content, result.output.structured) == ("blå\n", {"content": "blå\n"})
    made = [await rt.call("create_directory", {"path": str(folder / "a")}) for _ in range(2)]
    assert made[1].reused_from == made[0].call_id
    assert (folder / "a").is_dir()
    assert caplog.messages == []


async def test_time(start):
    rt = await start(MCPToolset([sys.executable, "-m", "mcp_server_time", "--local-timezone=UTC"]))
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    result = await rt.call("convert_time", zones | {"time": "12:00"})
    assert "T21:00:00+09:00" in json.loads(result.content)["target"]["datetime"]
    assert (await rt.call("get_current_time", {"timezone": "Nowhere"})).status == "error"


@both_eras
async def test_their_schemas_are_served_unchanged(mode):
    theirs = {
        each["name"]: each["inputSchema"]
        for path in corpus("mcp-servers").glob("*.tools.json")
        for each in json.loads(path.read_text(encoding="utf-8"))["tools"]
    }
    tools = [tool(name=k, parameters=v, execute=lambda args, ctx: 0) for k, v in theirs.items()]
    async with Client(Server(tools).sdk, mode=mode) as client:
        assert client.protocol_version == ERAS[mode]
        assert {t.name: t.input_schema for t in (await client.list_tools()).tools} == theirs
    assert len(theirs) == 38


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", *ERAS.values()])
async def test_answers_fit_the_official_schema_of_each_revision(version):
    path = corpus("mcp-schema") / f"{version}.schema.json"
    schema = json.loads(path.read_text(encoding="utf-8"))
    folder = "$defs" if "$defs" in schema else "definitions"

    def check(kind, value):
        whole = schema | {"$ref": f"#/{folder}/{kind}"}
        jsonschema.validators.validator_for(schema)(whole).validate(value)

    odd = tool(name="å b", parameters={"properties": {"any": True}}, execute=lambda args, ctx: 0)
    assert wire.declaration(odd)["name"].isascii()
    async with shop.build() as rt:
        for each in [odd, *rt.tools]:
            check("Tool", wire.declaration(each, version))
        for kind in ("object", "list", "image", "mixed", "note", "complaint"):
            check("CallToolResult", wire.answer(await rt.call("give", {"kind": kind}), version))
