"""What several checks need to work out from the log."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias

from toolrt import Runtime, Status
from toolrt.testing._records import NEVER, UNSEEN, CallRecord, Delivery, Log, Moment
from toolrt.testing._scenario import AnyTool
from toolrt.testing._sent import alike
from toolrt.testing._watch_sessions import redelivers

Fault: TypeAlias = tuple[int, str]  # The promise's number, and how it was broken.

SLACK = 1e-5  # The loop runs timers that are this close as one.
STOPPED = {Status.CANCELLED, Status.REPLACED, Status.TIMED_OUT}
_DEFAULTS = {
    name: parameter.default for name, parameter in inspect.signature(Runtime).parameters.items()
}


class Facts:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.options: dict[str, Any] = _DEFAULTS | dict(log.options)
        self.grace: float = self.options["cancel_grace"]
        # The calls that were ever in flight, each with its tool.
        self.admitted = {call: call.tool for call in log.calls if call.tool and _admitted(call)}
        # For each redelivery, the calls that it may have joined.
        self.originals = {d: list(self.twins(d)) for d in log.deliveries if d.call is None}

    def twins(self, delivery: Delivery) -> Iterator[CallRecord]:
        """The calls in flight that a delivery may repeat."""
        for call in self.admitted:
            in_flight = call.delivery.at <= delivery.at < call.finished
            if in_flight and call is not delivery.call and redelivers(delivery, call) is not False:
                yield call

    def deadline(self, call: CallRecord) -> float:
        """When its timeout runs out."""
        timeout = (call.tool and call.tool.timeout) or self.options["timeout"]
        return call.started.time + timeout if timeout else NEVER.time

    def forced_at(self, call: CallRecord) -> float:
        """When the first close that covers it runs out of patience."""
        return min(
            (
                request.at.time + request.detail
                for request in self.log.requests
                if request.kind == "close"
                and request.detail is not None
                and request.opening in (None, call.opening)
            ),
            default=NEVER.time,
        )


def status(call: CallRecord) -> Status:
    return call.finals[0].status


def abandoned(call: CallRecord) -> bool:
    return call.ended > call.finished


def may_hold(call: CallRecord, at: Moment) -> bool:
    """Whether the runtime could still have thought the call in flight."""
    return call.arrived < at and (
        at < call.finished or (abandoned(call) and at.time <= call.ended.time)
    )


def surely_holds(call: CallRecord, at: Moment) -> bool:
    """A call that is withdrawn is gone a moment before its result says so."""
    withdrawn = call.started is NEVER and not call.spans and at.time == call.finished.time
    return call.arrived < at < call.ended and not withdrawn


def in_reach(one: CallRecord, other: CallRecord, tool: AnyTool) -> bool:
    """Whether the tool lets the two calls' sessions affect each other."""
    here, there = one.opening.conversation, other.opening.conversation
    if tool.duplicate_within == "tenant" and here[0] is not None:
        return here[0] == there[0]
    return here == there or tool.duplicate_within == "global"


def same_key(one: CallRecord, other: CallRecord, key: Any) -> bool | None:
    """Compare two calls by a `duplicate_key`. None if the log cannot tell."""
    if key == "name":
        return True
    if one.arguments is UNSEEN or other.arguments is UNSEEN:
        return None
    if key == "args":
        return alike(one.arguments, other.arguments)
    try:
        return bool(key(one.arguments) == key(other.arguments))
    except Exception:  # The runtime answers such a call with an error.
        return None


def duplicates(one: CallRecord, other: CallRecord) -> bool | None:
    tool = one.tool
    if tool is None or tool is not other.tool or one is other or tool.on_duplicate == "allow":
        return False
    return in_reach(one, other, tool) and same_key(one, other, tool.duplicate_key)


def _admitted(call: CallRecord) -> bool:
    final = call.finals[0]
    # An answer from memory may be immediate, or follow a wait. Nothing comes between the former
    # and its arrival.
    waited = call.finished.order > call.arrived.order + 1
    began = call.started is not NEVER or bool(call.spans)
    return began or final.status in STOPPED or (final.reused_from is not None and waited)
