"""What becomes of a repeat: under a duplicate policy, under `remember`, and after `unknown`."""

import re
from collections.abc import Iterator

from toolrt import Messages, Status
from toolrt.testing._promises.facts import (
    SLACK,
    Facts,
    Fault,
    abandoned,
    duplicates,
    equal,
    may_hold,
    same_key,
    status,
    surely_holds,
)
from toolrt.testing._promises.limits import may_deadlock
from toolrt.testing._records import NEVER, CallRecord
from toolrt.testing._scenario import AnyTool
from toolrt.testing._watch_sessions import redelivers

REPLAY_SECONDS = 600
_REFUSALS = {
    "reject": Status.REJECTED,
    "replace": Status.REJECTED,
    "confirm": Status.NEEDS_CONFIRMATION,
}


def check(facts: Facts) -> Iterator[Fault]:
    unknown = [call for call in facts.admitted if call.spans and status(call) is Status.UNKNOWN]
    for call in facts.log.calls:
        if (tool := call.tool) is None:
            continue
        done = _done(facts, call) if tool.remember else {}
        if done or call.finals[0].reused_from:
            yield from _memory(facts, call, tool, done)
        if unknown or status(call) is Status.UNKNOWN:
            yield from _after_unknown(facts, call, tool, unknown)
        if status(call) is not Status.REJECTED or not _done_differently(call, tool, done):
            yield from _policy(facts, call, tool.on_duplicate)
    yield from _keys(facts)


# Policies


def _policy(facts: Facts, call: CallRecord, policy: str) -> Iterator[Fault]:
    earlier = {
        other: same
        for other in facts.admitted
        if other.arrived < call.arrived and (same := duplicates(call, other)) is not False
    }
    if call in facts.admitted:
        for other, same in earlier.items():
            if same and (fault := _conflict(policy, call, other)) is not None:
                yield 4, f"Under {policy!r}, {call} {fault} {other}."
    if status(call) in _REFUSALS.values():
        # The calls of one turn are judged as if they had arrived together.
        turn = call.delivery.at
        holders = [c for c in earlier if may_hold(c, call.arrived) or c.delivery.at == turn]
        yield from _refusal(facts, policy, call, holders)


def _conflict(policy: str, call: CallRecord, older: CallRecord) -> str | None:
    if policy == "confirm" and confirmed(call):
        return None
    if surely_holds(older, call.arrived):
        if policy in ("reject", "confirm"):
            return "was admitted beside"
        if policy == "replace" and (not older.cancellable or older.committed < call.arrived):
            return "was admitted, but could not stop"
    if older.started is not NEVER and call.started < older.ended:
        return "started before the end of"
    return None


def _refusal(
    facts: Facts, policy: str, call: CallRecord, holders: list[CallRecord]
) -> Iterator[Fault]:
    if policy == "replace":
        holders = [h for h in holders if not h.cancellable or h.committing < call.arrived]
    due = holders and status(call) is _REFUSALS.get(policy)
    if not due and not (status(call) is Status.REJECTED and may_deadlock(facts, call)):
        yield 6, f"{call} is {status(call)}, but no duplicate within its reach called for that."
    if status(call) is Status.NEEDS_CONFIRMATION and confirmed(call):
        yield 4, f"{call} was confirmed, but is asked to confirm."
    own = {h.id for h in holders if h.opening.conversation == call.opening.conversation}
    for secret in {h.id for h in holders} - own - {call.id}:
        # A short id may be an ordinary word, so it counts only in the phrase that names a call.
        phrase = re.escape(str(Messages.own_call).format(other_id=secret))
        if re.search(rf"{phrase}(?![\w.])", call.finals[0].content):
            yield 6, f"The refusal of {call} names {secret!r}, from another conversation."


def confirmed(call: CallRecord) -> bool:
    answer = (call.delivery.sent.data or {}).get("confirm_duplicate")
    return answer is True or answer == "true"


# Memory


def _done(facts: Facts, call: CallRecord) -> dict[CallRecord, bool | None]:
    """The equal calls whose bodies had returned. None for one that only may be equal."""
    return {
        other: same
        for other in facts.admitted
        if other.spans
        and (other.spans[0].returned or any(run.returned for run in other.runs))
        and min(other.ended, other.finished) < call.finished
        and (same := equal(call, other)) is not False
    }


def _memory(
    facts: Facts, call: CallRecord, tool: AnyTool, done: dict[CallRecord, bool | None]
) -> Iterator[Fault]:
    final, options = call.finals[0], facts.log.options
    is_fact_only = "max_remembered_size" in options and final.output is None
    if final.reused_from is not None and not any(
        other.id == final.reused_from
        and (
            is_fact_only
            or final.output is other.spans[0].output
            or final.output is other.finals[0].output
        )
        and _may_be_fresh(call, other, tool)
        and (tool.read_only or same_key(call, other, "args") is not False)
        for other in done
    ):
        yield 6, f"{call} reuses {final.reused_from!r}, which is stale or is not its own repeat."
    is_capped = "max_remembered" in options or "max_remembered_size" in options
    if call.started is NEVER or (tool.read_only and is_capped):  # Only a cache may forget early.
        return
    for other, same in done.items():
        fresh = call.started.time < other.ended.time + tool.remember - SLACK
        if same and fresh and other.spans[0].returned and _knew(call, other):
            yield 4, f"{call} ran, although the result of {other} was remembered."


def _done_differently(call: CallRecord, tool: AnyTool, done: dict[CallRecord, bool | None]) -> bool:
    return not tool.read_only and any(
        _may_be_fresh(call, other, tool) and not same_key(call, other, "args") for other in done
    )


def _may_be_fresh(call: CallRecord, other: CallRecord, tool: AnyTool) -> bool:
    return call.finished.time <= other.ended.time + tool.remember + SLACK


def _knew(call: CallRecord, other: CallRecord) -> bool:
    """Whether the runtime surely knew how the other call had ended when it let this one start."""
    waits = call.tool is not None and call.tool.on_duplicate in ("queue", "replace")
    return (
        other.ended < other.finished < call.arrived
        or other.ended.time < call.started.time
        or (waits and other.ended < call.started and bool(duplicates(call, other)))
    )


# Unknown outcomes


def _after_unknown(
    facts: Facts, call: CallRecord, tool: AnyTool, unknown: list[CallRecord]
) -> Iterator[Fault]:
    olds = [old for old in unknown if old.tool is tool and old is not call and not tool.idempotent]
    if status(call) is Status.UNKNOWN and not call.spans:
        if not any(
            min(old.ended, old.finished) < call.finished
            and call.finished.time <= _known_at(facts, old) + SLACK
            and is_barred(facts, call, tool, old) is not False
            for old in olds
        ):
            yield 6, f"{call} is unknown, but it repeats no call whose outcome is."
    elif call.started is not NEVER and not _may_be_dropped(facts, tool):
        for old in olds:
            knew = old.finished < call.arrived or old.finished.time < call.started.time
            still = call.started.time < min(
                old.ended.time if abandoned(old) else NEVER.time,
                old.finished.time + facts.options["retention"],
            )
            if (knew or _knew(call, old)) and still and is_barred(facts, call, tool, old):
                yield 9, f"{call} ran, although it repeats {old}, whose outcome is unknown."


def _may_be_dropped(facts: Facts, tool: AnyTool) -> bool:
    """Past `max_remembered`, unknown calls are dropped unless their tool has `remember`."""
    count = sum(bool(call.spans) and status(call) is Status.UNKNOWN for call in facts.admitted)
    return not tool.remember and count > facts.options["max_remembered"]


def _known_at(facts: Facts, call: CallRecord) -> float:
    """When the truth about an unknown call surely came out."""
    is_alone = sum(other.id == call.id for other in facts.admitted) == 1
    return (
        call.ended.time if abandoned(call) and is_alone and facts.corrections(call) else NEVER.time
    )


def is_barred(facts: Facts, call: CallRecord, tool: AnyTool, old: CallRecord) -> bool | None:
    """Whether a call must not run while another's outcome is unknown. None if one could argue."""
    age = min(call.started, call.finished).time - old.finished.time

    def within(seconds: float) -> bool | None:
        return None if abs(age - seconds) < SLACK and seconds else age < seconds

    same = equal(call, old)
    unasked = tool.on_duplicate != "allow" and not confirmed(call) and _is_untold(facts, call, old)
    rows = [
        (redelivers(call.delivery, old), within(REPLAY_SECONDS)),
        (same, within(tool.remember)),
        (same, unasked),
    ]
    return any(map(all, rows)) or (None if any(False not in row for row in rows) else False)


def _is_untold(facts: Facts, call: CallRecord, old: CallRecord) -> bool | None:
    """Whether its conversation had not been given the old call's `unknown` before this turn."""
    told = [
        result
        for result, opening, at, _ in facts.log.receipts
        if result.status is Status.UNKNOWN
        and opening.conversation == call.opening.conversation
        and at < call.delivery.at
    ]
    is_alone = sum(other.id == old.id for other in facts.log.calls) == 1
    if is_alone and any(result is final for result in told for final in old.finals):
        return False
    return None if told else True


def _keys(facts: Facts) -> Iterator[Fault]:
    """Only the rerun of an unknown, idempotent call has an idempotency key that is not new."""
    ran = sorted((call for call in facts.admitted if call.spans), key=lambda call: call.started)
    by_key: dict[str, list[CallRecord]] = {}
    for call in ran:
        olds = by_key.setdefault(call.spans[0].idempotency_key, [])
        is_idempotent = facts.admitted[call].idempotent
        if olds and not (
            is_idempotent
            and status(olds[0]) is Status.UNKNOWN
            and equal(call, olds[0]) is not False
        ):
            yield 9, f"{call} ran with the idempotency key of {olds[0]}."
        must_inherit = is_idempotent and not _may_be_dropped(facts, facts.admitted[call])
        for family in by_key.values() if must_inherit and not olds else ():
            if family and _is_unsettled(facts, family, call) and equal(call, family[0]):
                yield 9, f"{call} repeats {family[0]}, but has a new idempotency key."
        olds.append(call)


def _is_unsettled(facts: Facts, family: list[CallRecord], call: CallRecord) -> bool:
    """Whether the calls with one key were surely still unknown when another call started."""
    first, time = family[0], call.started.time
    return (
        status(first) is Status.UNKNOWN
        and (first.finished < call.arrived or first.finished.time < time or _knew(call, first))
        and time < first.finished.time + facts.options["retention"]
        and not any(
            (abandoned(each) and each.ended.time <= time)
            or (status(each) is Status.OK and each.finished.time <= time)
            for each in family
        )
    )
