"""The duplicate policies hold, and refuse nothing that is not a duplicate."""

import re
from collections.abc import Iterator

from toolrt import Messages, Status
from toolrt.testing._promises.facts import Facts, Fault, duplicates, may_hold, status, surely_holds
from toolrt.testing._records import NEVER, CallRecord

_REFUSALS = {
    "reject": Status.REJECTED,
    "replace": Status.REJECTED,
    "confirm": Status.NEEDS_CONFIRMATION,
}


def check(facts: Facts) -> Iterator[Fault]:
    for call in facts.log.calls:
        if call.tool is None:
            continue
        policy = call.tool.on_duplicate
        earlier = {
            other: same
            for other in facts.admitted
            if other.arrived < call.arrived and (same := duplicates(call, other)) is not False
        }
        if call in facts.admitted:
            for other, same in earlier.items():
                if same and (fault := _conflict(policy, call, other)) is not None:
                    yield 4, f"Under {policy!r}, {call} {fault} {other}."
        elif status(call) in _REFUSALS.values():
            # The calls of one turn are judged as if they had arrived together.
            turn = call.delivery.at
            holders = [c for c in earlier if may_hold(c, call.arrived) or c.delivery.at == turn]
            yield from _refusal(policy, call, holders)


def _conflict(policy: str, call: CallRecord, older: CallRecord) -> str | None:
    if policy == "confirm" and _confirmed(call):
        return None
    if surely_holds(older, call.arrived):
        if policy in ("reject", "confirm"):
            return "was admitted beside"
        if policy == "replace" and (not older.cancellable or older.committed < call.arrived):
            return "was admitted, but could not stop"
    if older.started is not NEVER and call.started < older.ended:
        return "started before the end of"
    return None


def _refusal(policy: str, call: CallRecord, holders: list[CallRecord]) -> Iterator[Fault]:
    if policy == "replace":
        holders = [h for h in holders if not h.cancellable or h.committing < call.arrived]
    due = holders and status(call) is _REFUSALS.get(policy)
    # A nested call is also rejected where it might wait for its ancestor.
    if not due and not (call.parent is not None and status(call) is Status.REJECTED):
        yield 6, f"{call} is {status(call)}, but no duplicate within its reach called for that."
    if status(call) is Status.NEEDS_CONFIRMATION and _confirmed(call):
        yield 4, f"{call} was confirmed, but is asked to confirm."
    own = {h.id for h in holders if h.opening.conversation == call.opening.conversation}
    for secret in {h.id for h in holders} - own - {call.id}:
        # A short id may be an ordinary word, so it counts only in the phrase that names a call.
        phrase = re.escape(str(Messages.own_call).format(other_id=secret))
        if re.search(rf"{phrase}(?![\w.])", call.finals[0].content):
            yield 6, f"The refusal of {call} names {secret!r}, from another conversation."


def _confirmed(call: CallRecord) -> bool:
    answer = (call.delivery.sent.data or {}).get("confirm_duplicate")
    return answer is True or answer == "true"
