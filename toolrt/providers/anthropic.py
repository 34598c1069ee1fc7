"""Anthropic's Messages API."""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from toolrt import Media, Session, Status, ToolCall, ToolResult
from toolrt.providers._read.blocks import BlockStream, Use, whole_calls
from toolrt.providers._read.fields import Shape, get, has
from toolrt.providers._schema.dialects import ANTHROPIC_STRICT, PLAIN
from toolrt.providers._schema.limits import AnthropicBudget
from toolrt.providers._schema.source import Inexpressible
from toolrt.providers._write.arrange import RenderOptions, arrange
from toolrt.providers._write.declare import Tools, refusal, specs
from toolrt.providers._write.piece import IMAGES, PDF, Piece, Style

__all__ = ["Stream", "answer", "declare", "parse", "render"]

_WHOLE = Shape("anthropic", "a message with content[] (events go to Stream)")
_EVENT = Shape("anthropic", "a stream event, such as content_block_stop")
_STYLE = Style(
    mime_types={*IMAGES, PDF, "text/plain"},
    flags_errors=True,
    refuses_blank=True,
    has_native_async=True,
)
_WAIT = "wait"


def declare(tools: Tools, *, strict: bool = False, native_async: bool = False) -> list[Any]:
    """Give the request's `tools`. `native_async` adds the API's `wait` tool: see `answer`."""
    declared = []
    budget = AnthropicBudget()
    for spec in specs(tools, ANTHROPIC_STRICT if strict else PLAIN):
        if native_async and spec.header["name"] == _WAIT:
            raise ValueError("With native_async the name 'wait' is the API's own; rename that tool")
        declared.append({**spec.header, "input_schema": spec.schema})
        if strict:
            declared[-1]["strict"] = True
            try:
                budget.spend(spec.schema)
            except Inexpressible as fault:
                raise refusal(spec.own_name, ANTHROPIC_STRICT, fault) from None
    return [*declared, {"type": "wait_20261101", "name": _WAIT}] if native_async else declared


def parse(response: object) -> list[ToolCall]:
    """Give the calls of a message, without those that the server runs itself."""
    blocks = _WHOLE.records(response, "content", required=True)
    if not all(get(block, "type") for block in blocks):
        raise _WHOLE.wrong(response, "a block has no 'type'")
    reason = get(response, "stop_reason") if has(response, "stop_reason") else "tool_use"
    return whole_calls([_use(_WHOLE, block) for block in blocks], reason, get(response, "id"))


class Stream(BlockStream):
    """Collects the calls of one streamed message, each as soon as its block is complete."""

    def feed(self, event: object) -> list[ToolCall]:
        """Take an event, and give the calls that are now known to be complete."""
        match _EVENT.text(event, "type"):
            case "content_block_delta":
                fragment = _EVENT.text(_EVENT.record(event, "delta"), "partial_json")
                self._extend(_EVENT.index(event, "index"), fragment)
            case "content_block_start":
                block = _EVENT.record(event, "content_block", required=True)
                return self._start(_EVENT.index(event, "index"), _use(_EVENT, block))
            case "content_block_stop":
                return self._stop(_EVENT.index(event, "index"))
            case "message_delta":
                reason = get(get(event, "delta"), "stop_reason")
                return self._finish(reason) if reason else []
            case "message_start":  # Calls made from code execution can arrive here, whole.
                message = _EVENT.record(event, "message")
                ready = []
                for index, block in enumerate(_EVENT.records(message, "content")):
                    ready += self._start(index, _use(_EVENT, block)) + self._stop(index)
                return ready + self._went_on()
            case kind if kind in ("", "message", "chunk") or "." in kind:
                raise _EVENT.wrong(event, "its 'type' is not one of this API's events")
        return []


def render(results: Iterable[ToolResult], **options: Unpack[RenderOptions]) -> list[Any]:
    """Give one user message, with the `tool_result` blocks ahead of any update."""
    batch = arrange(results, _STYLE, **options)
    content = [_tool_result(piece, batch.native) for piece in batch.outputs]
    content += [block for note in batch.notes for block in _blocks(note)]
    return [{"role": "user", "content": content}] if content else []


async def answer(
    session: Session[Any],
    calls: Iterable[ToolCall],
    *,
    max_wait_seconds: float = 60,
    waited: str = "The wait is over.",
) -> list[ToolResult]:
    """Like `call_all` and then `take_updates`, but it also answers the API's `wait` tool.

    A turn that only waits is held until an update comes, or for the model's `timeout_seconds`,
    up to `max_wait_seconds`. It is not held if nothing is in flight.
    """
    calls = list(calls)
    waits = [call for call in calls if call.name == _WAIT]
    results = await session.call_all([call for call in calls if call.name != _WAIT])
    results += session.take_updates()
    # Nothing is in hand while this waits, so a cancel loses nothing.
    if waits and not results and session.in_flight():
        with contextlib.suppress(TimeoutError):
            updates: Any = session.updates()
            patience = _patience(waits[0], max_wait_seconds)
            async with contextlib.aclosing(updates), asyncio.timeout(patience):
                results += await anext(updates, [])
    return results + [ToolResult(call.call_id or "", _WAIT, Status.OK, waited) for call in waits]


def _patience(call: ToolCall, limit: float) -> float:
    arguments: Any = call.arguments
    try:
        arguments = arguments if isinstance(arguments, Mapping) else json.loads(arguments)
        return min(limit, float(arguments["timeout_seconds"]))
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
        return limit


def _use(shape: Shape, block: object) -> Use | None:
    if get(block, "type") != "tool_use":
        return None
    return Use(shape.text(block, "id"), shape.text(block, "name"), get(block, "input"))


def _tool_result(piece: Piece, native: bool) -> dict[str, Any]:
    result = piece.result
    content = _blocks(piece) if piece.media else piece.text
    block: dict[str, Any] = {
        "type": "tool_result",
        "tool_use_id": result.call_id,
        "content": content,
    }
    if native and not result.final and result.name != _WAIT:  # Only a custom tool may stay open.
        block["status"] = "running"
    elif native:
        block["status"] = "failed" if result.is_error else "completed"
    elif result.is_error:
        block["is_error"] = True
    return block


def _blocks(piece: Piece) -> list[dict[str, Any]]:
    return [{"type": "text", "text": piece.text}, *map(_media, piece.media)]


def _media(part: Media) -> dict[str, Any]:
    if part.mime_type == "text/plain":
        source = {"type": "text", "data": part.data.decode(errors="replace")}
    else:
        source = {"type": "base64", "data": part.base64}
    kind = "image" if part.mime_type in IMAGES else "document"
    return {"type": kind, "source": source | {"media_type": part.mime_type}}
