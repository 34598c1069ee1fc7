"""Reads Chat Completions, from OpenAI and from the servers that nearly copy it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolrt import ToolCall
from toolrt.providers._ids import Ids
from toolrt.providers._read.draft import Draft, as_arguments, as_text
from toolrt.providers._read.fields import Shape, get, has

_WHOLE = Shape("openai_chat", "a chat completion with choices[].message (chunks go to Stream)")
_CHUNK = Shape("openai_chat", "a completion chunk with choices[].delta (whole ones go to parse)")

_CUT_OFF = ("length", "model_length", "content_filter", "error", "abort")
# DeepSeek refuses a history that has lost its reasoning.
_PROSE = ("content", "refusal", "reasoning_content")
# Fields of a response that a request does not take.
_OUTPUT_ONLY = ("annotations", "parsed", "tool_calls")


def parse(response: object, *, choice: int = 0) -> list[ToolCall]:
    """Give the calls of one choice. An empty, missing or repeated id is replaced."""
    chosen, entries = _choose(response, choice)
    functions = [_function(_WHOLE, entry) for entry in entries]
    ids = Ids((get(response, "id"), get(response, "created"), functions), unique=True)
    cut_off = get(chosen, "finish_reason") in _CUT_OFF
    calls = []
    for at, (name, arguments) in enumerate(functions):
        call_id = ids.take(_WHOLE.text(entries[at], "id"))
        is_last = at == len(entries) - 1
        calls.append(ToolCall(name, as_arguments(arguments), call_id, cut_off and is_last))
    return calls


def message(response: object, *, choice: int = 0) -> dict[str, Any]:
    """Give the assistant message for the history, under the same ids as `parse` gives."""
    chosen, entries = _choose(response, choice)
    fields = _plain(get(chosen, "message"))
    tool_calls = [
        _entry(call, get(entry, "extra_content"))
        if get(entry, "function")
        else _plain(entry) | {"id": call.call_id}
        for call, entry in zip(parse(response, choice=choice), entries, strict=True)
    ]
    return _message({key: fields[key] for key in fields if key not in _OUTPUT_ONLY}, tool_calls)


@dataclass(slots=True)
class _Slot(Draft):
    given_id: str = ""  # As the server sent it. `call_id` differs if that was empty or taken.
    signature: Any = None  # Gemini's thought signature, which the history must keep.
    announced: bool = False  # The name came again, so a twin may be about to start.
    sent: ToolCall | None = None


class Stream:
    """Collects the calls of one streamed completion.

    No chunk ends a call, so one is complete when the next starts after its closing brace, or when
    the choice finishes. The brace alone is not enough: `{}{"a": 1}` must not run as `{}`.
    """

    def __init__(self, *, choice: int = 0) -> None:
        self._choice = choice
        self._ids = Ids(unique=True)
        self._slots: list[_Slot] = []
        self._sent = 0  # Calls leave in order, so those handed over are a prefix of the slots.
        self._latest: dict[int | tuple[int, str], _Slot] = {}  # By index, and by index and id.
        self._prose: dict[str, list[str]] = {}
        self._reason: object = None

    def feed(self, event: object) -> list[ToolCall]:
        """Take a chunk, and give the calls that are now known to be complete."""
        if get(event, "choices") is None and (get(event, "usage") or get(event, "error")):
            return []
        ready: list[ToolCall] = []
        for choice in _CHUNK.records(event, "choices", required=True):
            if _CHUNK.index(choice, "index") != self._choice:
                continue
            delta = _CHUNK.record(choice, "delta")
            if delta is None and has(choice, "message"):
                raise _CHUNK.wrong(event, "its choice has no 'delta'")
            for key in _PROSE:
                if isinstance(text := get(delta, key), str):
                    self._prose.setdefault(key, []).append(text)
            entries = _entries(_CHUNK, delta)
            for entry in entries:
                ready += self._add(entry)
            if reason := get(choice, "finish_reason"):
                ready += self._finish(reason, alone=not entries)
        return ready

    def close(self) -> list[ToolCall]:
        """Give the calls that are left. Those that were cut off are marked `incomplete`."""
        return [self._send(self._was_cut_off(slot)) for slot in self._slots[self._sent :]]

    def message(self) -> dict[str, Any]:
        """Give the assistant message for the history, with the calls handed over so far."""
        return _message(
            {key: text for key, parts in self._prose.items() if (text := "".join(parts))},
            [_entry(slot.sent, slot.signature) for slot in self._slots if slot.sent],
        )

    def _add(self, entry: object) -> list[ToolCall]:
        index, given_id = _CHUNK.index(entry, "index"), _CHUNK.text(entry, "id")
        name, arguments = _function(_CHUNK, entry)
        fragment = as_text(arguments)
        slot = self._latest.get((index, given_id)) or self._latest.get(index)
        ready = []
        # Most entries hold only a fragment, for a call that is under way.
        if slot is None or name or given_id or slot.announced:
            if slot and name and not (given_id or get(entry, "type") or slot.fragments):
                name = slot.name = slot.name + name if name != slot.name else name  # In pieces.
            elif slot and given_id and not (slot.given_id or slot.fragments or slot.sent):
                if name in ("", slot.name):  # The id came after the name.
                    slot.given_id, slot.call_id = given_id, self._ids.take(given_id)
            elif slot and _repeats(slot, given_id, name, fragment):
                return []
            if slot is None or _starts_anew(slot, given_id, name, fragment):
                if self._sent == len(self._slots) - 1 and self._slots[-1].is_closed():
                    ready.append(self._send())
                slot = self._open(index, given_id, name or (slot.name if slot else ""))
            slot.name = slot.name or name
            slot.announced = bool(name and slot.fragments and not fragment)
        slot.signature = get(entry, "extra_content") or slot.signature
        if fragment:
            slot.fragments.append(fragment)
        return ready

    def _open(self, index: int, given_id: str, name: str) -> _Slot:
        slot = self._latest[index] = _Slot(self._ids.take(given_id), name, given_id=given_id)
        if given_id:
            self._latest[index, given_id] = slot
        self._slots.append(slot)
        return slot

    def _finish(self, reason: object, *, alone: bool) -> list[ToolCall]:
        self._reason = reason
        ready = []
        while reason not in _CUT_OFF and self._sent < len(self._slots):
            # Some servers put a reason on every chunk, so one beside a fragment proves little.
            slot = self._slots[self._sent]
            if not (alone or slot.is_closed()):
                break
            ready.append(self._send())
        return ready

    def _was_cut_off(self, slot: _Slot) -> bool:
        if self._reason in _CUT_OFF:
            return slot is self._slots[-1] or not slot.is_closed()
        return not self._reason and not slot.is_closed()  # Some servers never send a reason.

    def _send(self, incomplete: bool = False) -> ToolCall:
        slot = self._slots[self._sent]
        self._sent += 1
        slot.sent = slot.call(incomplete=incomplete)
        return slot.sent


def _repeats(slot: _Slot, given_id: str, name: str, fragment: str) -> bool:
    """Whether an entry sends a finished call again, which must not run twice."""
    same = bool(given_id) and (given_id, name) == (slot.given_id, slot.name)
    return same and fragment.startswith("{") and slot.is_closed() and fragment == slot.text


def _starts_anew(slot: _Slot, given_id: str, name: str, fragment: str) -> bool:
    """Whether an entry at a known index is another call: some servers put every call at 0."""
    if name and slot.name and given_id and given_id != slot.given_id:
        return True
    if name and slot.name and name != slot.name:
        return True
    again = bool(name) or slot.announced
    return again and fragment.lstrip().startswith("{") and slot.is_closed()


def _choose(response: object, choice: int) -> tuple[Any, Sequence[Any]]:
    """Give a choice, and the entries of its `tool_calls`."""
    choices = _WHOLE.records(response, "choices", required=True)
    if not 0 <= choice < len(choices):
        raise _WHOLE.wrong(response, f"it has no choice {choice}")
    chosen = choices[choice]
    return chosen, _entries(_WHOLE, _WHOLE.record(chosen, "message", required=True))


def _entries(shape: Shape, message: object) -> Sequence[Any]:
    entries = shape.records(message, "tool_calls")
    if not entries and get(get(message, "function_call"), "name"):
        raise shape.wrong(message, "it answers 'functions', so send 'tools' in the request")
    return entries


def _function(shape: Shape, entry: object) -> tuple[str, object]:
    function = shape.record(entry, "function")
    if function is None and (custom := shape.record(entry, "custom")):
        return shape.text(custom, "name"), get(custom, "input")
    if function is None and shape is _WHOLE:
        raise shape.wrong(entry, "this call has no 'function'")
    return shape.text(function, "name"), get(function, "arguments")


def _entry(call: ToolCall, signature: object) -> dict[str, Any]:
    # Servers that decode the history's arguments refuse a blank or cut-off text.
    text = as_text(call.arguments)
    function = {
        "name": call.name,
        "arguments": "{}" if call.incomplete or not text.strip() else text,
    }
    entry = {"id": call.call_id, "type": "function", "function": function}
    return entry | {"extra_content": signature} if signature else entry


def _message(fields: dict[str, Any], tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
    if tool_calls:
        return {"role": "assistant", "content": None, **fields, "tool_calls": tool_calls}
    return {"role": "assistant", "content": "", **fields}


def _plain(record: Any) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        record = record.model_dump(mode="json", exclude_none=True, warnings=False)
    return {key: value for key, value in record.items() if value is not None}
