"""Seven model APIs, one shape: `declare`, `parse`, `Stream` and `render`. No SDK is needed.

Each public module holds only what its API spells differently. They share `_schema`, which exports
a schema in a dialect, `_read`, which finds the calls, and `_write`, which words what is sent.
`StreamedTurn` drives any of them through one response.
"""

from toolrt.providers import (
    anthropic,
    bedrock,
    gemini,
    gemini_live,
    openai_chat,
    openai_realtime,
    openai_responses,
)
from toolrt.providers._errors import SchemaError, ShapeError
from toolrt.providers._read.ending import call_finished
from toolrt.providers._turn import StreamedTurn
from toolrt.providers._write.texts import Texts

__all__ = [
    "SchemaError",
    "ShapeError",
    "StreamedTurn",
    "Texts",
    "anthropic",
    "bedrock",
    "call_finished",
    "gemini",
    "gemini_live",
    "openai_chat",
    "openai_realtime",
    "openai_responses",
]
