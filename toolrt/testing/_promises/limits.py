"""Limits and barriers hold, and a call waits or is turned away only because of one."""

from collections.abc import Iterator

from toolrt import Status
from toolrt.testing._promises.facts import (
    SLACK,
    Facts,
    Fault,
    duplicates,
    may_hold,
    status,
    surely_holds,
)
from toolrt.testing._records import NEVER, CallRecord
from toolrt.testing._scenario import AnyTool
from toolrt.testing._watch_bodies import is_control

_SESSION_LIMIT = 1000


def check(facts: Facts) -> Iterator[Fault]:
    for call, tool in facts.admitted.items():
        if call.started is not NEVER:
            yield from _start(facts, call, tool)
        yield from _wait(facts, call, tool)
    for call in facts.log.calls:
        if status(call) is Status.OVERLOADED:
            if not _full(facts, call, [c for c in facts.admitted if may_hold(c, call.arrived)]):
                yield 6, f"{call} is overloaded, but there was room."
        elif call in facts.admitted and (
            "max_in_flight" in facts.log.options or "max_in_flight" in call.opening.options
        ):
            at = call.arrived
            others = [c for c in facts.admitted if surely_holds(c, at) and at < c.finished]
            if _full(facts, call, others):
                yield 7, f"{call} was admitted past max_in_flight."


def _full(facts: Facts, call: CallRecord, others: list[CallRecord]) -> bool:
    own = sum(other.opening.conversation == call.opening.conversation for other in others)
    limit = call.opening.options.get("max_in_flight", _SESSION_LIMIT)
    return bool(own >= limit or len(others) >= facts.options["max_in_flight"])


def _start(facts: Facts, call: CallRecord, tool: AnyTool) -> Iterator[Fault]:
    overall = facts.options["max_concurrency"]
    if tool.max_concurrency or overall:
        going = [c for c in facts.admitted if c.spans and c.started <= call.started < c.ended]
        if tool.max_concurrency and sum(c.tool is tool for c in going) > tool.max_concurrency:
            yield 7, f"{call} started past its tool's max_concurrency."
        counted = [c for c in going if c.parent is None and not is_control(facts.admitted[c])]
        if overall and len(counted) > overall:
            yield 7, f"{call} started past the runtime's max_concurrency."
    for earlier in _barriers(facts, call):
        replied = min(earlier.finished, earlier.backgrounded) < call.started
        if not replied and call.started.time < facts.deadline(earlier) - SLACK:
            yield 4, f"{call} started before {earlier} had replied, across a sequential call."


def _barriers(facts: Facts, call: CallRecord) -> list[CallRecord]:
    """The earlier calls of its turn that it has to wait for."""
    if call.delivery.via != "call_all":
        return []
    return [
        other
        for other, tool in facts.admitted.items()
        if other.delivery.at == call.delivery.at
        and other.arrived < call.arrived
        and (tool.sequential or facts.admitted[call].sequential)
    ]


def _wait(facts: Facts, call: CallRecord, tool: AnyTool) -> Iterator[Fault]:
    """Look at each stretch of time that the call spent waiting, and ask what for."""
    since, until = call.arrived.time, min(call.started, call.finished).time
    if since == until:
        return
    changes = {m.time for c in facts.admitted for m in (c.ended, c.backgrounded)}
    for time in sorted(t for t in changes | {since} if since <= t < until):
        if not _held(facts, call, tool, time):
            yield 6, f"{call} was kept waiting at {time:g} s, with nothing in its way."
            return


def _held(facts: Facts, call: CallRecord, tool: AnyTool, time: float) -> bool:
    present = [c for c in facts.admitted if c.arrived.time <= time < c.ended.time]
    going = [c for c in present if c.started.time <= time]
    if tool.on_duplicate in ("queue", "replace") and any(
        other.arrived < call.arrived and duplicates(call, other) is not False for other in present
    ):
        return True
    if sum(c.tool is tool for c in going) >= (tool.max_concurrency or facts.options["max_threads"]):
        return True
    if (overall := facts.options["max_concurrency"]) and len(going) >= overall:
        return True
    turn = [
        other
        for delivery in facts.log.deliveries
        if delivery.at == call.delivery.at
        for other in ([delivery.call] if delivery.call else facts.originals[delivery])
        if other in facts.admitted and (other.arrived <= call.arrived)
    ]
    return any(facts.admitted[other].sequential for other in turn) and any(
        other is not call and time < min(other.finished, other.backgrounded).time for other in turn
    )
