"""The checks between a call's arrival and the scheduler. A call that fails one changes nothing."""

from __future__ import annotations

from asyncio import _get_running_loop
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from toolrt import _log
from toolrt._admission.approval import asks_for_approval
from toolrt._admission.ids import new_call_id
from toolrt._admission.keys import keys_of
from toolrt._arguments import InvalidArguments, as_text
from toolrt._call import RUNNING, Call
from toolrt._request import Arguments, ToolCall
from toolrt._results.result import Status, ToolResult
from toolrt._run.context import RunContext
from toolrt._run.outcomes import about

if TYPE_CHECKING:
    from toolrt._define.tool import Tool
    from toolrt._schedule.scheduler import Refusal
    from toolrt._schedule.turn import Turn
    from toolrt._session.opener import Opener


def admit(
    opener: Opener,
    name: str | ToolCall,
    arguments: Arguments,
    call_id: str | None,
    turn: Turn | None = None,
) -> Call:
    """Give the call that answers a request, with a claim on its reply for the caller.

    The call may have been refused already, or be an older one that this request redelivers.
    The caller must follow with `Engine.carry_out`.
    """
    engine = opener.engine
    if not opener.accepting:
        opener.check_accepting()
    if _get_running_loop() is not engine.runner.loop:
        raise RuntimeError("Make calls on the runtime's event loop: use call_soon_threadsafe.")
    incomplete, approved = False, None
    if type(name) is not str:
        name, arguments, call_id, incomplete, approved = _unpack(name, arguments, call_id)

    tool = opener.catalog.by_name.get(name)
    if tool is not None and tool.enabled is not None and not opener.offers(tool):
        tool = None
    if not call_id:
        call_id = new_call_id()
    elif type(call_id) is not str:
        call_id = str(call_id)
    conversation = opener.conversation
    call = Call(call_id, name if tool is None else tool.name, opener, copy_context())
    if (parent := engine.runner.current.get()) is not None and parent.state is RUNNING:
        call.parent, call.exempt = parent, True
        if parent.opener.conversation is conversation:
            call.parent_id = parent.id

    # A redelivery is answered even if its tool has been removed since.
    if call_id in conversation.by_id and not incomplete:
        original = conversation.original(call, arguments, engine.settings.max_argument_bytes)
        if original is not None and not _waits_for_ancestor(call, original):
            original.wanted += 1
            original.claims += 1
            if original.opener is not opener:
                original.sharers = original.sharers or set()
                original.sharers.add(opener)
            if turn is not None and original.reply is None:
                turn.join(original)
            return original

    if engine.settings.instruments:
        _instrument(call, tool, arguments)
    try:
        if tool is None:
            refusal: ToolResult | None = _unknown(call)
        elif incomplete:
            refusal = engine.outcomes.say(call, Status.INVALID, "incomplete")
        else:
            refusal = _schedule(call, tool, arguments, approved, turn)
    except InvalidArguments as error:
        faults = "\n".join(f"- {fault}" for fault in error.faults)
        refusal = engine.outcomes.say(call, Status.INVALID, "invalid", faults=faults)
    except KeyboardInterrupt:  # This is the host's own task.
        raise
    except BaseException as error:
        refusal = engine.outcomes.raised(call, error)
    if refusal is not None:
        engine.conclude(call, refusal)
    return call


def _schedule(
    call: Call,
    tool: Tool[Any, Any, Any],
    arguments: Arguments,
    approved: bool | None,
    turn: Turn | None,
) -> ToolResult | None:
    """Validate a call and offer it to the scheduler. Gives its result if it will not run."""
    opener, plan = call.opener, tool._plan
    engine, conversation = opener.engine, opener.conversation
    call.tool = tool
    call.text = text = as_text(arguments, engine.settings.max_argument_bytes)
    confirmed = False
    if tool.on_duplicate == "confirm":
        text, confirmed = plan.split_confirmation(text)
    call.args = args = plan.validate(text)

    if approved is False:
        return engine.outcomes.say(call, Status.DENIED, "denied")
    if tool.needs_approval and not approved and asks_for_approval(tool, args):
        return engine.outcomes.say(call, Status.NEEDS_APPROVAL, "needs_approval")

    lane = memo = None
    if tool.on_duplicate != "allow" or tool.remember:
        lane, memo = keys_of(call)
    call.cancellable = plan.cancellable
    call.limit = tool.max_concurrency or (None if plan.is_async else engine.settings.max_threads)
    if engine.settings.max_concurrency and getattr(tool.execute, "manages_calls", False):
        call.exempt = True  # Or it would wait behind the very call that it is to cancel.
    remote = engine.remote
    if remote is not None and (lane or memo or plan.cancellable):
        call.holds = 1  # The coordinator applies the policy and the memory, then lifts this.
    else:
        remote, call.lane, call.memo = None, lane, memo
        if memo is not None and (remembered := engine.scheduler.recall(call)):
            return remembered

    room = len(conversation.calls) < opener.max_in_flight
    if engine.events.swamped and engine.events.is_behind(opener):
        room = False
    refusal: Refusal | None
    refusal = None if turn is None or lane is None else turn.judge(call, lane, confirmed)
    if refusal := refusal or engine.scheduler.admit(call, confirmed, turn, room):
        verdict, other = refusal
        own = other is not None and other.opener.conversation is conversation
        committed = other is not None and other.tool._plan.cancellable
        return engine.outcomes.refused(
            call, verdict, other.id if other and own else None, committed
        )
    if turn is not None and lane is not None:
        turn.holders[lane] = call
    conversation.add(call)
    opener.busy += 1
    if remote is not None:
        remote.claim(call, lane, memo, confirmed)
    return None


def _unpack(
    request: object, arguments: Arguments, call_id: str | None
) -> tuple[str, Arguments, str | None, bool, bool | None]:
    if not isinstance(request, ToolCall):
        return str(request), arguments, call_id, False, None
    if arguments is not None or call_id is not None:
        raise TypeError("Pass either a ToolCall, or a name with its arguments and call_id.")
    name = str(request.name)
    return name, request.arguments, request.call_id, request.incomplete, request.approved


def _waits_for_ancestor(call: Call, original: Call) -> bool:
    """Whether a nested redelivery would deadlock. If so, it is judged as a new call."""
    scheduler = call.opener.engine.scheduler
    return call.parent is not None and scheduler.waits_for(original, call.parent.lineage())


def _unknown(call: Call) -> ToolResult:
    outcomes = call.opener.engine.outcomes
    if nearest := call.opener.nearest(call.name):
        return outcomes.say(call, Status.UNKNOWN_TOOL, "unknown_tool", nearest=", ".join(nearest))
    return outcomes.say(call, Status.UNKNOWN_TOOL, "no_tools")


def _instrument(call: Call, tool: Tool[Any, Any, Any] | None, arguments: Arguments) -> None:
    assert call.context is not None
    settings, text = call.opener.engine.settings, None
    with suppress(InvalidArguments):
        text = as_text(arguments, settings.max_argument_bytes)
    call.finishers = []
    for instrument in settings.instruments:
        try:
            call.finishers.append(call.context.run(instrument, RunContext(call), tool, text))
        except Exception as error:
            _log.error("instrument failed", error, **about(call))
