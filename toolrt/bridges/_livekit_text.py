"""Keeps a call's arguments as the model sent them, where LiveKit would repair them.

LiveKit turns `{"euros": 10`, cut off from 1000, into a whole object, and overwrites the text
before any tool is called. It has no setting or toolset hook for this, so its parser is wrapped.
The wrapper gives equal values and raises the same errors, so other tools see no change.
"""

from functools import cache, wraps
from typing import Any

from pydantic_core import from_json

from toolrt._extras import requires_extra

with requires_extra("livekit"):
    from livekit.agents.llm import utils


class _Repaired(dict[str, Any]):
    text: str


def as_sent(arguments: dict[str, Any]) -> str | dict[str, Any]:
    return arguments.text if isinstance(arguments, _Repaired) else arguments


@cache
def keep_repaired_text() -> None:
    """Wrap the parser, once for the process."""
    parse = utils.parse_function_arguments

    @wraps(parse)
    def parse_and_keep(json_arguments: str) -> dict[str, Any]:
        arguments = parse(json_arguments)
        try:
            from_json(json_arguments)
        except ValueError:
            arguments = _Repaired(arguments)
            arguments.text = json_arguments
        return arguments

    utils.parse_function_arguments = parse_and_keep
