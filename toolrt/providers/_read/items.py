"""Reads the APIs whose responses are lists of output items: OpenAI's Responses and Realtime."""

from collections import defaultdict, deque
from dataclasses import dataclass, replace

from toolrt import ToolCall
from toolrt.providers._ids import Ids
from toolrt.providers._read.draft import as_arguments
from toolrt.providers._read.fields import Shape, get

_CLOSING = ("response.completed", "response.incomplete", "response.failed", "response.done")
_ENDED = ("completed", "incomplete", "failed", "cancelled")


def whole_calls(shape: Shape, response: object) -> list[ToolCall]:
    """Give the calls of a response that has ended."""
    ids = Ids(get(response, "id"))
    return [_named(call, ids) for call in _calls(shape, response)]


def _calls(shape: Shape, response: object) -> list[ToolCall]:
    status = shape.text(response, "status") or "completed"
    if status in ("queued", "in_progress"):
        raise shape.wrong(response, f"it is still {status}")
    # An error body may have a status too, so only the API's own excuses a missing output.
    items = shape.records(response, "output", required=get(response, "status") not in _ENDED)
    calls = []
    for item in items:
        if get(item, "type") == "function_call":
            ended_well = (get(item, "status") or status) == "completed"
            calls.append(_call(shape, item, not ended_well or status in ("cancelled", "failed")))
    return calls


def _call(shape: Shape, item: object, incomplete: bool) -> ToolCall:
    arguments = as_arguments(get(item, "arguments"))
    return ToolCall(shape.text(item, "name"), arguments, shape.text(item, "call_id"), incomplete)


def _named(call: ToolCall, ids: Ids) -> ToolCall:
    call_id = ids.take(call.call_id)
    return call if call_id == call.call_id else replace(call, call_id=call_id)


@dataclass(slots=True)
class _Item:
    call: ToolCall  # With the provider's id, which may be empty.
    sent: bool = False


class ItemStream:
    """One call shows up in three closing events, and is handed over once.

    `function_call_arguments.done` also fires for a call that was interrupted, so only the item's
    own status counts, and the fragments are never needed.
    """

    _shape: Shape

    def __init__(self) -> None:
        self._ids = Ids()
        # By response id (empty in the Responses API), then by output index and call id.
        self._responses: dict[str, dict[tuple[int, str], _Item]] = {}
        self._ended: set[str] = set()  # Kept until the next response, in case an event repeats.
        self._cut_off: list[ToolCall] = []

    def feed(self, event: object) -> list[ToolCall]:
        """Take a server event, and give the calls that are now known to be complete."""
        kind = self._shape.text(event, "type")
        if kind in ("response.created", "response.output_item.added"):
            while self._ended:
                del self._responses[self._ended.pop()]
        if kind in ("response.output_item.added", "response.output_item.done"):
            return self._see(event, done=kind.endswith("done"))
        if kind in _CLOSING:
            return self._end(self._shape.record(event, "response", required=True))
        if "." not in kind and kind not in ("error", "keepalive", "ping"):
            raise self._shape.wrong(event, "its 'type' is not one of this API's")
        return []

    def close(self) -> list[ToolCall]:
        """Give the calls that are left. They were cut off, and are marked `incomplete`."""
        for items in self._responses.values():
            self._give_up(items)
        return self.take_cut_off()

    def take_cut_off(self) -> list[ToolCall]:
        """Like `close`, but only for responses that have ended, so the stream can carry on."""
        rest, self._cut_off = self._cut_off, []
        return rest

    def _see(self, event: object, *, done: bool) -> list[ToolCall]:
        record = self._shape.record(event, "item", required=True)
        if get(record, "type") != "function_call":
            return []
        # An item without a status waits for the response's.
        call = _call(self._shape, record, not (done and get(record, "status") == "completed"))
        items = self._responses.setdefault(self._shape.text(event, "response_id"), {})
        index, call_id = self._shape.index(event, "output_index"), call.call_id or ""
        if call_id and (index, "") in items and not items[index, ""].sent:
            del items[index, ""]  # It was announced before it had an id.
        return self._send(items.setdefault((index, call_id), _Item(call)), call)

    def _end(self, response: object) -> list[ToolCall]:
        key = self._shape.text(response, "id")
        if key not in self._responses and "" in self._responses:
            key = ""
        items = self._responses.setdefault(key, {})
        # Servers renumber and rename items in the closing event; only the call ids hold still.
        known: defaultdict[str | None, deque[_Item]] = defaultdict(deque)
        for item in items.values():
            known[item.call.call_id].append(item)
        ready = []
        for call in _calls(self._shape, response):
            if twins := known[call.call_id] or known[""]:
                item = twins.popleft()
            else:
                item = items[-1 - len(items), call.call_id or ""] = _Item(call)
            ready += self._send(item, call)
        self._give_up(items)
        self._ended.add(key)
        return ready

    def _send(self, item: _Item, call: ToolCall) -> list[ToolCall]:
        if item.sent:
            return []
        item.call, item.sent = call, not call.incomplete
        return [_named(call, self._ids)] if item.sent else []

    def _give_up(self, items: dict[tuple[int, str], _Item]) -> None:
        for item in items.values():
            if not item.sent:
                item.sent = True
                self._cut_off.append(_named(item.call, self._ids))
