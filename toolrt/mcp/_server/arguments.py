"""A call's arguments as the client wrote them.

The SDK's parser keeps the last of two equal keys, and rounds a long number to a float. Only from
the text can the runtime tell that a call would run with other values than were sent.
"""

import json
import re
from contextvars import ContextVar
from typing import Any

# On stdio, the line that is being handled. The SDK runs a handler in its reader's context.
line: ContextVar[bytes | bytearray] = ContextVar("toolrt MCP line", default=b"")
_KEY = re.compile(r'"arguments"\s*:\s*(?=\{)')
_read = json.JSONDecoder().raw_decode


def as_sent(
    message: bytes | bytearray, parsed: dict[str, Any] | None
) -> str | dict[str, Any] | None:
    """Give the text, or `parsed` if there was none or if a middleware has changed them."""
    text, end = message.decode(), 0
    while key := _KEY.search(text, end):  # `_meta` may have such a key too.
        try:
            value, end = _read(text, key.end())
        except ValueError:
            break
        if value == parsed:
            return text[key.end() : end]
    return parsed
