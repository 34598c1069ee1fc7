"""Tools and results in MCP's form, as plain data: the SDK validates whatever a handler returns."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mcp_types.version import is_version_at_least
from pydantic_core import from_json

from toolrt import Media, Tool, ToolResult, portable_name

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def name_of(tool: Tool[Any, Any, Any]) -> str:
    return tool.name if _NAME.fullmatch(tool.name) else portable_name(tool.name)


def declaration(tool: Tool[Any, Any, Any]) -> dict[str, Any]:
    schema = tool.json_schema
    for key, value in schema.get("properties", {}).items():
        if isinstance(value, bool):  # Before 2026, a property's schema has to be an object.
            schema["properties"][key] = {} if value else {"not": {}}
    return {
        "name": name_of(tool),
        "description": encodable(tool.description),
        "inputSchema": schema,
    }


def answer(result: ToolResult, version: str) -> dict[str, Any]:
    text = encodable(result.content)
    if result.is_error:
        return failure(text, result.status.value)
    blocks = [_block(part, version) for part in result.parts]
    if not (blocks and isinstance(result.output, Media)):  # Else the text is only a placeholder.
        blocks.insert(0, {"type": "text", "text": text})
    answer = {"resultType": "complete", "content": blocks, "isError": False}
    any_value = is_version_at_least(version, "2026-07-28")
    if not isinstance(result.output, str) and (any_value or text.startswith("{")):
        with suppress(ValueError):  # It is prose, has been cut off, or is nested too deeply.
            # Read at its depth in the message, as the SDK's client drops one that it cannot parse.
            [[answer["structuredContent"]]] = from_json(f"[[{text}]]")
    return answer


def failure(text: str, status: str) -> dict[str, Any]:
    return {
        "resultType": "complete",
        "content": [{"type": "text", "text": text}],
        "isError": True,
        "_meta": {"toolrt/status": status},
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
