"""`toolrt serve mcp.json` in front of the official everything, filesystem and time servers."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack

import psutil
from mcp import Client

from tests.mcp.helpers import SERVE, command, program, status, text
from tests.mcp.test_toolset import ROUGH

PNG = b"\x89PNG\r\n\x1a\n" + bytes(3000)


def seen_of(tool):
    return tool.model_dump(exclude={"name", "execution"})


async def test_a_client_sees_what_it_would_directly_and_a_kill_costs_one_call(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    (folder / "note.txt").write_text("blå\n", encoding="utf-8")
    (folder / "dot.png").write_bytes(PNG)
    commands = {
        "all": [program("mcp-server-everything"), "stdio"],
        "files": [program("mcp-server-filesystem"), str(folder)],
        "time": [sys.executable, "-m", "mcp_server_time", "--local-timezone=UTC"],
    }
    servers = {name: {"command": first, "args": rest} for name, (first, *rest) in commands.items()}
    servers["files"]["toolrt"] = {
        "trust_annotations": True,
        "unless_read_only": {"needs_approval": True},
    }
    servers["down"] = {"command": str(tmp_path / "missing")}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    noon = {"source_timezone": "UTC", "target_timezone": "Etc/GMT-9", "time": "12:00"}
    calls = [
        ("all", "get-sum", {"a": 2, "b": 3}),
        ("all", "get-tiny-image", {}),
        ("all", "get-structured-content", {"location": "Chicago"}),
        ("all", "get-resource-links", {"count": 2}),
        ("all", "get-annotated-message", {"messageType": "error", "includeImage": True}),
        ("files", "read_text_file", {"path": str(folder / "note.txt")}),
        ("files", "read_text_file", {"path": str(folder / "missing.txt")}),
        ("files", "read_media_file", {"path": str(folder / "dot.png")}),
        ("time", "convert_time", noon),
    ]

    async with AsyncExitStack() as stack:
        gateway = await stack.enter_async_context(Client(command(*SERVE, str(config))))
        [process] = [p for p in psutil.Process().children() if str(config) in p.cmdline()]
        direct = {
            name: await stack.enter_async_context(Client(command(*words)))
            for name, words in commands.items()
        }

        async def compare():
            for server, name, arguments in calls:
                ours = await gateway.call_tool(f"{server}_{name}", arguments)
                theirs = await direct[server].call_tool(name, arguments)
                assert ours.model_dump(exclude={"meta"}) == theirs.model_dump(exclude={"meta"})
            assert {tool.name: seen_of(tool) for tool in (await gateway.list_tools()).tools} == {
                f"{server}_{tool.name}": seen_of(tool)
                for server, client in direct.items()
                for tool in (await client.list_tools()).tools
            }

        await compare()
        assert direct["all"].instructions in gateway.instructions
        write = {"path": str(folder / "note.txt"), "content": ""}
        assert status(await gateway.call_tool("files_write_file", write)) == "needs_approval"

        async def kill(*progress):
            [victim] = [p for p in process.children() if commands["all"][0] in p.cmdline()]
            victim.kill()

        slow = "all_trigger-long-running-operation", {"duration": 300, "steps": 1000}
        lost, other = await asyncio.gather(
            gateway.call_tool(*slow, progress_callback=kill),
            gateway.call_tool("time_convert_time", noon),
        )
        assert (status(lost), status(other)) == ("unknown", "ok")
        assert "No usable answer" in text(lost)
        await compare()
        children = process.children()
    assert len(children) == 3
    assert [child for child in children if child.is_running()] == []


async def test_with_a_coordinator_a_killed_gateway_does_not_repeat_a_call(tmp_path):
    once = {"remember": 600, "duplicate_within": "global"}
    entry = {"command": sys.executable, "args": list(map(str, ROUGH[1:])), "toolrt": once}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"servers": {"rough": entry}}))
    gateway = command(*SERVE, str(config), "--coordinator", str(tmp_path / "calls.db"))
    results = []
    for _ in range(2):
        async with Client(gateway) as client:
            results.append(await client.call_tool("rough_say", {"result": "pid"}))
            [process] = [p for p in psutil.Process().children() if str(config) in p.cmdline()]
            process.kill()
    first, again = ((text(each), each.structured_content["pid"]) for each in results)
    assert first == again
