"""What the bridge reads from a pydantic-ai history, and writes to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toolrt import ToolResult, portable_name
from toolrt._extras import requires_extra
from toolrt.bridges._shared import text_of

with requires_extra("pydantic-ai"):
    from pydantic_ai.messages import (
        BinaryContent,
        DataCapabilityPart,
        ModelMessage,
        ToolCallPart,
        ToolResultSource,
        ToolReturnPart,
        UserContent,
    )


@dataclass(kw_only=True)
class UpdatePart(
    DataCapabilityPart[str | Sequence[UserContent]],
    namespace="toolrt",
    name="update",
    attributes=("tool", "call_id", "status"),
):
    """A result that came after its call's reply, or that a cancelled run missed."""

    tool: str
    call_id: str
    status: str


def update_part(result: ToolResult) -> UpdatePart:
    name, call_id = portable_name(result.name), result.call_id
    return UpdatePart(
        content=content_of(result),
        source=ToolResultSource(tool_name=name, tool_call_id=call_id),
        tool=name,
        call_id=call_id,
        status=result.status.value,
    )


def content_of(result: ToolResult) -> str | list[str | BinaryContent]:
    if not result.parts:
        return text_of(result)
    media = (BinaryContent(part.data, media_type=part.mime_type) for part in result.parts)
    return [text_of(result), *media]


class Messages(NamedTuple):
    """A `History` that names a response by its time, because not every one has an id."""

    messages: Sequence[ModelMessage]

    def call_ids(self) -> set[str]:
        turns = (message for message in self.messages if message.kind == "response")
        return {call.tool_call_id for turn in turns for call in turn.tool_calls}

    def last_response(self) -> object:
        return next((m.timestamp for m in reversed(self.messages) if m.kind == "response"), None)

    def holds(self, result: ToolResult, after: object) -> bool:
        answer, is_found = (result.call_id, content_of(result)), False
        for message in reversed(self.messages):
            if message.kind == "response" and message.timestamp == after:
                return is_found
            for part in message.parts:
                if isinstance(part, ToolReturnPart):
                    is_found |= (part.tool_call_id, part.content) == answer
                elif isinstance(part, UpdatePart):
                    is_found |= (part.call_id, part.content) == answer
        return is_found and after is None


def was_cut_off(call_id: str | None, messages: Sequence[ModelMessage]) -> bool:
    """Whether the model ran out of tokens in this call. What it had sent may still be valid."""
    for message in reversed(messages):
        if message.kind == "response":
            return message.finish_reason == "length" and any(
                isinstance(part, ToolCallPart) and part.tool_call_id == call_id
                for part in message.parts[-1:]
            )
    return False
