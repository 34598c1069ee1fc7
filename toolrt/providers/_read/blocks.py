"""Reads the APIs whose messages are lists of content blocks: Anthropic's and Bedrock's."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toolrt import ToolCall
from toolrt.providers._ids import Ids
from toolrt.providers._read.draft import Draft, as_arguments, as_text

# Stop reasons that cut the last block short, and those that withdraw the whole message.
_CUT_OFF = ("max_tokens", "model_context_window_exceeded", "stop_sequence", None)
_WITHDRAWN = (
    "refusal",
    "schema_enforcement_failed",
    "guardrail_intervened",
    "content_filtered",
    "malformed_model_output",
    "malformed_tool_use",
)


class Use(NamedTuple):
    """A block that asks the client to run a tool."""

    call_id: str
    name: str
    arguments: object


def whole_calls(blocks: Sequence[Use | None], reason: str | None, seed: object) -> list[ToolCall]:
    """Give the calls among a message's blocks. `reason` is None if it has not stopped.

    Only the reason reveals a cut-off call: its arguments arrive closed up, as a valid object.
    """
    ids = Ids(seed)
    return [
        ToolCall(
            use.name,
            as_arguments(use.arguments),
            ids.take(use.call_id),
            incomplete=reason in _WITHDRAWN or (reason in _CUT_OFF and position == len(blocks)),
        )
        for position, use in enumerate(blocks, 1)
        if use
    ]


@dataclass(slots=True)
class _Block(Draft):
    given: str = ""  # The arguments in the opening event, which count if no fragment follows.
    complete: bool = False


class BlockStream:
    """A cut-off block is stopped like any other, so a stop proves nothing by itself.

    A stopped block is complete if its text is a closed object, another block follows it, or the
    message ends well.
    """

    def __init__(self) -> None:
        self._ids = Ids()
        self._open: dict[int, _Block] = {}
        self._unsent: deque[_Block] = deque()
        self._doubtful: list[_Block] = []

    def close(self) -> list[ToolCall]:
        """Give the calls that are left. Those that were cut off are marked `incomplete`."""
        rest = [block.call(incomplete=not block.complete) for block in self._unsent]
        self._open.clear()
        self._unsent.clear()
        self._doubtful.clear()
        return rest

    def _start(self, index: int, use: Use | None) -> list[ToolCall]:
        ready = self._went_on()
        self._open.pop(index, None)
        if use:
            block = _Block(self._ids.take(use.call_id), use.name)
            block.given = as_text(use.arguments or None)
            self._open[index] = block
            self._unsent.append(block)
        return ready

    def _extend(self, index: int, fragment: str) -> None:
        if fragment and (block := self._open.get(index)):
            block.fragments.append(fragment)

    def _stop(self, index: int) -> list[ToolCall]:
        if block := self._open.pop(index, None):
            block.fragments = block.fragments or [block.given]
            block.complete = block.is_closed()
            if not block.complete:
                self._doubtful.append(block)
        return self._release()

    def _finish(self, reason: str | None) -> list[ToolCall]:
        if reason in _CUT_OFF or reason in _WITHDRAWN:
            self._doubtful.clear()
            return []
        ready = [call for index in list(self._open) for call in self._stop(index)]
        return ready + self._went_on()

    def _went_on(self) -> list[ToolCall]:
        while self._doubtful:
            self._doubtful.pop().complete = True
        return self._release()

    def _release(self) -> list[ToolCall]:
        ready = []
        while self._unsent and self._unsent[0].complete:
            ready.append(self._unsent.popleft().call())
        return ready
