"""The official conformance suite's scenarios for a server of tools."""

import asyncio
import json
from asyncio.subprocess import PIPE, STDOUT

import pytest

from tests.mcp import conformance
from tests.mcp.helpers import on_http, program

KINDS = "simple-text", "image", "audio", "embedded-resource", "mixed-content", "error"
IN_BOTH = [
    "tools-list",
    *(f"tools-call-{kind}" for kind in KINDS),
    "tools-call-with-progress",
    "json-schema-2020-12",
    "dns-rebinding-protection",
]
SCENARIOS = {
    "2025-11-25": [
        *IN_BOTH,
        "tools-call-with-logging",
        "tools-call-sampling",
        "tools-call-elicitation",
        "server-initialize",
        "server-session-lifecycle",
        "ping",
    ],
    "2026-07-28": [*IN_BOTH, "http-header-validation", "http-custom-header-server-validation"],
    "tasks": [
        *("tasks-lifecycle", "tasks-capability-negotiation", "tasks-wire-fields"),
        *("tasks-request-state-removal", "tasks-request-headers", "tasks-dispatch-and-envelope"),
        *("tasks-required-task-error", "tasks-mrtr-input", "tasks-mrtr-composition"),
    ],
}


@pytest.mark.filterwarnings("ignore::mcp.shared.exceptions.MCPDeprecationWarning")
@pytest.mark.parametrize("version", SCENARIOS)
async def test_scenarios(version, tmp_path):
    suite = program("conformance")
    async with on_http(conformance.build()) as url:
        # One run of everything is quicker than a process for each scenario that applies.
        which = ["pending"] if version == "tasks" else ["all", "--spec-version", version]
        options = "--url", url, "--suite", *which, "-o", tmp_path
        run = await asyncio.create_subprocess_exec(
            suite, "server", *options, stdout=PIPE, stderr=STDOUT, cwd=tmp_path
        )
        output, _ = await run.communicate()
    for scenario in SCENARIOS[version]:
        reports = list(tmp_path.glob(f"server-{scenario}-20*/checks.json"))
        assert reports, output.decode()[-2000:]
        checks = json.loads(reports[0].read_text(encoding="utf-8"))
        assert [check for check in checks if check["status"] in ("FAILURE", "WARNING")] == []
        assert any(check["status"] == "SUCCESS" for check in checks), scenario
