"""Puts what a server sends in the form that the SDK reads, so that no result is lost to it."""

import json
import re
from contextlib import suppress

MAX_MESSAGE_BYTES = 64 << 20
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def messages_in(text: str) -> list[str]:
    """Split a batch of 2025-03-26, and replace half an emoji, as JavaScript leaves when it cuts."""
    if text.startswith("[") or _SURROGATE.search(text):
        with suppress(ValueError, RecursionError):
            sent = json.loads(text)
            batch = sent if isinstance(sent, list) and sent else [sent]
            return [_whole(json.dumps(each, ensure_ascii=False)) for each in batch]
    return [text]


def _whole(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
