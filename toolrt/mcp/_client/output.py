"""Turns a server's result into what a body would have returned or raised."""

import base64
import json
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import mcp_types as types

from toolrt import Audio, File, Image, Media, ToolError


class MCPText(str):
    """A result's text, where the server sent structured content that says something else.

    Attributes:
        structured: That content.
    """

    structured: Any = None


def output_of(result: types.CallToolResult) -> Any:
    items = list(map(_item, result.content))
    texts = [item for item in items if isinstance(item, str)]
    text, structured = "\n".join(texts), result.structured_content
    if result.is_error:
        raise ToolError(text or ("" if structured is None else _as_json(structured)))
    if len(texts) < len(items):
        if structured is not None and not texts:
            items.insert(0, _as_json(structured))
        return items[0] if len(items) == 1 else items
    if structured is None:
        return text
    with suppress(ValueError, RecursionError):
        if not text or json.loads(text) == structured:
            return structured
    both = MCPText(text)
    both.structured = structured
    return both


def _item(block: types.ContentBlock) -> str | Media:
    try:
        match block:
            case types.TextContent():
                return block.text
            case types.ImageContent():
                return Image(base64.b64decode(block.data), block.mime_type)
            case types.AudioContent():
                return Audio(base64.b64decode(block.data), block.mime_type)
            case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
                return resource.text
            case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
                mime_type = blob.mime_type or "application/octet-stream"
                kind = {"image": Image, "audio": Audio}.get(mime_type.partition("/")[0], File)
                name = unquote(blob.uri.rpartition("/")[2]) or None
                return kind(base64.b64decode(blob.blob), mime_type, name)
    except ValueError:  # The tool has run, so the rest of its result still counts.
        return f"[The server sent {block.type} content that cannot be read.]"
    return block.model_dump_json(by_alias=True, exclude_none=True)  # A link to a resource.


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
