"""Checks a request, and puts it in flight. A call that fails a check changes nothing."""

from __future__ import annotations

from asyncio import _get_running_loop
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from toolrt import _log
from toolrt._admission.approval import asks_for_approval
from toolrt._admission.ids import new_call_id
from toolrt._admission.redelivery import redeliver
from toolrt._admission.rules import enter_under_rules, keys_of
from toolrt._arguments import InvalidArguments, as_text
from toolrt._call import RUNNING, Call
from toolrt._request import Arguments, ToolCall
from toolrt._results.result import Status, ToolResult
from toolrt._run.context import RunContext
from toolrt._run.outcomes import about

if TYPE_CHECKING:
    from toolrt._define.tool import Tool
    from toolrt._schedule.turn import Turn
    from toolrt._session.opener import Opener


def admit(
    opener: Opener,
    name: str | ToolCall,
    arguments: Arguments,
    call_id: str | None,
    turn: Turn | None,
    may_be_eager: bool,
) -> Call:
    """Give the call that answers a request, with a claim on its reply for the caller.

    The call may have been refused already, or be an older one that this request redelivers. After
    an eager start it may even have ended. The caller must carry out the scheduler's orders.
    """
    engine = opener.engine
    if not opener.accepting:
        opener.check_accepting()
    if _get_running_loop() is not engine.runner.loop:
        raise RuntimeError("Make calls on the runtime's event loop: use call_soon_threadsafe.")
    incomplete, approved = False, None
    if type(name) is not str:
        own_turn = getattr(name, "__dict__", {}).pop("_turn", None)
        turn = turn or own_turn
        name, arguments, call_id, incomplete, approved = _unpack(name, arguments, call_id)
    if type(call_id) is not str or not call_id:
        call_id = str(call_id) if call_id else new_call_id()

    tool = opener.catalog.by_name.get(name)
    if tool is not None and tool.enabled is not None and not opener.offers(tool):
        tool = None
    call = Call(call_id, name if tool is None else tool.name, opener, copy_context())
    if (parent := engine.runner.current.get()) is not None and parent.state is RUNNING:
        _nest(call, parent)
        may_be_eager = False
    # A redelivery is answered even if its tool has been removed since.
    if call_id in opener.conversation.by_id and not incomplete:  # noqa: SIM102
        if (original := redeliver(call, arguments, turn)) is not None:
            return original
    if engine.settings.instruments:
        _instrument(call, tool, arguments)

    # The checks run the user's validators and functions, which may raise anything.
    answer = keys = None
    try:
        if tool is None:
            answer = _unknown(call)
        elif incomplete:
            answer = engine.outcomes.say(call, Status.INVALID, "incomplete")
        else:
            call.tool, plan = tool, tool._plan
            call.text = text = as_text(arguments, engine.settings.max_argument_bytes)
            if tool.on_duplicate == "confirm":
                text, call.confirmed = plan.split_confirmation(text)
            call.args = plan.validate(text)
            if approved is False:
                answer = engine.outcomes.say(call, Status.DENIED, "denied")
            elif tool.needs_approval and not approved and asks_for_approval(tool, call.args):
                answer = engine.outcomes.say(call, Status.NEEDS_APPROVAL, "needs_approval")
            elif plan.has_rules or engine.settings.max_concurrency:
                keys = keys_of(call)
    except InvalidArguments as error:
        faults = "\n".join(f"- {fault}" for fault in error.faults)
        answer = engine.outcomes.say(call, Status.INVALID, "invalid", faults=faults)
    except KeyboardInterrupt:  # It is meant for whoever is making the call.
        raise
    except BaseException as error:
        answer = engine.outcomes.raised(call, error)

    try:
        if answer is not None:
            engine.conclude(call, answer)
        elif keys is None:
            engine.enter(call, turn, may_be_eager)
        else:
            enter_under_rules(call, keys, turn, may_be_eager)
    except BaseException:  # From a signal handler, say. The body may run, with nobody waiting.
        opener.conversation.mailbox.hand_back(call)
        raise
    return call


def _unpack(
    request: object, arguments: Arguments, call_id: str | None
) -> tuple[str, Arguments, str | None, bool, bool | None]:
    if not isinstance(request, ToolCall):
        return str(request), arguments, call_id, False, None
    if arguments is not None or call_id is not None:
        raise TypeError("Pass either a ToolCall, or a name with its arguments and call_id.")
    name = str(request.name)
    return name, request.arguments, request.call_id, request.incomplete, request.approved


def _nest(call: Call, parent: Call) -> None:
    call.parent, call.exempt = parent, True
    if parent.opener.conversation is call.opener.conversation:
        call.parent_id = parent.id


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
