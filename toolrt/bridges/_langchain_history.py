"""What the bridge needs to know from a LangChain history."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from toolrt import ToolResult
from toolrt._extras import requires_extra
from toolrt.bridges._shared import text_of
from toolrt.providers import call_finished, openai_chat

with requires_extra("langchain"):
    from langchain_core.messages import AIMessage, AnyMessage, ToolMessage, convert_to_messages

UNANSWERED = (
    "The run was interrupted before {name} answered, and it may have taken effect. Its result "
    "follows as tool data if it had started: do not call it again before then."
)
# Where each provider's integration puts the reason that a response ended.
_ENDING_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")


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
                    text = UNANSWERED.format(name=name)
                    backwards.append(ToolMessage(text, tool_call_id=call["id"], name=name))
            answered.clear()
        backwards.append(message)
    return backwards[::-1]


class Messages(NamedTuple):
    """A `History` that names a message by the id that LangGraph gives it."""

    messages: Sequence[AnyMessage]

    def call_ids(self) -> set[str | None]:
        turns = (message for message in self.messages if isinstance(message, AIMessage))
        return {call["id"] for turn in turns for call in turn.tool_calls}

    def last_response(self) -> AIMessage | None:
        return next((m for m in reversed(self.messages) if isinstance(m, AIMessage)), None)

    def end(self) -> str:
        return name_of(self.last_response())

    def holds(self, result: ToolResult) -> bool:
        [update] = convert_to_messages(openai_chat.render([result], calls=[]))
        is_found = False
        for message in reversed(self.messages):
            if isinstance(message, AIMessage):
                if name_of(message) == result.after:
                    return is_found
            elif isinstance(message, ToolMessage):
                is_answer = message.tool_call_id == result.call_id
                is_found |= is_answer and message.text.startswith(text_of(result))
            else:
                is_found |= update.text in message.text
        return is_found and not result.after


def name_of(response: AIMessage | None) -> str:
    return (response and response.id) or ""


def turn_of(call_id: str | None, state: object) -> AIMessage | None:
    """Find the message that made a call. A graph may keep its history under any key."""
    fields = state if isinstance(state, Mapping) else getattr(state, "__dict__", {"": state})
    for value in fields.values():
        turn = Messages(value).last_response() if isinstance(value, list) else None
        if turn is not None and any(call["id"] == call_id for call in turn.tool_calls):
            return turn
    return None


def is_finished(call_id: str | None, turn: AIMessage) -> bool:
    """LangChain closes up the JSON of a stream that was cut off, which turns 1000 into 10."""
    text = _text_of_call(call_id, turn)
    if text not in (None, "", "{}") and not call_finished(None, text):
        return False
    metadata = {**turn.additional_kwargs, **turn.response_metadata}
    reasons = [metadata[key] for key in _ENDING_KEYS if key in metadata]
    # A provider's stream that breaks leaves no such key. Other messages were never a stream.
    if not any(reasons) and (reasons or "model_provider" not in metadata):
        return True
    reason = next((str(reason) for reason in reasons if reason), None)
    return call_finished(reason, text, followed=turn.tool_calls[-1]["id"] != call_id)


def _text_of_call(call_id: str | None, turn: AIMessage) -> str | None:
    """Give the arguments as the model wrote them, if the message still has that."""
    chunks = getattr(turn, "tool_call_chunks", ())
    return next((chunk["args"] for chunk in chunks if chunk["id"] == call_id), None)
