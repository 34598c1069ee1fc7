"""What the bridge needs to know from a LangChain history."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from toolrt import ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._shared import text_of
from toolrt.providers import openai_chat

with requires_extra("langchain"):
    from langchain_core.messages import AIMessage, AnyMessage, ToolMessage, convert_to_messages

_UNANSWERED = (
    "The run was interrupted before {name} answered, and it may have taken effect. Its result "
    "follows as tool data if it had started: do not call it again before then."
)
# How each provider's integration says that the model ran out of tokens.
_STOP_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_CUT_OFF = ("length", "max_tokens", "incomplete")


def call_ids(messages: Sequence[object]) -> set[str | None]:
    turns = (message for message in messages if isinstance(message, AIMessage))
    return {call["id"] for turn in turns for call in turn.tool_calls}


def with_answers(messages: Sequence[AnyMessage], names: Container[str]) -> list[AnyMessage]:
    """Answer the calls that a cancelled run left open, which a provider would refuse."""
    backwards: list[AnyMessage] = []
    answered: set[str] = set()  # Since the last turn only, because providers reuse ids.
    for message in reversed(messages):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
        elif isinstance(message, AIMessage) and message.tool_calls:
            for call in reversed(message.tool_calls):
                if call["id"] not in answered and (name := call["name"]) in names:
                    text = _UNANSWERED.format(name=name)
                    backwards.append(ToolMessage(text, tool_call_id=call["id"], name=name))
            answered.clear()
        backwards.append(message)
    return backwards[::-1]


class Messages(NamedTuple):
    """A `History` that names a message by the id that LangGraph gives it."""

    messages: Sequence[AnyMessage]

    def call_ids(self) -> set[str | None]:
        return call_ids(self.messages)

    def last_response(self) -> object:
        return next((m.id for m in reversed(self.messages) if isinstance(m, AIMessage)), None)

    def holds(self, result: ToolResult, after: object) -> bool:
        [update] = convert_to_messages(openai_chat.render([result], calls=[]))
        is_found = False
        for message in reversed(self.messages):
            if isinstance(message, AIMessage):
                if message.id == after:
                    return is_found
            elif isinstance(message, ToolMessage):
                is_found |= (message.tool_call_id, message.text) == (
                    result.call_id,
                    text_of(result),
                )
            else:
                is_found |= update.text in message.text
        return is_found and after is None


def turn_of(call_id: str | None, state: object) -> AIMessage | None:
    """Find the message that made a call. A graph may keep its history under any key."""
    fields = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    for value in fields.values():
        if isinstance(value, list):
            turn = next((item for item in reversed(value) if isinstance(item, AIMessage)), None)
            if turn is not None and any(call["id"] == call_id for call in turn.tool_calls):
                return turn
    return None


def was_cut_off(call_id: str | None, turn: AIMessage) -> bool:
    """Whether this is the last call of a turn that ran out of tokens."""
    reasons = (str(turn.response_metadata.get(key)).lower() for key in _STOP_KEYS)
    return turn.tool_calls[-1]["id"] == call_id and any(reason in _CUT_OFF for reason in reasons)
