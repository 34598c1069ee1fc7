"""What can hold a valid call up or answer for it: limits, duplicates, memory, other workers."""

import math
from typing import TypeAlias

from toolrt._call import Call, Key
from toolrt._schedule.turn import Turn

# The key under which a call has duplicates, and the one that remembers its result.
Keys: TypeAlias = tuple[Key | None, Key | None]


def keys_of(call: Call) -> Keys:
    tool = call.tool
    if tool.on_duplicate == "allow" and not tool.remember:
        return None, None
    session = call.opener.conversation.key
    tenant = session[0]
    sharers: tuple[str | None, ...] = session
    if tool.duplicate_within == "global":
        sharers = ()
    elif tool.duplicate_within == "tenant" and tenant is not None:
        sharers = (tenant,)
    key = tool._plan.key(call.args)
    lane = None if tool.on_duplicate == "allow" else (sharers, tool.name, key)
    if not tool.remember:
        return lane, None
    if tool.duplicate_key == "name":
        key = tool._plan.fingerprint(call.args)
    return lane, (sharers or (tenant,), tool.name, key)  # A result never crosses tenants.


def enter_under_rules(call: Call, keys: Keys, turn: Turn | None, may_be_eager: bool) -> None:
    """Mark a call with its rules, and answer it from them or else pass it to `Engine.enter`."""
    tool, engine = call.tool, call.opener.engine
    plan, settings = tool._plan, engine.settings
    call.cancellable = plan.cancellable
    call.limit = tool.max_concurrency or (0 if plan.is_async else settings.max_threads)
    if settings.max_concurrency:
        call.limit = call.limit or math.inf
        if getattr(tool.execute, "manages_calls", False):
            call.exempt = True  # Or it would wait behind the very call that it is to cancel.

    lane, memo = keys
    remote = engine.remote if lane or memo or plan.cancellable else None
    if remote is None:
        call.lane, call.memo = keys
    else:
        call.holds = 1  # The coordinator applies the policy and the memory, then lifts this.

    if call.memo is not None and (remembered := engine.scheduler.recall(call)):
        engine.conclude(call, remembered)
    elif turn is not None and lane is not None and (refusal := turn.judge(call, lane)):
        engine.refuse(call, refusal)
    elif engine.enter(call, turn, may_be_eager and lane is None):
        if turn is not None and lane is not None:
            turn.holders[lane] = call
        if remote is not None:
            remote.claim(call, lane, memo)
