"""What can hold a valid call up or answer for it: limits, duplicates, memory, other workers."""

from toolrt._call import Call, Key
from toolrt._results.result import ToolResult
from toolrt._schedule.turn import Turn


def enter_under_rules(call: Call, turn: Turn | None, eager: bool) -> ToolResult | None:
    """Mark the call with its rules, and put it in flight. Gives its result if it will not run."""
    tool, engine = call.tool, call.opener.engine
    plan, settings = tool._plan, engine.settings
    call.cancellable = plan.cancellable
    call.limit = tool.max_concurrency or (None if plan.is_async else settings.max_threads)
    if settings.max_concurrency and getattr(tool.execute, "manages_calls", False):
        call.exempt = True  # Or it would wait behind the very call that it is to cancel.

    lane = memo = None
    if tool.on_duplicate != "allow" or tool.remember:
        lane, memo = _keys_of(call)
    remote = engine.remote
    if remote is not None and (lane or memo or plan.cancellable):
        call.holds = 1  # The coordinator applies the policy and the memory, then lifts this.
    else:
        remote, call.lane, call.memo = None, lane, memo
        if memo is not None and (remembered := engine.scheduler.recall(call)):
            return remembered

    if turn is not None and lane is not None and (refusal := turn.judge(call, lane)):
        return engine.outcomes.refused_beside(call, *refusal)
    # A policy must see the same order of events on every Python, and only some are eager.
    if (refused := engine.enter(call, turn, eager and lane is None)) is not None:
        return refused
    if turn is not None and lane is not None:
        turn.holders[lane] = call
    if remote is not None:
        remote.claim(call, lane, memo, call.confirmed)
    return None


def _keys_of(call: Call) -> tuple[Key | None, Key | None]:
    """Give the key under which the call has duplicates, and the one that remembers it."""
    tool, plan = call.tool, call.tool._plan
    session = call.opener.conversation.key
    tenant = session[0]
    sharers: tuple[str | None, ...] = session
    if tool.duplicate_within == "global":
        sharers = ()
    elif tool.duplicate_within == "tenant" and tenant is not None:
        sharers = (tenant,)
    key = plan.key(call.args)
    lane = None if tool.on_duplicate == "allow" else (sharers, tool.name, key)
    if not tool.remember:
        return lane, None
    if tool.duplicate_key == "name":
        key = plan.fingerprint(call.args)
    return lane, (sharers or (tenant,), tool.name, key)  # A result never crosses tenants.
