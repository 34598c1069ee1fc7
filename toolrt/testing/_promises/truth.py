"""A result says what the body really did."""

from asyncio import CancelledError
from collections.abc import Iterator

from toolrt import Messages, Status
from toolrt.testing._promises.facts import (
    SLACK,
    STOPPED,
    Facts,
    Fault,
    abandoned,
    in_reach,
    same_key,
)
from toolrt.testing._records import NEVER, CallRecord
from toolrt.testing._scenario import AnyTool

_NEVER_STARTED = str(Messages.cancelled_waiting), str(Messages.replaced_waiting)


def check(facts: Facts) -> Iterator[Fault]:
    for call in facts.log.calls:
        if (lie := _lie(facts, call)) is not None:
            yield 2, f"{call} is {call.finals[0].status}, but {lie}."
        if call.tool is not None and (call.tool.remember or call.finals[0].reused_from):
            yield from _memory(facts, call, call.tool)


def _lie(facts: Facts, call: CallRecord) -> str | None:
    final = call.finals[0]
    if not call.spans:
        ran = final.status is Status.OK and final.reused_from is None
        return "it never ran" if ran or final.status is Status.RUNNING else None
    span = call.spans[0]
    if final.status in STOPPED and final.content in (
        t.format(name=call.name) for t in _NEVER_STARTED
    ):
        return "it says that it never started, and it did"
    worked = bool(call.runs) and call.runs[-1].returned and call.runs[-1].ended < call.finished
    if worked and final.status is Status.OK and facts.forced_at(call) <= call.finished.time + SLACK:
        return None  # A close cut its middleware short.
    if abandoned(call):
        return None if final.status is Status.CANCELLED else "its body had not ended"
    if span.exception is None:
        if final.status is not Status.OK or final.reused_from is not None:
            return "its body returned"
        return None if final.output is span.output else "its body returned something else"
    if not (span.cancel_requested and _only_cancels(span.exception)):
        # A thread cannot know of a stop that is asked for as it ends.
        late = final.status in STOPPED and _only_cancels(span.exception) and not span.interrupted
        reported = final.exception
        if isinstance(span.exception, StopIteration):  # Python wraps one that leaves a coroutine.
            reported = reported and reported.__cause__
        told = final.status is Status.ERROR and reported is span.exception
        return None if told or late else f"its body raised {span.exception!r}"
    if final.status not in STOPPED:
        return "its body was stopped"
    # A retry that a cancel prevents is another matter, and is not interrupted.
    return "its body had returned" if worked and span.interrupted else None


def _only_cancels(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_cancels, error.exceptions))
    return isinstance(error, CancelledError)


def _memory(facts: Facts, call: CallRecord, tool: AnyTool) -> Iterator[Fault]:
    final = call.finals[0]
    key = "args" if tool.duplicate_key == "name" else tool.duplicate_key
    sources = {
        other: same_key(call, other, key)
        for other in facts.admitted
        if other.tool is tool
        and other.spans
        and (other.spans[0].returned or any(run.returned for run in other.runs))
        and other.ended < call.finished
        and other.opening.conversation[0] == call.opening.conversation[0]
        and in_reach(call, other, tool)
    }
    if final.reused_from is not None and not any(
        same is not False
        and other.id == final.reused_from
        and any(final.output is each.output for each in (other.spans[0], other.finals[0]))
        and call.finished.time <= other.ended.time + tool.remember + SLACK
        for other, same in sources.items()
    ):
        yield 6, f"{call} reuses {final.reused_from!r}, which is stale or is not its own repeat."
    capped = "max_remembered" in facts.log.options or "max_remembered_size" in facts.log.options
    if call.started is NEVER or capped:
        return
    for other, same in sources.items():
        known = other.ended < other.finished < call.arrived or other.ended.time < call.started.time
        fresh = call.started.time < other.ended.time + tool.remember - SLACK
        if same and known and fresh and other.spans[0].returned:
            yield 4, f"{call} ran, although the result of {other} was remembered."
