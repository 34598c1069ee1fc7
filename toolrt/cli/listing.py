"""`toolrt list`."""

import argparse
import asyncio
import importlib
import json
import shutil
import sys
from typing import Any

from toolrt import Runtime, Tool, ToolFlag, _log
from toolrt.cli.target import load
from toolrt.cli.terminal import Failure, reserved_stdout, show, starting


def run(options: argparse.Namespace) -> int:
    if options.strict and options.format == "table":
        raise Failure("--strict needs a provider, such as --format openai_chat")
    with reserved_stdout():
        tools = asyncio.run(_offered(load(options.target)))
    out = sys.stdout
    if options.format == "table":
        show(_table(tools, shutil.get_terminal_size().columns if out.isatty() else None), out)
        return 0
    provider = importlib.import_module(f"toolrt.providers.{options.format}")
    try:
        declared = provider.declare(tools, strict=options.strict)
    except ValueError as error:
        raise Failure(str(error)) from error
    show(json.dumps(declared, indent=2), out)
    return 0


async def _offered(runtime: Runtime) -> list[Tool]:
    with starting():  # A toolset may have no tools until it is set up.
        await runtime.start()
    try:
        return runtime.tools
    finally:
        await runtime.aclose()


def _table(tools: list[Tool], width: int | None) -> str:
    rows = [["TOOL", "PARAMETERS", "RULES", "DESCRIPTION"]]
    for tool in tools:
        summary = " ".join(tool.description.strip().partition("\n\n")[0].split())
        cells = tool.name, _parameters(tool.json_schema), _rules(tool), summary
        rows.append([_log.printable(cell) or "-" for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if width is not None:  # Only the description gives way.
        width = max(width, sum(widths[:-1]) + 30)
        lines = [line if len(line) <= width else f"{line[: width - 3]}..." for line in lines]
    return "\n".join(lines)


def _parameters(schema: dict[str, Any]) -> str:
    required = schema.get("required", ())
    return ", ".join(key if key in required else f"{key}?" for key in schema.get("properties", ()))


def _rules(tool: Tool) -> str:
    rules = [str(flag.name).lower() for flag in ToolFlag if flag in tool.flags]
    if tool.on_duplicate != "allow":
        rules.append(tool.on_duplicate)
    if tool.needs_approval:
        rules.append("approval")
    if tool.sequential:
        rules.append("sequential")
    for option in ("timeout", "remember", "max_concurrency"):
        if value := getattr(tool, option):
            rules.append(f"{option}={value:.12g}")
    return ", ".join(rules)
