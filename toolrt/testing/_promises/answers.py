"""Every call is answered once, and every result reaches its own conversation."""

from collections import Counter
from collections.abc import Iterator

from toolrt.testing._promises.facts import SLACK, Facts, Fault, abandoned
from toolrt.testing._records import NEVER, Receipt
from toolrt.testing._watch_sessions import redelivers


def check(facts: Facts) -> Iterator[Fault]:
    yield from _endings(facts)
    yield from _deliveries(facts)
    yield from _receipts(facts)
    yield from _closes(facts)


def _endings(facts: Facts) -> Iterator[Fault]:
    log = facts.log
    announced = Counter(map(id, log.announced))
    for call in log.calls:
        final = call.finals[0]
        if len(call.spans) > 1:
            yield 1, f"{call} ran {len(call.spans)} times."
        if announced[id(final)] != 1:
            yield 1, f"{call} has {announced[id(final)]} CallFinished events."
        if not final.final or final.call_id != call.id or (final.is_error and not final.content):
            yield 1, f"{call} ended with {final}."
        opening = call.opening
        for run in call.runs:
            place = run.tenant, run.session_id
            if place != opening.conversation or run.userdata is not opening.userdata:
                yield 6, f"{call} ran with another session's context."
    for call in log.lingering:
        if not call.cancellable or call.committed is not NEVER or call.ended is NEVER:
            yield 1, f"{call} never ends. If it is only slow, give simulate more patience."


def _deliveries(facts: Facts) -> Iterator[Fault]:
    for delivery in facts.log.deliveries:
        call, answer, request = delivery.call, delivery.answer, delivery.request
        if call is None:
            if request.incomplete or not facts.originals[delivery]:
                yield 1, f"{request} was taken for a redelivery, but repeats no call in flight."
                continue
        elif not request.incomplete and call.parent is None:
            for twin in facts.twins(delivery):
                if twin.arrived < call.arrived < twin.finished and redelivers(delivery, twin):
                    yield 1, f"{call} is a redelivery, but was taken for a new call."
        if answer is None:
            continue
        calls = [call] if call else facts.originals[delivery]
        if not answer.first or not any(
            answer is each.finals[0] if answer.final else answer.call_id == each.id
            for each in calls
        ):
            yield 1, f"{calls[0]} was answered with {answer}, which is not its reply."
        if call is not None and delivery.via == "call":
            due = min(
                call.finished.time, call.backgrounded.time, facts.deadline(call) + facts.grace
            )
            if delivery.answered.time > due + SLACK:
                yield 1, f"{call} had no reply until {delivery.answered.time:g} s."


def _receipts(facts: Facts) -> Iterator[Fault]:
    log = facts.log
    first: dict[int, Receipt] = {}
    for receipt in log.receipts:
        if (
            first.setdefault(id(receipt.result), receipt) is not receipt
            and receipt.via == "updates"
        ):
            yield 1, f"take_updates() gave {receipt.result}, which had been received already."
    for call in log.calls:
        if (got := first.get(id(call.finals[0]))) is None:
            yield 2, f"Nobody received the final result of {call}."
        elif got.opening.conversation != call.opening.conversation:
            yield 6, f"The result of {call} went to another conversation."

    calls = Counter((call.opening.conversation, call.id) for call in log.calls)
    replies: Counter[tuple[tuple[str | None, str | None], str]] = Counter()
    for result, opening, _, via in first.values():
        key = opening.conversation, result.call_id
        replies[key] += result.first
        if via == "updates" and not replies[key]:
            yield 2, f"An update for {result.call_id!r} came ahead of its reply."
    for key in calls.keys() | replies.keys():
        if replies[key] != calls[key]:
            number = 2 if replies[key] < calls[key] else 1
            yield number, f"{key[1]!r} has {replies[key]} replies for {calls[key]} calls."


def _closes(facts: Facts) -> Iterator[Fault]:
    for call in facts.admitted:
        last_chance = facts.forced_at(call) + facts.grace
        if abandoned(call) and call.finished.time < last_chance - SLACK:
            yield 4, f"{call} was given a final result while its body was still running."
        if call.finished.time > last_chance + SLACK:
            yield 7, f"{call} held up a close past its timeout and the grace."
        for request in facts.log.requests:
            covers = request.kind == "close" and request.opening in (None, call.opening)
            if covers and request.caller is None and request.done < call.finished:
                yield 7, f"A close returned while {call} was in flight."
