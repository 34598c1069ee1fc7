"""`from_config`, with files as people save them."""

import json
import re
import sys
import traceback

import httpx2
import pytest

from tests.mcp import shop
from tests.mcp.helpers import named, on_http
from tests.mcp.test_http import SECRET
from tests.mcp.test_toolset import names
from toolrt import Runtime, ToolFlag
from toolrt.mcp import Server, SharedToken, from_config

# A server whose one tool tells how it was started.
REPORTER = """
import json, os, sys
told = json.dumps({"args": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()})
results = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "reporter", "version": "1"}},
    "tools/list": {"tools": [{"name": "tell"},
                             {"name": "look", "annotations": {"readOnlyHint": True}}]},
    "tools/call": {"content": [{"type": "text", "text": told}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"], {})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture
def reporter(tmp_path):
    (tmp_path / "reporter.py").write_text(REPORTER)
    return {"command": sys.executable, "args": ["-S", str(tmp_path / "reporter.py")]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_of_vs_code(start, tmp_path, monkeypatch, reporter, encoding):
    monkeypatch.setenv("TOKEN", "t0ken")
    (tmp_path / ".env").write_text('# Keys\nexport FROM_FILE="a b"\nPORT=1\n')
    (tmp_path / ".vscode").mkdir()
    text = """// Our servers
    {"inputs": [], "servers": {
      /* "old": {}, */
      "my server": {
        "type": "stdio", "command": PYTHON, "envFile": "${workspaceFolder}/.env",
        "args": ["-S", "reporter.py", "http://blå/*", 8, "$HOME", "${UNSET:-x}",],
        "env": {"A": "${env:TOKEN}", "B": "<${TOKEN}>", "PORT": 80, "ON": true, "FROM_FILE2": null},
      },
      "off": {"command": "${input:never}", "disabled": true},
    }}""".replace("PYTHON", json.dumps(sys.executable))
    (file := tmp_path / ".vscode/mcp.json").write_text(text, encoding, newline="\r\n")
    rt = await start(*from_config(file))
    told = json.loads((await rt.call("my server_tell")).content)
    assert (told["args"], told["cwd"]) == (["http://blå/*", "8", "$HOME", "x"], str(tmp_path))
    expected = {"A": "t0ken", "B": "<t0ken>", "PORT": "80", "ON": "true", "FROM_FILE": "a b"}
    assert told["env"].items() >= expected.items()
    assert told["env"].keys().isdisjoint({"TOKEN", "FROM_FILE2"})

    monkeypatch.setenv("TOOLRT_MCP_CONFIGS", told["env"]["TOOLRT_MCP_CONFIGS"])
    with pytest.raises(ValueError, match="serves this same file"):
        from_config(file)


async def test_options_from_the_host_the_file_the_server_and_the_tool(start, reporter):
    careful = {"trust_annotations": True, "unless_read_only": {"needs_approval": True}}
    own = {"timeout": 3, "prefix": "", "configure": {"tell": {"flags": ["cancellable"]}}}
    config = {
        "toolrt": {"timeout": 2},
        "mcpServers": {
            "a": reporter | {"toolrt": careful, "timeout": 60000, "autoApprove": []},
            "b": reporter | {"toolrt": own, "disabledTools": ["look"]},
            "c": {"command": " ".join([reporter["command"], *reporter["args"]])},
        },
    }
    toolsets = from_config(config, timeout=1, remember=5, options_for=lambda t: {"title": t.name})
    rt = await start(*toolsets)
    assert [(t.title, t.timeout, t.needs_approval, t.flags) for t in rt.tools] == [
        ("a_tell", 2, True, 0),
        ("a_look", 2, False, 0),
        ("tell", 3, False, ToolFlag.CANCELLABLE),
        ("c_tell", 2, False, 0),
        ("c_look", 2, False, 0),
    ]
    assert {t.remember for t in rt.tools} == {5}


async def test_a_server_that_is_down_costs_only_itself(tmp_path, monkeypatch, reporter, caplog):
    monkeypatch.setenv("TOKEN", SECRET)
    async with (
        on_http(Server(shop.build(), auth=SharedToken(SECRET))) as url,
        httpx2.AsyncClient(verify=False) as client,
    ):
        servers = {
            "gone": {"command": str(tmp_path / "missing"), "env": {"KEY": SECRET}},
            "barred": {"url": url, "headers": {"Authorization": "Bearer not-${TOKEN}"}},
            "shop": {"serverUrl": url, "headers": {"Authorization": "Bearer ${TOKEN}", **named()}},
            "local": reporter,
        }
        async with Runtime(from_config({"mcpServers": servers}, http_client=client)) as rt:
            assert {name.partition("_")[0] for name in names(rt)} == {"shop", "local"}
    assert re.search(r"server='gone' reason=.*No such file", caplog.text)
    assert "server='barred' reason='HTTP 401" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"env": {"KEY": SECRET}}, 'it needs either "command" or "url"'),
        (SECRET, "Input should be an object"),
        ({"command": "x", "args": SECRET}, "args: Input should be a valid list"),
        ({"command": "x", "env": [SECRET]}, "env: Input should be an object"),
        ({"command": "x", "env": {"KEY": "${UNSET}"}}, "the environment variable UNSET is not set"),
        ({"command": "x", "args": ["${input:key}"]}, "only an editor can fill in ${input:key}"),
        ({"command": "x", "envFile": "none.env"}, "none.env does not exist"),
        ({"command": "x", "disabled": "true"}, "disabled: Input should be a valid boolean"),
        ({"url": SECRET}, "Give an http(s) URL"),
        ({"url": "ws://x", "type": "websocket"}, "type must be"),
        ({"url": "http://x", "headers": {"Key": f"é{SECRET}"}}, "The header Key must be"),
        ({"command": "x", "needs_approval": True}, "needs_approval belongs in an object under"),
        ({"command": "x", "toolrt": {"timeuot": 1}}, "there is no option 'timeuot'"),
        ({"command": "x", "toolrt": {"trust_annotations": "no"}}, "toolrt.trust_annotations: "),
        (
            {"command": "x", "toolrt": {"configure": {"it": {"on_duplicate": "no"}}}},
            "toolrt.configure.it: on_duplicate must be",
        ),
    ],
)
def test_a_wrong_entry_is_named_and_no_value_is_shown(entry, words):
    with pytest.raises(ValueError, match="server 'bad': ") as raised:
        from_config({"mcpServers": {"good": {"command": "x"}, "bad": entry}})
    assert words in str(raised.value)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'/* \xc3\xa5\n */ {"servers": {\n"a": {"command": "C:\\Users"}}}', "line 3 is not valid"),
        (b"", "line 1 is not valid JSON"),
        (b'{"servers": {"\xe5": {}}}', "it is not UTF-8"),
        (b'{"mcpservers": {}}', 'under "mcpServers" or "servers"'),
        (b"[]", 'under "mcpServers" or "servers"'),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, content, words):
    (file := tmp_path / "mcp.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"mcp\.json: ") as raised:
        from_config(file)
    assert words in str(raised.value)
