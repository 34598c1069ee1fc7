"""A call's arguments as the client wrote them.

The SDK's parser keeps the last of two equal keys, and rounds a long number to a float. Only from
the text can the runtime tell that a call would run with other values than were sent.
"""

import json
import re
from contextvars import ContextVar
from typing import Any

from pydantic_core import from_json

from toolrt.mcp._server.identity import Context

# On stdio, the line that is being handled. The SDK runs a handler in its reader's context.
line: ContextVar[bytes | bytearray] = ContextVar("toolrt MCP line", default=b"")
_KEY = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*+")\s*:\s*')
_skip = json.JSONDecoder(parse_int=len).raw_decode  # `int` refuses a very long number.


async def as_sent(ctx: Context, parsed: dict[str, Any] | None) -> str | dict[str, Any] | None:
    """Give the text, or `parsed` if there was none or if a middleware has changed them."""
    message = line.get() if ctx.request is None else await ctx.request.body()
    if not parsed or not message:
        return parsed
    text = _member(_member(message.decode(), "params"), "arguments")
    return text if text and from_json(text) == parsed else parsed


def _member(text: str, name: str) -> str:
    """Give the text of a value in a valid JSON object: the last, if its key is repeated."""
    found, end = "", 0
    while key := _KEY.match(text, end):
        _, end = _skip(text, key.end())
        if name == (json.loads(key[1]) if "\\" in key[1] else key[1][1:-1]):
            found = text[key.end() : end]
    return found
