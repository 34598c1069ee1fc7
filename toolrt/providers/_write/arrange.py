"""Decides which results answer a call, and which go as ordinary messages.

Every API wants one output for each call, straight after the model's turn. So outputs come first,
and whatever is not the first word on a call that the model made follows, marked as tool data.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from toolrt import Status, ToolCall, ToolResult, portable_name
from toolrt.providers._write.piece import Piece, Style, Writer
from toolrt.providers._write.texts import Texts

_TEXTS = Texts()


class RenderOptions(TypedDict, total=False):
    """What every `render` takes beside the results.

    Attributes:
        calls: The calls of the model's last turn that have no output yet. Each then gets exactly
            one, in order, even if its reply is missing; other results go as updates.
        native_async: Send updates in the API's own form, where it has one.
        media: False replaces every image, recording and file with a notice.
        texts: Replacements for the texts that `render` writes.
    """

    calls: Iterable[ToolCall] | None
    native_async: bool
    media: bool
    texts: Texts


@dataclass(slots=True)
class Arrangement:
    outputs: list[Piece]  # Each answers a call, under its id.
    notes: list[Piece]  # Each is an ordinary message, and follows the outputs.
    native: bool  # The API's own form for updates was asked for, and there is one.


def arrange(
    results: Iterable[ToolResult],
    style: Style,
    can_answer: Callable[[ToolResult], bool] = lambda result: True,
    /,
    *,
    calls: Iterable[ToolCall] | None = None,
    native_async: bool = False,
    media: bool = True,
    texts: Texts = _TEXTS,
) -> Arrangement:
    native = native_async and style.has_native_async
    batch = _checked(results)
    if native:  # Closing such a call would say that it failed, and shut out the truth that follows.
        batch = [replace(r, final=False) if r.status is Status.UNKNOWN else r for r in batch]
    batch = _without_superseded(batch, native)
    # By position, because two results may be equal. A nested call is none of the model's.
    direct = [at for at, result in enumerate(batch) if result.parent is None]
    chosen = [at for at in direct if batch[at].first]
    asked: dict[int, ToolCall] = {}
    if calls is not None:
        asked = _match(list(calls), batch, chosen, texts)
        chosen = list(asked)
    if native:
        chosen = list(dict.fromkeys(chosen + direct))

    writer = Writer(style, texts, media)
    outputs: dict[int, Piece] = {}
    answered: set[str] = set()
    for at in chosen:
        result = batch[at]
        if can_answer(result) and (style.counts_outputs or result.call_id not in answered):
            answered.add(result.call_id)
            outputs[at] = writer.output(result, asked.get(at))
    notes = []
    if style.media_follows:
        notes = [writer.attachment(piece) for piece in outputs.values() if piece.media]
    if len(outputs) < len(batch):
        notes += [writer.update(result) for at, result in enumerate(batch) if at not in outputs]
    return Arrangement(list(outputs.values()), notes, native)


def _checked(results: Iterable[ToolResult]) -> list[ToolResult]:
    if isinstance(results, ToolResult):
        return [results]
    batch = list(results)
    for result in batch:
        if not isinstance(result, ToolResult):
            raise TypeError(f"render takes ToolResults, not {type(result).__name__}")
    return batch


def _key(call: ToolCall | ToolResult) -> tuple[str | None, str]:
    return call.call_id, portable_name(call.name)


def _without_superseded(batch: list[ToolResult], native: bool) -> list[ToolResult]:
    """Let a call's later result take the place of one that only said "not yet"."""
    if len(batch) < 2:
        return batch
    kept: list[ToolResult] = []
    interim: dict[tuple[str | None, str], int] = {}
    for result in batch:
        if result.parent is not None:
            kept.append(result)
            continue
        at = interim.pop(_key(result), None) if interim else None
        if at is None or (result.first and kept[at].status is not Status.NEEDS_APPROVAL):
            at = len(kept)
            kept.append(result)
        else:
            kept[at] = replace(result, first=kept[at].first)
        if result.status is Status.NEEDS_APPROVAL or (native and not result.final):
            interim[_key(result)] = at
    return kept


def _match(
    calls: Sequence[ToolCall], batch: list[ToolResult], replies: list[int], texts: Texts
) -> dict[int, ToolCall]:
    """Give each call by the position of its reply, adding one to the batch where it is missing."""
    found: defaultdict[tuple[str | None, str], list[int]] = defaultdict(list)
    for at in replies:
        found[_key(batch[at])].append(at)
    # A reply has the tool's own name, which the call may have spelled loosely.
    loosely = {(call_id, name.lower()): (call_id, name) for call_id, name in found}
    keys = [
        key if key in found else loosely.get((key[0], portable_name(call.bare_name).lower()), key)
        for call, key in zip(calls, map(_key, calls), strict=True)
    ]
    # Where an id was used in an earlier turn too, the newest replies are this turn's.
    newest = {key: iter(found[key][-count:]) for key, count in Counter(keys).items()}
    chosen = {}
    for call, key in zip(calls, keys, strict=True):
        if not call.call_id:
            raise ValueError(f"The call of {call.name!r} has no id; pass the calls from parse")
        position = next(newest[key], len(batch))
        if position == len(batch):
            content = texts.pending.format(name=portable_name(call.name))
            batch.append(ToolResult(call.call_id, call.name, Status.RUNNING, content, final=False))
        chosen[position] = call
    return chosen
