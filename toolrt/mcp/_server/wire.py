"""Tools and results in MCP's form, as plain data: the SDK validates whatever a handler returns."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mcp_types.version import LATEST_MODERN_VERSION, is_version_at_least
from pydantic_core import from_json

from toolrt import Media, Tool, ToolResult, portable_name
from toolrt.mcp._relay import DECLARED, STATUS

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def name_of(tool: Tool[Any, Any, Any]) -> str:
    return tool.name if _NAME.fullmatch(tool.name) else portable_name(tool.name)


def declare(tools: Iterable[Tool[Any, Any, Any]]) -> list[dict[str, Any]]:
    """Give the tools as a `Server` lists them, in the latest revision."""
    return [declaration(tool) for tool in tools]


def declaration(tool: Tool[Any, Any, Any], version: str = LATEST_MODERN_VERSION) -> dict[str, Any]:
    """`metadata["mcp"]` gives further fields. For another server's tool, it has that server's."""
    given = tool.metadata.get(DECLARED, {})
    declared = {
        **given,
        "name": name_of(tool),
        "description": encodable(tool.description),
        "inputSchema": _without_booleans(tool.json_schema),
    }
    if tool.title:
        declared["title"] = tool.title
    # 2025-03-26 has a title only among the annotations.
    hints = declared.pop("annotations", {"title": tool.title} if tool.title else {})
    own = {"readOnlyHint": tool.read_only, "idempotentHint": tool.idempotent}
    if hints := {**hints, **{hint: True for hint, holds in own.items() if holds}}:
        declared["annotations"] = hints
    if given and (output := tool.output_schema) is not None:
        if is_version_at_least(version, "2026-07-28"):
            declared["outputSchema"] = output
        elif output.get("type") == "object":
            declared["outputSchema"] = _without_booleans(output)
    return declared


def _without_booleans(schema: dict[str, Any]) -> dict[str, Any]:
    """Before 2026, a property's schema has to be an object."""
    if "properties" not in schema:
        return schema
    properties: dict[str, Any] = {
        key: ({} if value else {"not": {}}) if isinstance(value, bool) else value
        for key, value in schema["properties"].items()
    }
    return schema | {"properties": properties}


def answer(result: ToolResult, version: str) -> dict[str, Any]:
    text = encodable(result.content)
    if result.is_error:
        return failure(text, result.status.value)
    blocks = [_block(part, version) for part in result.parts]
    if not (blocks and isinstance(result.output, Media)):  # Else the text is only a placeholder.
        blocks.insert(0, {"type": "text", "text": text})
    answer = {"resultType": "complete", "content": blocks, "isError": False}
    any_value = is_version_at_least(version, "2026-07-28")
    if isinstance(source := result.source, dict) and "content" in source:
        # Another server's result goes on as it came.
        if is_version_at_least(version, "2025-06-18") and _is_whole(result.content, source):
            answer["content"] = source["content"]
        structured = source.get("structuredContent")
        if isinstance(structured, dict) or (any_value and structured is not None):
            answer["structuredContent"] = structured
    elif not isinstance(result.output, str) and (any_value or text.startswith("{")):
        with suppress(ValueError):  # It is prose, has been cut off, or is nested too deeply.
            # Read at its depth in the message, as the SDK's client drops one that it cannot parse.
            [[answer["structuredContent"]]] = from_json(f"[[{text}]]")
    return answer


def _is_whole(content: str, source: dict[str, Any]) -> bool:
    """Whether the content has all of the source's text, and so was not cut to a limit."""
    if all(block.get("resource", block).get("text", "") in content for block in source["content"]):
        return True
    try:
        return bool(from_json(content) == source.get("structuredContent"))  # Only spaced anew.
    except ValueError:
        return False


def failure(text: str, status: str) -> dict[str, Any]:
    return {
        "resultType": "complete",
        "content": [{"type": "text", "text": text}],
        "isError": True,
        "_meta": {STATUS: status},
    }


def encodable(text: str) -> str:
    """Escape lone surrogates, as in a file name that is not UTF-8. They would lose the message."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _block(part: Media, version: str) -> dict[str, Any]:
    if part.kind == "image" or (
        part.kind == "audio" and is_version_at_least(version, "2025-03-26")
    ):
        return {"type": part.kind, "data": part.base64, "mimeType": part.mime_type}
    name = quote(encodable(part.name or part.kind), safe="")
    resource = {"uri": f"attachment:///{name}", "mimeType": part.mime_type}
    if part.mime_type.startswith("text/"):
        with suppress(UnicodeDecodeError):
            return {"type": "resource", "resource": resource | {"text": part.data.decode()}}
    return {"type": "resource", "resource": resource | {"blob": part.base64}}
